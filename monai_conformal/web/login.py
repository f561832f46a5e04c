"""Logging in and out."""

import logging
import re
import secrets
from functools import partial
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.routing import Match

from monai_conformal.node.store.sessions import GUESSING_SECONDS, TooManyAttemptsError
from monai_conformal.web.pages import render
from monai_conformal.web.site import Form, Visitor, field, form_token, site_of, token_of

log = logging.getLogger(__name__)

routes = APIRouter()

# No host, and nothing that a browser would read as the start of one.
_ADDRESS = re.compile(r"(?P<path>/|(/[a-z0-9_]+){1,4})(\?[\w=&%+.,*~-]{1,500})?", re.ASCII)


def login_address(request: Request) -> str:
    """Of the login that leads on to the page that was asked for."""
    asked = _own_page(request, f"{request.scope['path']}?{request.url.query}".removesuffix("?"))
    return "/login" if asked == "/" else f"/login?{urlencode({'next': asked}, safe='/')}"


def _own_page(request: Request, address: str) -> str:
    """The address if it is that of one of our pages, and otherwise Triage's."""
    if not (found := _ADDRESS.fullmatch(address)) or found["path"] == "/login":
        return "/"
    scope = {"type": "http", "method": "GET", "path": found["path"]}
    return address if any(route.matches(scope)[0] == Match.FULL for route in request.app.routes) else "/"


@routes.get("/login")
def login_page(request: Request) -> Response:
    return _page(request, request.query_params.get("next", "/"))


@routes.post("/login")
def log_in(request: Request, form: Form) -> Response:
    site, address = site_of(request), request.client.host if request.client else ""
    authenticate = partial(site.users.authenticate, password=field(form, "password"))
    asked = _own_page(request, field(form, "next"))
    try:
        token = site.sessions.log_in(field(form, "login"), address, authenticate)
    except TooManyAttemptsError:
        return _page(request, asked, f"Too many failed logins. Try again in {GUESSING_SECONDS // 60} minutes.", 429)
    if not token:
        log.warning("A login from %.64r failed", address)
        return _page(request, asked, "The login or the password is wrong.", 401)
    return _with_cookie(request, RedirectResponse(asked, 303), token)


@routes.post("/logout")
def log_out(visit: Visitor, _: Form) -> Response:
    visit.site.sessions.log_out(token_of(visit.request), visit.user.login)
    return RedirectResponse("/login", 303)


def _page(request: Request, asked: str, problem: str = "", status: int = 200) -> Response:
    """Until the login, the cookie only ties the form to this browser."""
    token = token_of(request) or secrets.token_urlsafe(32)
    values = {"problem": problem, "csrf": form_token(token), "next": _own_page(request, asked)}
    return _with_cookie(request, render("login", status, **values), token)


def _with_cookie(request: Request, response: Response, token: str) -> Response:
    site = site_of(request)
    response.set_cookie(site.cookie, token, httponly=True, samesite="lax", secure=site.web.is_encrypted)
    return response
