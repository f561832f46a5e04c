"""The attribute `first_study` for the cases of a folder, from their study dates and what `fetch` left out.

Every study with a case for the model counts, labelled or not. The value is empty without a usable patient id, or if a
missing date or a tie leaves the order open. A PNG, JPEG or NIfTI file has no date, so it is a first study only if it is
the patient's sole file.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from pathlib import Path

from monai_conformal.calibration.cases import patients_of
from monai_conformal.dicom.cases import Case
from monai_conformal.dicom.header import peek_header, text_of
from monai_conformal.dicom.history import (
    HISTORY_FILE,
    ListedStudy,
    first_study_cell,
    hashed_name,
    is_first,
    modality_family,
    read_history,
)
from monai_conformal.tables.groups import FIRST_STUDY
from monai_conformal.tables.names import comparable

_FEW = 20  # so few cases may well be all one patient's


def mark_first_studies(kept: Sequence[Case], found: Sequence[Case]) -> None:
    """Mark the cases that are `kept`. Any other DICOM case that was `found` for the model may be an earlier study."""
    files = {case.files[0] for case in kept}
    others = [case for case in found if not case.names and case.files[0] not in files]
    cases, patients = [*kept, *others], _patients(kept, others)
    studies = [
        (patient, case.attributes["study_uid"] or case.files[0]) for case, patient in zip(cases, patients, strict=True)
    ]
    times: dict[str, dict[str | Path, str]] = defaultdict(dict)
    # Dated cases first and in order, so that a study gets its earliest time, and a repeat is soon told.
    for case, (patient, study) in sorted(zip(cases, studies, strict=True), key=lambda pair: pair[0].study_time or "~"):
        times[patient].setdefault(study, case.study_time)
    absent = _absent_studies()
    for case, (patient, study) in zip(kept, studies, strict=False):
        own = times[patient]
        first = is_first(own[study], (time for other, time in own.items() if other != study)) if patient else None
        if patient and first is not False:
            verdicts = {first, *_verdicts(case, own[study], absent(case), own.keys())}
            first = False if False in verdicts else None if None in verdicts else True
        case.attributes[FIRST_STUDY] = first_study_cell(first)


def _absent_studies() -> Callable[[Case], list[ListedStudy]]:
    """Looks up the studies of a case's patient that the PACS holds and a fetched folder does not."""

    @cache
    def history(folder: Path) -> dict[str, list[ListedStudy]]:
        return read_history(folder / HISTORY_FILE) if (folder / HISTORY_FILE).is_file() else {}

    def absent(case: Case) -> list[ListedStudy]:
        folder = case.files[0].resolve().parent.parent
        listed = history(folder).get(case.attributes["study_uid"], [])
        return [study for study in listed if not (folder / hashed_name(study.uid)).is_dir()]

    return absent


def _verdicts(case: Case, time: str, absent: Sequence[ListedStudy], seen: Set[str | Path]) -> Iterator[bool | None]:
    """Only a study for the model makes a repeat, and of an absent one we know just the modality and the body part."""
    if not (earlier := [one for one in absent if one.uid not in seen and not is_first(time, [one.time])]):
        return
    header = peek_header(case.files[0])
    family, part = modality_family(text_of(header, "Modality").upper()), comparable(text_of(header, "BodyPartExamined"))
    for study in earlier:
        for exam in study.exams:
            if part and (modality_family(exam.modality), comparable(exam.body_part)) == (family, part):
                yield is_first(time, [study.time])
            elif modality_family(exam.modality) in (family, "") or not family:
                yield None


def _patients(kept: Sequence[Case], others: Sequence[Case]) -> list[str]:
    """Where the table renames a patient, the cases without a row follow. An anonymiser's id is none."""
    given, renamed = [case.attributes["patient_id"] for case in kept], defaultdict(set)
    for case, own in zip(kept, given, strict=True):
        renamed[case.header_patient_id].add(own)
    for case in others:
        own = case.attributes["patient_id"]
        given.append(min(renamed[own]) if own and own == case.header_patient_id and len(renamed[own]) == 1 else own)
    if len(given) <= _FEW:
        return given
    # `calibrate` takes the cases of an anonymiser's id for as many patients.
    names = patients_of(list(map(str, range(len(given)))), given)
    sizes, counts = Counter(names), Counter(given)
    return [own if sizes[name] == counts[own] else "" for own, name in zip(given, names, strict=True)]
