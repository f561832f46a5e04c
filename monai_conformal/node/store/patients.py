"""Each study's patient, for the dashboard's lists and search. The entry is deleted with the study's images."""

import re
import secrets
import time
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from pydicom import Dataset
from sqlalchemy import Connection, Engine, Select, bindparam, false, func, select

from monai_conformal.dicom.attributes import read_attribute, read_date
from monai_conformal.dicom.header import peek_header, text_of
from monai_conformal.node.store.schema import (
    arrivals,
    patients,
    patients_to_read,
    read_values,
    reports,
    search_texts,
    searches,
    studies,
)
from monai_conformal.node.store.spool import Spool

_LONGEST_NAME, _LONGEST_VALUE = 200, 128  # DICOM allows a name 64 characters in each of three scripts
_SEARCH_SECONDS = 12 * 3600
_STUDIES_AT_ONCE = 100
_SECONDS_BETWEEN_BATCHES, _SECONDS_BETWEEN_LOOKS = 0.05, 10
_SEPARATORS = re.compile(r"[\s^=,\\]+")
_PLAIN_LETTERS = str.maketrans("\N{LATIN SMALL LETTER DOTLESS I}øłđ\N{RIGHT SINGLE QUOTATION MARK}", "iold'")

# Every object runs it, and building a statement takes longer than running it.
_KNOWN = (
    select(studies.c.accession, patients.c.patient, search_texts.c.text)
    .select_from(studies.outerjoin(patients).outerjoin(search_texts))
    .where(studies.c.id == bindparam("study"))
)


@dataclass(frozen=True)
class Patient:
    """As a study's header has it. What is unknown is empty."""

    name: str = ""  # a DICOM person name
    id: str = ""
    age: str = ""  # in years
    sex: str = ""
    study_date: str = ""  # YYYY-MM-DD
    description: str = ""
    earlier_id: str = ""  # another id, under which an earlier object of the study came

    @classmethod
    def of(cls, header: Dataset) -> Self:
        def line(keyword: str, most: int = _LONGEST_VALUE) -> str:
            text = "".join(sign if sign.isprintable() else " " for sign in text_of(header, keyword)[: most + 1])
            return f"{text[:most]}…" if len(text) > most else text.strip()

        return cls(
            line("PatientName", _LONGEST_NAME).rstrip("^="),
            line("PatientID"),
            read_attribute(header, "age"),
            read_attribute(header, "sex")[:_LONGEST_VALUE],
            str(read_date(header, "StudyDate") or ""),
            line("StudyDescription"),
        )

    def after(self, earlier: "Patient") -> "Patient":
        """A later object may leave out what an earlier one told. But two people's details are never mixed."""
        if self.name not in ("", earlier.name) or self.id not in ("", earlier.id):
            is_other = self.id not in ("", earlier.id)
            return replace(self, earlier_id=earlier.id if is_other and earlier.id else earlier.earlier_id)
        return Patient(**{key: new or getattr(earlier, key) for key, new in vars(self).items()})


def search_words(text: str) -> list[bytes]:
    """Without letter case and accents. As bytes, which every database compares alike, whatever its encoding."""
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN_LETTERS)
    plain = "".join(sign for sign in folded if not unicodedata.combining(sign) and unicodedata.category(sign) != "Cf")
    return [word.encode(errors="replace") for word in _SEPARATORS.split(plain) if word]


def matching(engine: Engine, sought: str) -> Select[tuple[int]]:
    """The studies whose name, id and accession number hold each word that is sought, in any order."""
    place = func.instr if engine.name == "sqlite" else func.pg_catalog.position
    words = sorted(set(search_words(sought)), key=len, reverse=True)  # the longest rules out most
    return select(search_texts.c.study).where(*[place(search_texts.c.text, word) > 0 for word in words] or [false()])


