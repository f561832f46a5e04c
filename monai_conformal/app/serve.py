"""Run a node until it is told to stop."""

import gc
import logging
import os
import signal
import time
from contextlib import suppress

from monai_conformal.node.config import NodeConfig
from monai_conformal.node.scoring import open_scorers
from monai_conformal.node.service import running_node

log = logging.getLogger(__name__)


def serve(config: NodeConfig) -> None:
    """SIGTERM or Ctrl-C stops it in order. A second signal stops it at once, which loses nothing either."""
    os.umask(0o077)
    signals = (signal.SIGINT, signal.SIGTERM)
    scorers = open_scorers(config.models)
    with running_node(config, scorers) as node:
        gc.freeze()  # pynetdicom runs the collector twice a minute, and it would walk all of torch each time
        with suppress(KeyboardInterrupt):
            for number in signals:
                signal.signal(number, signal.default_int_handler)
            log.info("Models: %s", ", ".join(scorers))
            log.info("Reports are kept in %s", config.storage.absolute() / "reports")
            log.info("Reports are sent to %s", ", ".join(map(str, config.destinations)) or "no destination")
            log.info("Listening as %s on %s:%d", config.listen.ae_title, config.listen.host, node.port)
            while True:
                time.sleep(1)  # a signal that another thread caught is noticed only on waking
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        log.info("Stopping")
    log.info("Stopped")
