"""The time limit on scoring a study."""

import faulthandler
import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from monai_conformal.node.store.ledger import Ledger, Revision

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
    _deadlines: list[float] = field(default_factory=list, init=False)  # one study may write while the next is scored
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def __call__(self, revision: Revision) -> None:
        timer = threading.Timer(self.seconds, self._give_up, [revision])
        timer.start()
        with self._lock:
            self._deadlines.append(deadline := time.monotonic() + self.seconds + _GRACE_SECONDS)
            self._arm_exit()
        try:
            self.work(revision)
        finally:
            timer.cancel()
            with self._lock:
                self._deadlines.remove(deadline)
                self._arm_exit()

    def _arm_exit(self) -> None:
        """Compiled code that hangs may stop every Python thread. This exit needs none, and counts as a try."""
        if self._deadlines:
            faulthandler.dump_traceback_later(max(1, self._deadlines[0] - time.monotonic()), exit=True, file=2)
        else:
            faulthandler.cancel_dump_traceback_later()

    def _give_up(self, revision: Revision) -> None:
        reason = f"set aside: scoring took more than scoring_seconds, {self.seconds:g} s"
        log.error("Study %d: %s. The process restarts", revision.study, reason)
        try:
            for model in self.models:
                self.ledger.set_aside(revision, model, reason)  # marks only the one that is running
        finally:
            self.restart()
