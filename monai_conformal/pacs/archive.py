"""A PACS that can be searched and read, by whichever protocol."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple, Protocol, Self

from pydicom import Dataset

from monai_conformal.dicom.attributes import read_attribute, read_date
from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.history import study_time
from monai_conformal.pacs.dimse import DroppedError

Level = Literal["STUDY", "SERIES"]

PATIENCE = 300  # seconds. A PACS may have to bring a study back from slow storage.
STUDY_KEYS = (
    *("StudyInstanceUID", "StudyDate", "StudyTime", "AccessionNumber", "ModalitiesInStudy"),
    *("PatientID", "IssuerOfPatientID", "PatientBirthDate", "NumberOfStudyRelatedInstances"),
)


class Answer(NamedTuple):
    rows: list[Dataset]
    cut: str = ""  # how the PACS showed that these are not all. It may also keep that to itself.


class Archive(Protocol):
    def find(self, level: Level, keys: Mapping[str, str]) -> Answer:
        """A key with a value must match, and an empty one is asked for."""

    def retrieve(self, study_uid: str) -> None:
        """Hand over the study's objects. Raises `PeerRefusedError` unless the PACS says that it sent them all."""


def values_of(row: Dataset, keyword: str) -> tuple[str, ...]:
    return tuple(sorted({value for part in text_of(row, keyword).upper().split("\\") if (value := part.strip())}))


@dataclass(frozen=True, order=True)
class Study:
    """What a PACS lists of a study."""

    uid: str
    patient_id: str = ""
    issuer: str = ""
    born: str = ""
    time: str = ""  # as `study_time` gives it
    accession: str = ""
    modalities: tuple[str, ...] = ()
    objects: int = 0  # 0 if the PACS does not count them

    @classmethod
    def of(cls, row: Dataset) -> Self:
        count = text_of(row, "NumberOfStudyRelatedInstances")
        return cls(
            text_of(row, "StudyInstanceUID"),
            read_attribute(row, "patient_id"),
            text_of(row, "IssuerOfPatientID"),
            str(read_date(row, "PatientBirthDate") or ""),
            study_time(row),
            text_of(row, "AccessionNumber"),
            values_of(row, "ModalitiesInStudy"),
            int(count) if count.isdecimal() else 0,
        )

    @property
    def day(self) -> date | None:
        return date.fromisoformat(self.time[:8]) if self.time else None


def _find(archive: Archive, level: Level, keys: Mapping[str, str]) -> Answer:
    try:
        return archive.find(level, keys)
    except DroppedError:  # it may have closed an idle connection just then
        return archive.find(level, keys)


def find_studies(archive: Archive, **keys: str) -> Answer:
    return _find(archive, "STUDY", dict.fromkeys(STUDY_KEYS, "") | keys)


def find_series(archive: Archive, study_uid: str) -> Answer:
    keys = dict.fromkeys(("SeriesInstanceUID", "Modality", "BodyPartExamined"), "")
    return _find(archive, "SERIES", keys | {"StudyInstanceUID": study_uid})
