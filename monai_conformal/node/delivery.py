"""Send what the ledger holds for one destination, until it has been taken."""

import logging
import time
from collections.abc import Callable

from pydicom import Dataset

from monai_conformal.dicom.header import read_file
from monai_conformal.errors import InputError
from monai_conformal.node.destinations import Destination
from monai_conformal.node.endpoint import Endpoint
from monai_conformal.node.outbox import Delivery, Outbox
from monai_conformal.node.sending import DroppedError, RefusedError, UnavailableError, connected
from monai_conformal.node.spool import Spool

log = logging.getLogger(__name__)

LONGEST_WAIT_IN_OUTAGE = 30
LONGEST_WAIT_AFTER_REFUSAL = 3600
_PER_ASSOCIATION = 20


class Courier:
    """Every attempt sends the file that was written once: a PACS may discard new content under a UID that it knows."""

    def __init__(self, caller: Endpoint, destination: Destination, outbox: Outbox, spool: Spool) -> None:
        self._caller, self._destination, self._outbox, self._spool = caller, destination, outbox, spool
        self._outages = 0
        self._paused_until = 0.0
        outbox.make_all_due()  # a restart often follows a repair

    def send_due(self) -> float | None:
        """Send some of what is due. Returns the seconds until more is, or None when all has been sent."""
        if time.time() >= self._paused_until:  # in an outage new reports wait too, which keeps them in order
            try:
                self._send(self._read(self._outbox.due(_PER_ASSOCIATION)))
                self._outages = 0
            except UnavailableError as error:
                self._pause(str(error))
        next_try = self._outbox.next_try()
        return None if next_try is None else max(0, max(next_try, self._paused_until) - time.time())

    def _read(self, deliveries: list[Delivery]) -> dict[Delivery, Dataset]:
        datasets = {}
        for delivery in deliveries:
            try:
                datasets[delivery] = read_file(self._spool.root / delivery.file)
            except InputError as error:
                self._defer(delivery, str(error), LONGEST_WAIT_AFTER_REFUSAL)
        return datasets

    def _send(self, datasets: dict[Delivery, Dataset]) -> None:
        if datasets:
            with connected(self._caller, self._destination, datasets.values()) as store:
                for delivery, dataset in datasets.items():
                    if not self._send_one(store, delivery, dataset):
                        return

    def _send_one(self, store: Callable[[Dataset], None], delivery: Delivery, dataset: Dataset) -> bool:
        """Returns whether the connection still stands."""
        try:
            store(dataset)
        except DroppedError as error:
            self._defer(delivery, str(error), LONGEST_WAIT_IN_OUTAGE)
            return False
        except RefusedError as error:
            self._defer(delivery, str(error), LONGEST_WAIT_AFTER_REFUSAL)
        else:
            self._outbox.mark_sent(delivery)
            log.info("Study %d: %s sent to %s", delivery.study, delivery.kind, self._destination)
        return True

    def _defer(self, delivery: Delivery, reason: str, longest: int) -> None:
        wait = _back_off(delivery.attempts, longest)
        self._outbox.defer(delivery, reason, time.time() + wait)
        message = "Study %d: %s not sent to %s: %s. Next try in %d s"
        log.warning(message, delivery.study, delivery.kind, self._destination, reason, wait)

    def _pause(self, reason: str) -> None:
        wait = _back_off(self._outages, LONGEST_WAIT_IN_OUTAGE)
        self._outages += 1
        self._paused_until = time.time() + wait
        self._outbox.defer_all(reason, self._paused_until)
        log.warning("Reports wait for %s: %s. Next try in %d s", self._destination, reason, wait)


def _back_off(failures: int, longest: int) -> int:
    return min(1 << failures, longest)
