"""What every page needs: the node's parts, who is asking, and the form that they sent."""

import hashlib
import hmac
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Path, Query, Request
from starlette.datastructures import FormData

from monai_conformal.node.config import NodeConfig, Web
from monai_conformal.node.monitoring.true_masks import MaskReducer
from monai_conformal.node.store.dashboard import DashboardQueries
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.schema import LARGEST_NUMBER
from monai_conformal.node.store.sessions import Sessions
from monai_conformal.node.store.spool import Spool
from monai_conformal.web.users import Role, User, Users

_LARGEST_FORM, _LARGEST_LOGIN = 2**19, 2**12
_MOST_FIELDS = 2000
LARGEST_MASK_MEGABYTES = 256
LABEL_ROUTE = "/reports/{report}/label"  # the only one that takes a file

Number = Annotated[int, Path(ge=0, le=LARGEST_NUMBER)]
Before = Annotated[int, Query(ge=1, le=LARGEST_NUMBER)]


@dataclass(frozen=True)
class Site:
    config: NodeConfig
    web: Web
    ledger: Ledger
    spool: Spool
    users: Users
    masks: MaskReducer

    @property
    def queries(self) -> DashboardQueries:
        return DashboardQueries(self.ledger.engine)

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.ledger.engine, self.web.idle_minutes * 60)

    @property
    def cookie(self) -> str:
        """With this prefix, browsers let no other host of the domain set it."""
        return "__Host-conformal" if self.web.is_encrypted else "conformal"

    def user(self, token: str, is_activity: bool = True) -> User | None:
        login = self.sessions.login_of(token, self.users.hash_of, is_activity)
        return self.users.get(login) if login else None


@dataclass(frozen=True)
class Visit:
    site: Site
    request: Request
    user: User

    def require(self, role: Role) -> None:
        if role not in self.user.roles:
            raise HTTPException(403, f"This needs the role {role}, which your account does not have.")


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def token_of(request: Request) -> str:
    return request.cookies.get(site_of(request).cookie, "")


def form_token(token: str) -> str:
    """Only a page that was served to the cookie's holder knows it."""
    return hmac.new(token.encode(errors="replace"), b"form", hashlib.sha256).hexdigest()


def visit(request: Request) -> Visit:
    site = site_of(request)
    # A page that refreshes itself sends this header, or an open Triage would keep its session alive.
    if not (user := site.user(token_of(request), is_activity="x-unattended" not in request.headers)):
        raise HTTPException(401)
    request.state.login = user.login
    return Visit(site, request, user)


async def checked_form(request: Request) -> AsyncIterator[FormData]:
    """Every route depends on it, so that no form can be added without the check."""
    is_upload = request.headers.get("content-type", "").startswith("multipart/form-data")
    if request.method != "POST":
        yield FormData()
    elif is_upload and hasattr(request.state, "login") and request.scope["route"].path == LABEL_ROUTE:
        _check_upload(request)
        async with request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_LARGEST_FORM) as form:
            yield _checked(request, form)
    else:
        yield _checked(request, await _typed_fields(request))


def _check_upload(request: Request) -> None:
    """Before any of it is read. The server reads no more than the length that was announced."""
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in request.headers:
        raise HTTPException(411, "The upload does not state its length. Make the proxy pass on Content-Length.")
    if int(length) > LARGEST_MASK_MEGABYTES * 10**6 + _LARGEST_FORM:
        raise HTTPException(
            413,
            f"The mask is larger than the limit of {LARGEST_MASK_MEGABYTES} MB. Save it as .nii.gz, or give it with "
            "`labels import`.",
        )


async def _typed_fields(request: Request) -> FormData:
    most = _LARGEST_FORM if hasattr(request.state, "login") else _LARGEST_LOGIN
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise HTTPException(413, f"The form is larger than the limit of {most // 1024} KiB.")
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise HTTPException(400, "The form is not in UTF-8, or has too many fields.") from None
    return FormData([*fields])


def _checked(request: Request, form: FormData) -> FormData:
    token, sent = token_of(request), field(form, "csrf")
    # Cookies know no ports, so another service on this host could plant one. The browser tells who sent the form.
    is_own = request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", "none")
    if not (is_own and token and hmac.compare_digest(sent.encode(), form_token(token).encode())):
        raise HTTPException(403, "The form has expired, or came from another site. Open the page again.")
    fields = form.multi_items()
    return FormData([(key, value.replace("\0", "") if isinstance(value, str) else value) for key, value in fields])


Visitor = Annotated[Visit, Depends(visit)]
Form = Annotated[FormData, Depends(checked_form)]


def field(form: FormData, name: str) -> str:
    return str(form.get(name, ""))


def number_in(form: FormData, name: str) -> int:
    if not ((text := field(form, name)).isdecimal() and len(text) < 11 and int(text) <= LARGEST_NUMBER):
        raise HTTPException(400, "The form is incomplete. Open the page again.")
    return int(text)
