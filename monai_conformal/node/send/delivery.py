"""Send what the ledger holds for one destination, until it has been taken."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydicom import Dataset
from sqlalchemy import Engine

from monai_conformal.dicom.header import read_file
from monai_conformal.errors import InputError
from monai_conformal.node.loop import Loop
from monai_conformal.node.send.outbox import Delivery, Outbox
from monai_conformal.node.store.spool import Spool
from monai_conformal.pacs.destinations import Destination
from monai_conformal.pacs.dicomweb import web_connected
from monai_conformal.pacs.dimse import DroppedError, Endpoint, PeerRefusedError, UnavailableError, connected
from monai_conformal.reports.formats import SR_CLASSES
from monai_conformal.reports.values import source_instance

log = logging.getLogger(__name__)

LONGEST_WAIT = 30
LONGEST_WAIT_AFTER_REFUSAL = 600
_FRESH_SECONDS = 3600  # a peer in trouble may refuse instead of going silent, so at first that counts as an outage
_POLL_SECONDS = 1
_PER_ASSOCIATION = 20
_PIXEL_BYTES_AT_ONCE = 2**27  # the SEG of a whole body can be larger than that


@contextmanager
def delivering(ae_title: str, name: str, destination: Destination, engine: Engine, spool: Spool) -> Iterator[Loop]:
    """Serve one destination in the background. No other process may serve it meanwhile."""
    caller = Endpoint(ae_title)
    courier = Courier(caller, destination, Outbox(engine, name), spool)
    try:
        with Loop(f"Delivery to {destination}", courier.poll) as loop:
            yield loop
    finally:
        caller.hang_up()


class Courier:
    """Every attempt sends the file that was written once: a PACS may discard new content under a UID that it knows."""

    def __init__(self, caller: Endpoint, destination: Destination, outbox: Outbox, spool: Spool) -> None:
        self._caller, self._destination, self._outbox, self._spool = caller, destination, outbox, spool
        self._outages = 0
        self._paused_until = time.monotonic()
        self._clock_offset = _clock_offset()
        destination.check()
        outbox.keep_only(destination.kinds)
        outbox.make_all_due()  # a restart often follows a repair

    def poll(self) -> float:
        """Like `send_due`, but back in time for what other processes add."""
        wait = self.send_due()
        return _POLL_SECONDS if wait is None else min(wait, _POLL_SECONDS)

    def send_due(self) -> float | None:
        """Send some of what is due. Returns the seconds until more is, or None when all has been sent."""
        earlier, self._clock_offset = self._clock_offset, _clock_offset()
        if self._clock_offset < earlier - 1:  # the clock went back, and the ledger's times are by the old one
            self._outbox.make_all_due()
        if time.monotonic() >= self._paused_until:
            self._outbox.supersede_refused()
            try:
                self._send(self._read(self._outbox.due(_PER_ASSOCIATION)))
                self._outages = 0
            except UnavailableError as error:
                self._pause(str(error), error.retry_after)
            except InputError as error:  # certificates or credentials have gone
                self._pause(str(error))
        if (pause := self._paused_until - time.monotonic()) > 0:
            return pause
        next_try = self._outbox.next_try()
        return None if next_try is None else max(0, next_try - time.time())

    def _read(self, deliveries: list[Delivery]) -> dict[Delivery, Dataset]:
        datasets: dict[Delivery, Dataset] = {}
        for delivery in deliveries:
            if sum(len(one.get("PixelData") or b"") for one in datasets.values()) > _PIXEL_BYTES_AT_ONCE:
                break
            try:
                dataset = read_file(self._spool.root / delivery.file)
                datasets[delivery] = self._fitted(delivery, dataset) if delivery.kind == "sr" else dataset
            except InputError:  # its message has the file's name, which holds a UID
                self._defer(delivery, "refused", "its file in the storage can't be read")
        return datasets

    def _fitted(self, delivery: Delivery, sr: Dataset) -> Dataset:
        """The SR that names what this peer holds, and after a refusal has the class that the node file now asks for."""
        from monai_conformal.reports.formats.sr_forms import predecessors, sr_form  # a listener must not import torch

        sop_class = SR_CLASSES[self._destination.sr_class] if delivery.never_taken else sr.SOPClassUID
        named = predecessors(sr)
        earlier = [self._spool.root / file for file in self._outbox.to_replace(delivery)] if named else []
        held = [source_instance(read_file(file)) for file in earlier if file.exists()]
        if sop_class == sr.SOPClassUID and (not held or held == named):
            return sr
        form = sr_form(self._spool.root / delivery.original, sop_class, held)
        self._outbox.record_form(delivery, self._spool.keep_report(form.parent, {"sr": form})["sr"])
        return read_file(form)

    def _send(self, datasets: dict[Delivery, Dataset]) -> None:
        if datasets:
            peer = self._destination
            with web_connected(peer) if peer.url else connected(self._caller, peer, datasets.values()) as store:
                for delivery, dataset in datasets.items():
                    if not self._send_one(store, delivery, dataset):
                        return

    def _send_one(self, store: Callable[[Dataset], None], delivery: Delivery, dataset: Dataset) -> bool:
        """Returns whether the connection still stands."""
        try:
            store(dataset)
        except DroppedError as error:  # some peers refuse that way, but once may be chance
            self._defer(delivery, "refused" if delivery.reason == str(error) else "pending", str(error))
            return False
        except PeerRefusedError as error:
            self._defer(delivery, "refused", str(error), error.retry_after)
        else:
            self._outbox.mark_sent(delivery)
            log.info("Study %d: %s sent to %s", delivery.study, delivery.kind, self._destination)
        return True

    def _defer(self, delivery: Delivery, state: str, reason: str, at_least: float = 0) -> None:
        is_lasting = state == "refused" and time.time() - delivery.written > _FRESH_SECONDS
        wait = _back_off(delivery.attempts, LONGEST_WAIT_AFTER_REFUSAL if is_lasting else LONGEST_WAIT)
        self._outbox.defer(delivery, state, reason, time.time() + max(wait, at_least))
        if reason != delivery.reason:
            message = "Study %d: %s not sent to %s: %s. It will be tried again"
            log.warning(message, delivery.study, delivery.kind, self._destination, reason)

    def _pause(self, reason: str, at_least: float = 0) -> None:
        wait = max(_back_off(self._outages, LONGEST_WAIT), at_least)
        self._outages += 1
        self._paused_until = time.monotonic() + wait
        self._outbox.defer_all(reason, time.time() + wait)
        log.warning("Reports wait for %s: %s. Next try in %d s", self._destination, reason, wait)


def _clock_offset() -> float:
    """It changes only when the clock is set."""
    return time.time() - time.monotonic()


def _back_off(failures: int, longest: int) -> int:
    return min(1 << failures, longest)
