"""The routes, and what happens around every request: login, form check, headers, log and errors."""

import logging
from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from monai_conformal.node.loop import described
from monai_conformal.web import lists, login, monitoring, pictures, probes, review, study
from monai_conformal.web.rendering import CONTENT_POLICY, render
from monai_conformal.web.site import Site, checked_form, site_of, visit

log = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def application(site: Site) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.site = site
    app.include_router(probes.routes)
    app.include_router(login.routes)
    for part in (lists, study, pictures, review, monitoring):
        app.include_router(part.routes, dependencies=[Depends(visit), Depends(checked_form)])
    app.add_exception_handler(HTTPException, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    app.middleware("http")(_around)
    return app


async def _around(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        response = await answer(request)
    except Exception as error:
        log.error("The dashboard failed: %s", described(error))
        status = 503 if isinstance(error, OperationalError) else 500
        response = render("error", status, problem="The node could not answer. Its log tells why.")
    response.headers.update(_HEADERS)
    if site_of(request).web.is_encrypted:
        response.headers["Strict-Transport-Security"] = "max-age=31536000"
    if user := getattr(request.state, "login", None):
        # Not the address as typed, which may hold anything. A route's parameters are the ledger's numbers.
        numbers = {
            key: value if value.isdecimal() and len(value) < 8 else "?" for key, value in request.path_params.items()
        }
        path = request.scope["route"].path.format_map(numbers)
        log.info("Dashboard: %s %s %s %d", user, request.method, path, response.status_code)
    return response


def _refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException) or error.status_code == 404:
        return render("error", 404, problem="There is no such page.")
    if error.status_code != 401:
        return render("error", error.status_code, problem=error.detail)
    if request.method == "GET":
        return RedirectResponse("/login", 303)
    return render("error", 401, problem="Your session has ended, so nothing was recorded. Log in again.")
