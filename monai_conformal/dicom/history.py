"""Whether a study is its patient's first. `infer` and the node mean the same by it."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydicom import Dataset

from monai_conformal.dicom.attributes import read_date
from monai_conformal.dicom.header import text_of
from monai_conformal.errors import InputError
from monai_conformal.tables.groups import FIRST_STUDY, attribute_key

# What `fetch` writes beside the folders of its studies.
HISTORY_FILE, PLAN_FILE, STUDIES_FILE = "fetch-history.json", "fetch-plan.json", "studies.csv"

_TIME = re.compile(r"([01]\d|2[0-3])([0-5]\d){0,2}")


class Exam(NamedTuple):
    """What a PACS lists of a series. Either may be unknown."""

    modality: str = ""
    body_part: str = ""


class ListedStudy(NamedTuple):
    """A study that the PACS holds, whether or not it was fetched."""

    uid: str
    time: str
    exams: tuple[Exam, ...]


def history_text(patients: list[list[ListedStudy]]) -> str:
    return TypeAdapter(list[list[ListedStudy]]).dump_json(patients).decode()


def read_history(path: Path) -> dict[str, list[ListedStudy]]:
    """For each study's UID, all the studies of its patient."""
    try:
        patients = TypeAdapter(list[list[ListedStudy]]).validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(
            f"{path} is damaged. It records which studies are a patient's first, so fetch the studies again."
        ) from None
    return {study.uid: studies for studies in patients for study in studies}


def is_fetch_record(file: Path) -> bool:
    return file.name in (HISTORY_FILE, PLAN_FILE, STUDIES_FILE) and file.with_name(HISTORY_FILE).is_file()


def hashed_name(uid: str) -> str:
    """The name of a fetched study's folder, or of an object's file. A UID from outside is no safe path."""
    return hashlib.sha256(uid.encode(errors="replace")).hexdigest()[:24]


def modality_family(modality: str) -> str:
    """A radiograph is CR or DX, by the device that took it."""
    return "DX" if modality == "CR" else modality


def study_time(header: Dataset) -> str:
    """YYYYMMDD and as much of HHMMSS as the header gives, or "" without a date."""
    if not (day := read_date(header, "StudyDate")):
        return ""
    time = _TIME.fullmatch(text_of(header, "StudyTime").replace(":", "").partition(".")[0])
    return f"{day:%Y%m%d}{time[0] if time else ''}"


def is_first(time: str, others: Iterable[str]) -> bool | None:
    """From the `study_time` of a study, and of its patient's others. None if a tie or a missing date leaves it open."""
    first: bool | None = True
    for other in others:
        own, theirs = time[: len(other)], other[: len(time)]  # as far as both are known
        if theirs < own:
            return False
        if not time:
            return None
        first = None if theirs == own else first
    return first


def first_study_cell(first: bool | None) -> str:
    """The value of the attribute `first_study`."""
    return "" if first is None else "yes" if first else "no"


def is_first_study(attribute: str) -> bool:
    """Whether an attribute is `first_study`, which no header holds and which may always be absent."""
    return attribute_key(attribute) == attribute_key(FIRST_STUDY)


def without_first_study(attributes: Iterable[str]) -> list[str]:
    return [name for name in attributes if not is_first_study(name)]
