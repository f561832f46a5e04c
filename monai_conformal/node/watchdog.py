"""A study that hangs its worker."""

import faulthandler
import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from monai_conformal.node.ledger import Ledger, Revision

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Watchdog:
    """Sets a study aside when `work` takes too long. Python can't stop a thread, so `restart` ends the process."""

    work: Callable[[Revision], None]
    ledger: Ledger
    models: Collection[str]
    seconds: float
    restart: Callable[[], None]

    def __call__(self, revision: Revision) -> None:
        timer = threading.Timer(self.seconds, self._give_up, [revision])
        timer.start()
        # Compiled code that hangs may stop every Python thread. This exit needs none, and counts as a try.
        faulthandler.dump_traceback_later(self.seconds + _GRACE_SECONDS, exit=True, file=2)
        try:
            self.work(revision)
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _give_up(self, revision: Revision) -> None:
        reason = f"set aside: scoring took more than scoring_seconds, {self.seconds:g} s"
        log.error("Study %d: %s. Starting afresh", revision.study, reason)
        try:
            for model in self.models:
                self.ledger.set_aside(revision, model, reason)  # marks only the one that is running
        finally:
            self.restart()
