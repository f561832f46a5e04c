"""The dashboard's HTTP server, in a thread of the node's process."""

import logging
import os
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.ledger import Ledger
from monai_conformal.node.spool import Spool
from monai_conformal.node.web_settings import Web
from monai_conformal.web.application import application
from monai_conformal.web.sessions import Sessions
from monai_conformal.web.site import Site
from monai_conformal.web.users import Users

_SECONDS_TO_FINISH = 5

# Its messages may quote a request.
logging.getLogger("uvicorn").propagate = False
logging.getLogger("uvicorn").addHandler(logging.NullHandler())


def check_web(web: Web) -> None:
    """Find unusable users, tokens and certificates before the models are loaded."""
    Users(web.users)
    if web.metrics_token:
        web.metrics_token.authorization()
    if web.tls:
        web.tls.context(ssl.Purpose.CLIENT_AUTH)


@contextmanager
def dashboard(config: NodeConfig, web: Web, ledger: Ledger) -> Iterator[str]:
    """Gives its address."""
    sessions = Sessions(ledger.engine, Users(web.users), web.idle_minutes * 60)
    settings = uvicorn.Config(
        application(Site(config, web, ledger, Spool(config.storage), sessions)),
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
