"""Pages from templates. They hold no script, and their one style sheet is inline."""

import hashlib
import re
from base64 import b64encode
from datetime import datetime
from importlib import resources
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.reports.verification import readable_name
from monai_conformal.web.site import Visit, form_token, token_of
from monai_conformal.web.wording import Wording, moment

_STYLE = (resources.files(__package__) / "templates/style.css").read_text(encoding="utf-8")

CONTENT_POLICY = (
    f"default-src 'none'; style-src 'sha256-{b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'; "
    "img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {"moment": moment, "readable_name": readable_name, "percent": "{:.1%}".format}
_templates.filters["pick"] = lambda record, key: record and record.get(key)  # `attribute` would split a name at dots
_templates.filters["day"] = lambda text: re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
_templates.globals |= {"style": _STYLE, "user": None, "problem": ""}


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    text = _templates.get_template(f"{template}.html").render(values)
    return HTMLResponse(text.encode(errors="replace"), status)


def page(visit: Visit, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    """With the menu, and any standing alarm."""
    monitors = values.pop("monitors", None) or monitoring_status(visit.site.engine)
    return render(
        template,
        status,
        user=visit.user,
        csrf=form_token(token_of(visit.request)),
        monitors=monitors,
        suspends=visit.site.config.monitoring.suspend,
        wording=Wording(visit.site),
        zone=datetime.now().astimezone().tzname(),
        **values,
    )