def enter_patient(connection: Connection, study: int, patient: Patient | None) -> None:
    """Call it with the study locked. None deletes the patient, so that only the accession number finds the study."""
    accession, stored, stored_text = connection.execute(_KNOWN, {"study": study}).one()
    if patient and stored:
        patient = patient.after(Patient(**stored))
    if (record := patient and vars(patient)) != stored:
        connection.execute(patients.delete().filter_by(study=study))
        if record:
            connection.execute(patients.insert(), {"study": study, "patient": record})
    text = b" ".join(search_words(f"{patient.name} {patient.id} {accession}" if patient else accession))
    if text != stored_text:
        connection.execute(search_texts.delete().filter_by(study=study))
        connection.execute(search_texts.insert(), {"study": study, "text": text})


def patients_of(engine: Engine, numbers: Collection[int]) -> dict[int, Patient]:
    with engine.connect() as connection:
        rows = connection.execute(select(patients).where(patients.c.study.in_(numbers)))
        return {row.study: Patient(**row.patient) for row in rows}


def read_again(connection: Connection, numbers: Collection[int]) -> None:
    """Have these studies' patients read from their files. The studies must be locked."""
    connection.execute(patients_to_read.delete().where(patients_to_read.c.study.in_(numbers)))
    connection.execute(patients_to_read.insert(), [{"study": number} for number in numbers])


def read_patients(connection: Connection, spool: Spool) -> bool:
    """Read the newest few of the patients that wait for it. False if none did."""
    due = select(*studies.c["id", "revision", "holds_images"]).join(patients_to_read)
    found = connection.execute(due.order_by(patients_to_read.c.study.desc()).limit(_STUDIES_AT_ONCE)).all()
    if not found:
        return False
    read = {tuple(one): _from_files(connection, spool, one.id) if one.holds_images else None for one in found}
    # Locked only now, and without waiting. One that an arrival or retention has changed meanwhile stays due.
    free = select(studies.c.id).where(studies.c.id.in_([one.id for one in found])).with_for_update(skip_locked=True)
    lock = studies.update().where(studies.c.id.in_(free)).values(revision=studies.c.revision)
    locked = connection.execute(lock.returning(*studies.c["id", "revision", "holds_images"])).all()
    same = {one.id: read[tuple(one)] for one in locked if tuple(one) in read}
    for table in (patients, patients_to_read):
        connection.execute(table.delete().where(table.c.study.in_(same)))
    for study, patient in same.items():
        enter_patient(connection, study, patient)
    return True


def fill_in(engine: Engine, spool: Spool) -> float:
    """A round of the background work that follows an upgrade. Returns the seconds until the next."""
    with engine.begin() as connection:
        return _SECONDS_BETWEEN_BATCHES if read_patients(connection, spool) else _SECONDS_BETWEEN_LOOKS


def _from_files(connection: Connection, spool: Spool, study: int) -> Patient:
    """From the newest image, or else the newest SR, that names somebody."""
    images = select(arrivals.c.file).filter_by(study=study, state="kept").order_by(arrivals.c.id.desc())
    written = select(reports.c.files).filter_by(study=study).order_by(reports.c.id.desc())
    files = [*connection.scalars(images.limit(3)), *(one.get("sr") for one in connection.scalars(written.limit(1)))]
    patient = Patient()
    for file in filter(None, files):
        patient = patient.after(Patient.of(peek_header(spool.root / file)))
        if patient.name or patient.id:
            break
    return patient


def keep_search(engine: Engine, login: str, sought: str) -> str:
    """A random key for an address, which must not hold what was typed."""
    forget_searches(engine)
    key = secrets.token_hex(12)
    with engine.begin() as connection:
        connection.execute(searches.insert(), {"key": key, "login": login, "sought": sought, "time": time.time()})
    return key


def kept_search(engine: Engine, login: str, key: str) -> str | None:
    """None if it has expired, or is another user's."""
    own = select(searches.c.sought).filter_by(key=key, login=login)
    return next(iter(read_values(engine, own.where(searches.c.time >= time.time() - _SEARCH_SECONDS))), None)


def forget_searches(engine: Engine) -> None:
    with engine.begin() as connection:
        connection.execute(searches.delete().where(searches.c.time < time.time() - _SEARCH_SECONDS))
