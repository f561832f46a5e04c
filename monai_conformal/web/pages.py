"""Pages from templates. The style sheets and scripts of static/ stand inline in each, and nothing else may run."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property, partial
from importlib import resources
from pathlib import Path
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_conformal.node.monitoring.state import monitoring_status
from monai_conformal.node.review import draft_text, plain_text
from monai_conformal.node.store.calibrations import is_bounded, measurement_line
from monai_conformal.reports.report import readable_name
from monai_conformal.web.site import LARGEST_MASK_MEGABYTES, Site, Visit, form_token, token_of

_HEADINGS = {
    "aligned": "the draft is right",
    "complete": "complete for",
    "counted": "newly counted",
    "findings_kept": "the model's findings kept",
    "in_alarm": "groups in alarm",
    "kind": "seen in the",
    "mask": "ground-truth mask",
    "new": "new calibration",
    "old": "old calibration",
    "reference": "reference report",
}
_HIDDEN = ("earlier", "submission")


def moment(seconds: float | None, form: str = "%Y-%m-%d %H:%M") -> str:
    return "–" if seconds is None else datetime.fromtimestamp(seconds).strftime(form)


def patient_name(name: str) -> str:
    """Family name first, as worklists have it, in each of its scripts: Doe^Jane^Q becomes Doe, Jane Q."""
    scripts = (script.partition("^") for script in name.split("="))
    written = (f"{family}, {' '.join(rest.replace('^', ' ').split())}".strip(", ") for family, _, rest in scripts)
    return " = ".join(filter(None, written))


def without_paths(storage: Path, reason: str) -> str:
    """A failure's reason for readers, who have no use for the server's paths. An image keeps the start of its name."""
    # A reason keeps the path of its time, and the storage may have been moved since.
    image = rf"(?:{re.escape(str(storage))}|(?<![^\s(])/\S*?)/images/[0-9a-f]{{32}}/([0-9a-f]{{8}})[0-9a-f-]*\.dcm"
    return re.sub(image, r"image \1", reason).replace(f"{storage}/", "")


class Titles:
    """The titles of classes and findings for one page. Each comes from the newest calibration that has the name."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def class_title(self, name: str, model: str) -> str:
        return self._titles.get((model, "classes", name), name)

    def finding_title(self, name: str, model: str) -> str:
        return self._titles.get((model, "findings", name), name)

    def details(self, details: Mapping[str, Any]) -> Iterator[str]:
        """An action's details, each as `heading: value`."""
        model = details.get("model", "")
        yield from self._lines({key: value for key, value in details.items() if key not in _HIDDEN}, model)
        yield from dict.fromkeys(
            f"earlier {text}" for case in details.get("earlier", {}).values() for text in self._lines(case, model)
        )

    def _lines(self, details: Mapping[str, Any], model: str) -> Iterator[str]:
        for key, value in details.items():
            if value is not None and (text := self._value(key, value, model)):
                yield f"{_HEADINGS.get(key, key.replace('_', ' '))}: {text}"

    def _value(self, key: str, value: Any, model: str) -> str:
        if key == "label":
            return ", ".join(self.class_title(name, model) for name in value) or "none of the labels"
        if key == "answers":
            words = {True: "yes", False: "no", None: "unknown"}
            return ", ".join(f"{self.finding_title(name, model)} {words[answer]}" for name, answer in value.items())
        if key == "finding":
            return self.finding_title(value, model)
        if key == "complete":  # it ends at the midnight after its last day
            return f"{moment(value[0], '%Y-%m-%d')} to {moment(value[1] - 1, '%Y-%m-%d')}"
        if isinstance(value, bool):
            return "yes" if value else "no"
        return " and ".join(value) if isinstance(value, list) else str(value)

    @cached_property
    def _titles(self) -> dict[tuple[str, str, str], str]:
        titles: dict[tuple[str, str, str], str] = {}
        for model, calibration in self._site.queries.all_calibrations():
            task = calibration.task
            titles |= {(model, "classes", name): task.class_title(name) for name in task.classes}
            titles |= {(model, "findings", name): task.finding_title(name) for name in task.findings}
        return titles


def _static(suffix: str) -> str:
    files = sorted((resources.files(__package__) / "static").iterdir(), key=lambda file: file.name)
    return "".join(file.read_text(encoding="utf-8") for file in files if file.name.endswith(suffix))


def _allowed(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE, _SCRIPT = _static(".css"), _static(".js")

CONTENT_POLICY = (
    f"default-src 'none'; style-src {_allowed(_STYLE)}; script-src {_allowed(_SCRIPT)}; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters |= {"moment": moment, "readable_name": readable_name, "percent": "{:.1%}".format}
_templates.filters["measurement"] = measurement_line
_templates.filters |= {"draft_text": draft_text, "plain_text": plain_text, "patient_name": patient_name}
_templates.filters["size"] = lambda own: f"{float(format(own['size'], '.3g')):,.10g} {own['unit'].replace('2', '²')}"
_templates.tests["bounded"] = is_bounded
_templates.filters["amount"] = lambda count: f"{round(count, 1):.10g}"
_templates.filters["day"] = lambda text: re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text)
_templates.globals |= {
    "style": _STYLE,
    "script": _SCRIPT,
    "user": None,
    "problem": "",
    "urgencies": {"critical": "A critical finding", "other": "Another finding", "none": "Nothing to act on"},
    "largest_mask": LARGEST_MASK_MEGABYTES,
}


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    text = _templates.get_template(f"{template}.html").render(values)
    return HTMLResponse(text.encode(errors="replace"), status)


def page(visit: Visit, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    """With the menu, and any raised alarm."""
    monitors = values.pop("monitors", None) or monitoring_status(visit.site.ledger.engine)
    return render(
        template,
        status,
        user=visit.user,
        csrf=form_token(token_of(visit.request)),
        monitors=monitors,
        suspends=visit.site.config.monitoring.suspend,
        titles=Titles(visit.site),
        without_paths=partial(without_paths, visit.site.spool.root),
        zone=datetime.now().astimezone().tzname(),
        **values,
    )
