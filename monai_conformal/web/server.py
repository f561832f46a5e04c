"""The dashboard's HTTP server, in a thread of the node's process."""

import logging
import os
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig, Web
from monai_conformal.node.loop import described
from monai_conformal.node.monitoring.true_masks import MaskReducer
from monai_conformal.node.store.dashboard import is_outage
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.spool import Spool
from monai_conformal.web import health, lists, login, monitoring, recalibration, review, study
from monai_conformal.web.pages import CONTENT_POLICY, render
from monai_conformal.web.site import Site, checked_form, site_of, visit
from monai_conformal.web.users import Users
from monai_conformal.web.viewer import routes as viewer

if TYPE_CHECKING:
    from monai_conformal.models.model import Model

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 5

# Uvicorn's messages may quote a request.
logging.getLogger("uvicorn").propagate = False
logging.getLogger("uvicorn").addHandler(logging.NullHandler())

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
    app.include_router(health.routes)
    app.include_router(login.routes)
    for part in (lists, study, viewer, review, monitoring, recalibration):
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
        status = 503 if is_outage(error) else 500
        response = render("error", status, problem="The node could not answer. The reason is in the node's log.")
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
        return RedirectResponse(login.login_address(request), 303)
    return render("error", 401, problem="Your session has ended, so nothing was recorded. Log in again.")


def check_web(web: Web) -> None:
    """Find unusable users, tokens and certificates before the models are loaded."""
    Users(web.users)
    if web.metrics_token:
        web.metrics_token.authorization()
    if web.tls:
        web.tls.context(ssl.Purpose.CLIENT_AUTH)


@contextmanager
def dashboard(
    config: NodeConfig, web: Web, ledger: Ledger, models: Mapping[str, "Model"] | None = None
) -> Iterator[str]:
    """Serve the dashboard within the block, and yield its address. `models` are those that are loaded already."""
    masks = MaskReducer(config, ledger, dict(models or {}))
    settings = uvicorn.Config(
        application(Site(config, web, ledger, Spool(config.storage), Users(web.users), masks)),
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        ssl_context_factory=(lambda *_: tls.context(ssl.Purpose.CLIENT_AUTH)) if (tls := web.tls) else None,
    )
    settings.load()  # here, so that an error reaches the caller
    server = uvicorn.Server(settings)
    with _bound(web) as listening:
        host = f"[{web.host}]" if ":" in web.host else web.host
        address = f"{'https' if web.tls else 'http'}://{host}:{listening.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listening],), name="Dashboard", daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(_SECONDS_TO_FINISH + 1)


def _bound(web: Web) -> socket.socket:
    try:
        return socket.create_server((web.host, web.port), family=socket.AF_INET6 if ":" in web.host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(
            f"The dashboard can't listen on {web.host}:{web.port}: {cause}. Give another web.host or web.port."
        ) from None
