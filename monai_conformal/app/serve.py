"""Run a node until it is told to stop."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.service import Role, running_node
from monai_conformal.node.store.database import DamagedLedgerError
from monai_conformal.pacs.destinations import WITHOUT_MASKS

if TYPE_CHECKING:
    from monai_conformal.node.work.scorer import NodeScorer

log = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 10


def serve(config: NodeConfig, role: Role = Role.BOTH) -> None:
    """SIGTERM or Ctrl-C stops it in order. A second signal stops it at once, which loses nothing either."""
    os.umask(0o077)
    signals = (signal.SIGINT, signal.SIGTERM)
    if role != Role.BOTH and config.database is None:
        raise InputError(f"--role {role} needs PostgreSQL. Set `database` in the node file, or leave out --role.")
    if web := config.web if role != Role.WORKER else None:
        from monai_conformal.web.server import check_web, dashboard  # it needs torch

        check_web(web)
    scorers = {} if role == Role.LISTENER else _scorers(config)
    models = {name: one.model for name, one in scorers.items()}
    with ExitStack() as on_exit, running_node(config, scorers, role, _restart) as node, ExitStack() as parts:
        on_exit.push(lambda kind, *_: _exit_soon(1) if kind is DamagedLedgerError else None)
        if web:
            log.info("The dashboard is at %s", parts.enter_context(dashboard(config, web, node.ledger, models)))
        gc.freeze()  # pynetdicom runs the collector twice a minute, and it would walk all of torch each time
        with suppress(KeyboardInterrupt):
            for number in signals:
                signal.signal(number, signal.default_int_handler)
            if role != Role.LISTENER:
                _announce(config, scorers)
            if role == Role.WORKER:
                log.info("Waiting for studies from the listeners")
            else:
                log.info("Listening as %s on %s:%d", config.listen.ae_title, config.listen.host, node.port)
            while True:
                time.sleep(1)  # a signal that another thread caught is noticed only on waking
                node.require_sound()
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        log.info("Stopping")
    log.info("Stopped")
    _exit_soon(0)


def _announce(config: NodeConfig, scorers: Mapping[str, "NodeScorer"]) -> None:
    log.info("Models: %s", ", ".join(scorers))
    log.info("Reports are kept in %s", config.storage.absolute() / "reports")
    log.info("Reports are sent to %s", ", ".join(map(str, config.destinations)) or "no destination")
    for destination in config.destinations:
        if destination.lacks_cited_masks and any(one.model.has_masks for one in scorers.values()):
            log.warning("Destination %s: %s", destination, WITHOUT_MASKS)


def _exit_soon(code: int) -> None:
    """Python would wait for a job that outlasted the drain or waits for the database. Another start takes it up."""
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, [code])
    deadline.daemon = True
    deadline.start()


def _scorers(config: NodeConfig) -> Mapping[str, "NodeScorer"]:
    import torch  # a listener needs none

    from monai_conformal.node.work.scorer import open_scorers

    if "OMP_NUM_THREADS" not in os.environ:  # each layer would wait for the core that receives and delivers
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
    return open_scorers(config.models)


def _restart() -> None:
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
