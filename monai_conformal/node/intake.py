"""What happens to a received object before Success is answered."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from monai_conformal.dicom.equipment import is_ours
from monai_conformal.dicom.header import is_sound, peek_header, read_header
from monai_conformal.dicom.values import text_of
from monai_conformal.errors import InputError
from monai_conformal.node.ledger import Ledger
from monai_conformal.node.spool import Spool

log = logging.getLogger(__name__)

# DICOM allows 64 characters. Some devices write a few more.
_LONGEST_UID = 256


@dataclass(frozen=True)
class Intake:
    ledger: Ledger
    spool: Spool
    on_arrival: Callable[[], None]

    def __call__(self, received: Path, caller: str, broken_off: bool = False) -> None:
        if broken_off:
            self._note_missing(received, caller)
            return
        try:
            header = read_header(received)
        except InputError:
            # Refused, so that its sender knows; but kept, so that nothing is ruled out on the study's other images.
            header = peek_header(received)
            uids = _uids(header)
            if uids and not is_sound(self.spool.image_path(*uids)):
                self._keep(received, caller, header, *uids)
            raise
        if is_ours(header):
            log.info("Ignored one of our own reports, from %s", caller)
        elif uids := _uids(header):
            self._keep(received, caller, header, *uids)
        else:
            raise InputError("has no usable StudyInstanceUID or SOPInstanceUID.")

    def _note_missing(self, stub: Path, caller: str) -> None:
        """An image's header stands in for it, so that nothing is ruled out on the part of its study that came."""
        header = peek_header(stub)
        uids = _uids(header)
        if not uids or not text_of(header, "Rows") or is_ours(header) or is_sound(stub):
            return
        if self.spool.image_path(*uids).parent.exists():
            with suppress(FileExistsError):  # the sender may have sent it again already
                self._keep(stub, caller, header, *uids, whole=False)

    def _keep(
        self, received: Path, caller: str, header: Dataset, study_uid: str, image_uid: str, whole: bool = True
    ) -> None:
        file = self.spool.keep_image(received, self.spool.image_path(study_uid, image_uid), overwrite=whole)
        accession = text_of(header, "AccessionNumber")
        revision = self.ledger.record_arrival(study_uid, image_uid, file, caller, accession=accession)
        (self.spool.root / file).stat()  # no Success if retention has deleted it at this very moment
        self.on_arrival()
        if whole:
            log.info("Study %d: received an object from %s", revision.study, caller)
        else:
            log.warning("Study %d: an image from %s broke off, and must be sent again", revision.study, caller)


def _uids(header: Dataset) -> tuple[str, str] | None:
    uids = text_of(header, "StudyInstanceUID"), text_of(header, "SOPInstanceUID")
    return uids if all(0 < len(uid) <= _LONGEST_UID and uid.isprintable() for uid in uids) else None
