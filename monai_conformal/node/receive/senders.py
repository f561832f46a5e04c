"""Follows what each association sends, to tell when it has finished with a study and when it was cut off."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from uuid import uuid4

from pydicom import Dataset

from monai_conformal.dicom.header import is_ours, text_of
from monai_conformal.node.config import ListenerConfig
from monai_conformal.node.loop import Loop, described
from monai_conformal.node.receive.intake import Intake, usable_uid
from monai_conformal.node.receive.refusals import RefusalFile
from monai_conformal.node.receive.transfer import Transfer
from monai_conformal.node.store.completeness import Change, Hold, HoldCutOff, HoldReleased, MissingObject

log = logging.getLogger(__name__)

_REVIEW_SECONDS = 0.2
_PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "RG")


@dataclass
class _Progress:
    last: float
    objects: int = 0
    is_silent: bool = False


@dataclass
class _Recent:
    """The series that were left in the last so many seconds."""

    seconds: float
    _left: dict[str, float] = field(default_factory=dict)

    def add(self, series: str) -> None:
        now = time.monotonic()
        self._left = {name: when for name, when in self._left.items() if now < when + self.seconds} | {series: now}

    def __contains__(self, series: str) -> bool:
        return time.monotonic() < self._left.get(series, -self.seconds) + self.seconds


class Senders:
    """The associations of one listener. Inside a `with` block it ends the holds whose time is up."""

    def __init__(self, intake: Intake, process: str, config: ListenerConfig) -> None:
        self.intake, self.process = intake, process
        self.quiet_seconds, self.pause_seconds = config.quiet_seconds, config.limits.pause_seconds
        self._lock = threading.Lock()
        self._senders: set[Sender] = set()
        self._released = _Recent(config.quiet_seconds)
        self._lingering: dict[Hold, float] = {}
        self._refusals = RefusalFile(intake.ledger, intake.spool, process)
        self._loop = Loop("Tracking transfers", self._review)

    def __enter__(self) -> Self:
        self._refusals.update()
        self._loop.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.__exit__()

    def open(self, incoming: Callable[[], list[Transfer]]) -> "Sender":
        sender = Sender(self, incoming)
        with self._lock:
            self._senders.add(sender)
        return sender

    def close(self, sender: "Sender", released: dict[Hold, _Progress]) -> None:
        """A release says nothing of a series that is spread over associations: the next may be about to open.

        Its hold lasts for the quiet time, so that the series counts as cut if this listener goes down before then.
        """
        finished = []
        with self._lock:
            self._senders.discard(sender)
            for hold, carried in released.items():
                if hold.series and (carried.objects == 1 or hold.series in self._released):
                    self._lingering[hold] = carried.last + self.quiet_seconds
                else:
                    finished.append(HoldReleased(hold))
                if hold.series:
                    self._released.add(hold.series)
        self.note(*finished)

    def note(self, *changes: Change) -> None:
        if not changes:
            return
        try:
            self.intake.ledger.note(*changes)
        except Exception as error:
            log.error("A transfer will be recorded once the ledger can be written again: %s", described(error))
            self._refusals.update()
        else:
            self.intake.on_arrival()

    def _review(self) -> float:
        self.intake.ledger.catch_up()
        if not self.intake.ledger.backlog():
            self._refusals.update()
        with self._lock:
            senders = list(self._senders)
            over = [hold for hold, until in self._lingering.items() if until <= time.monotonic()]
            for hold in over:
                del self._lingering[hold]
        self.note(*map(HoldReleased, over))
        for sender in senders:
            sender.review()
        return _REVIEW_SECONDS


class Sender:
    """One association. It holds the study that it last carried until it goes on, ends, or pauses too long."""

    def __init__(self, senders: Senders, incoming: Callable[[], list[Transfer]]) -> None:
        self._senders, self._incoming, self._id = senders, incoming, uuid4().hex
        self._lock = threading.RLock()
        self._held: dict[Hold, _Progress] = {}
        self._left = _Recent(senders.pause_seconds)
        self._interleaves = False
        self._last_echo = self._last_object = time.monotonic()
        self._seen: Transfer | None = None  # the newest transfer that the ledger knows about, or need not

    def store(self, transfer: Transfer, file: Path, caller: str) -> None:
        with self._lock:
            self._seen = transfer
            self._senders.intake(file, caller, holding=self._carry, header=transfer.sound_header)

    def refuse(self, transfer: Transfer, for_its_content: bool) -> None:
        """Records the object as missing, unless it was damaged and an intact copy is stored.

        An object that we failed to store is always missing, since it may have corrected the stored copy.
        """
        with self._lock:
            self._seen = transfer
            header = transfer.header() or Dataset()
            last_study = next(reversed(self._held)).study_uid if self._held else ""
            if not is_ours(header) and (study := usable_uid(header, "StudyInstanceUID") or last_study):
                self._senders.note(self._missing(transfer, header, study, for_its_content))

    def echoed(self) -> None:
        self._last_echo = time.monotonic()

    def end(self, released: bool) -> None:
        with self._lock:
            held, self._held = self._held, {}
            if not released:
                self._senders.note(*(HoldCutOff(hold) for hold, carried in held.items() if not carried.is_silent))
            self._senders.close(self, held if released else {})

    def review(self) -> None:
        if not self._lock.acquire(blocking=False):  # it is storing
            return
        try:
            if transfers := self._incoming():
                self._announce(transfers[0])
            self._end_pauses(is_sending=bool(transfers))
        finally:
            self._lock.release()

    def _carry(self, header: Dataset) -> Hold:
        series = usable_uid(header, "SeriesInstanceUID") if is_slice(header) else ""
        hold = Hold(text_of(header, "StudyInstanceUID"), series, self._id, self._senders.process)
        self._interleaves = series in self._left or (self._interleaves and any(one.series for one in self._held))
        finished = [other for other in self._held if other != hold and self._has_left(other, hold)]
        for other in finished:
            del self._held[other]
            if other.series:
                self._left.add(other.series)
        if any(other.study_uid == hold.study_uid for other in finished):  # or the study would be free for a moment
            self._senders.note(hold)
        self._senders.note(*map(HoldReleased, finished))
        earlier = self._held.pop(hold, None)
        self._last_object = time.monotonic()
        self._held[hold] = _Progress(self._last_object, earlier.objects + 1 if earlier else 1)
        return hold

    def _has_left(self, earlier: Hold, now: Hold) -> bool:
        """A dose report may stand between two slices. A router that mixes series has not left any by going on."""
        if earlier.series and self._interleaves:
            return False
        return earlier.study_uid != now.study_uid or bool(now.series)

    def _announce(self, transfer: Transfer) -> None:
        """An object that is slow to come counts as missing until it is whole."""
        if transfer is self._seen or time.monotonic() < transfer.began + _REVIEW_SECONDS:
            return
        if header := transfer.header():
            self._seen = transfer
            if usable_uid(header, "StudyInstanceUID") and not is_ours(header):
                hold = self._carry(header)
                self._held[hold].objects -= 1
                self._senders.note(hold, self._missing(transfer, header, hold.study_uid, copy_will_do=True))

    def _end_pauses(self, is_sending: bool) -> None:
        """Ends paused holds. A series counts as finished if its sender has since sent a C-ECHO or other objects."""
        for hold, carried in list(self._held.items()):
            if time.monotonic() < (end := carried.last + self._senders.pause_seconds):
                continue
            if self._last_echo > carried.last or self._last_object > end:
                del self._held[hold]
                self._senders.note(HoldReleased(hold))
            elif not (carried.is_silent or is_sending):
                carried.is_silent = True
                self._senders.note(HoldCutOff(hold, silent=True))

    def _missing(self, transfer: Transfer, header: Dataset, study_uid: str, copy_will_do: bool) -> MissingObject:
        uid = usable_uid(header, "SOPInstanceUID") or transfer.uid
        series = usable_uid(header, "SeriesInstanceUID") if usable_uid(header, "StudyInstanceUID") else ""
        copy = self._senders.intake.sound_copy(study_uid, series, uid) if copy_will_do else ""
        return MissingObject(study_uid, series, uid, copy)


def is_slice(header: Dataset) -> bool:
    """Whether an image has a place in the patient, and so may be one part of a volume."""
    is_placed = text_of(header, "ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in header
    return bool(is_placed) and text_of(header, "Modality") not in _PROJECTIONS
