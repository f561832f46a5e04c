"""What happens to a received object before Success is answered."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from monai_conformal.dicom.header import is_ours, is_sound, peek_header, read_file, read_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.node.store.completeness import Hold
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.patients import Patient
from monai_conformal.node.store.spool import Spool

log = logging.getLogger(__name__)

# DICOM allows 64 characters. Some devices write a few more.
LONGEST_UID = 256
_MOST_COMPARED_BYTES = 2**28
_PLACES = [threading.Lock() for _ in range(256)]  # so that two objects with one UID don't both find its place free

# Gives the hold under which an object with this header comes.
Holding = Callable[[Dataset], Hold]


@dataclass(frozen=True)
class Intake:
    ledger: Ledger
    spool: Spool
    on_arrival: Callable[[], None]

    def __call__(
        self,
        received: Path,
        caller: str,
        broken_off: bool = False,
        holding: Holding | None = None,
        header: Dataset | None = None,
    ) -> None:
        """`header` is what `read_header` gave for this file, if it has been read already."""
        if broken_off:
            self._note_missing(received, caller)
            return
        try:
            header = header or read_header(received)
        except InputError:
            # Refused, so that its sender knows; but kept, so that nothing is ruled out on the study's other images.
            header = peek_header(received)
            uids = _uids(header)
            if uids and not is_sound(self.spool.image_path(*uids)):
                self._keep(received, caller, header, holding)
            raise
        if is_ours(header):
            log.info("Ignored a report from monai-conformal, which %s sent back", caller)
        elif _uids(header):
            self._keep(received, caller, header, holding)
        else:
            raise InputError("has no usable StudyInstanceUID or SOPInstanceUID.")

    def sound_copy(self, study_uid: str, series_uid: str, image_uid: str) -> str:
        """The file that holds this object already, as the ledger names it, if there is one."""
        file = self.spool.find_image(study_uid, image_uid, series_uid)
        is_copy = is_sound(file) and series_uid in ("", usable_uid(peek_header(file), "SeriesInstanceUID"))
        return self.spool.relative(file) if is_copy else ""

    def _note_missing(self, stub: Path, caller: str) -> None:
        """An image's header stands in for it, so that a report can name it."""
        header = peek_header(stub)
        uids = _uids(header)
        if not uids or not text_of(header, "Rows") or is_ours(header) or is_sound(stub):
            return
        if (place := self.spool.image_path(*uids)).parent.exists() and not place.exists():
            with suppress(FileExistsError):  # the sender may have sent it again already
                self._keep(stub, caller, header, None, whole=False)

    def _keep(self, received: Path, caller: str, header: Dataset, holding: Holding | None, whole: bool = True) -> None:
        study_uid, series_uid, image_uid = (
            usable_uid(header, f"{key}InstanceUID") for key in ("Study", "Series", "SOP")
        )
        hold = holding(header) if holding else None
        with _PLACES[hash(image_uid) % len(_PLACES)]:
            place = self.spool.find_image(study_uid, image_uid, series_uid)
            if _is_another_image(place, received, series_uid):
                place = self.spool.image_path(study_uid, image_uid, series_uid)
            file = self.spool.keep_image(received, place, overwrite=whole)
        accession, patient = text_of(header, "AccessionNumber"), Patient.of(header)
        revision = self.ledger.record_arrival(study_uid, image_uid, file, caller, accession, series_uid, hold, patient)
        (self.spool.root / file).stat()  # no Success if retention has deleted it at this very moment
        if not hold:  # else nothing is due before the hold ends
            self.on_arrival()
        if whole:
            log.info("Study %d: received an object from %s", revision.study, caller)
        else:
            log.warning("Study %d: the transfer of an image from %s broke off. Send it again", revision.study, caller)


def usable_uid(header: Dataset, keyword: str) -> str:
    """Empty if it is absent, or unfit for the ledger."""
    uid = text_of(header, keyword)
    return uid if len(uid) <= LONGEST_UID and uid.isprintable() else ""


def _uids(header: Dataset) -> tuple[str, str] | None:
    uids = usable_uid(header, "StudyInstanceUID"), usable_uid(header, "SOPInstanceUID")
    return uids if all(uids) else None


def _is_another_image(stored: Path, received: Path, series_uid: str) -> bool:
    """Some devices give two images one UID. The same pixels in another series are one image, corrected."""
    if not stored.exists() or not is_sound(stored):
        return False
    if usable_uid(peek_header(stored), "SeriesInstanceUID") == series_uid:
        return False
    if max(file.stat().st_size for file in (stored, received)) > _MOST_COMPARED_BYTES:
        return True
    with suppress(InputError):
        pixels = read_file(stored).get("PixelData")
        return not pixels or pixels != read_file(received).get("PixelData")
    return True
