"""Which studies to fetch: those of a random sample of patients, or of accession numbers."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

from monai_conformal.calibration.cases import patients_of
from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.history import Exam, ListedStudy, modality_family
from monai_conformal.pacs.archive import Archive, Study, find_series, find_studies
from monai_conformal.pacs.listing import Listing, Search, UnlistedError, period
from monai_conformal.progress import Progress

_MOST_EARLIER = 20  # each costs a search, and an anonymiser's id may have thousands
_UNKNOWN = ListedStudy("", "", (Exam(),))


@dataclass(frozen=True)
class Request:
    since: date | None = None
    until: date | None = None
    modalities: tuple[str, ...] = ()
    patients: int | None = None
    seed: int = 0
    accessions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cohort:
    patients: list[list[Study]]  # in the order of the draw
    eligible: int  # patients
    unmatched: dict[str, str]  # why an accession number has no study


def by_patient(studies: Iterable[Study]) -> dict[str, list[Study]]:
    """An id is several patients' if its studies differ in the issuer or the birth date.

    A study whose id is missing or an anonymiser's is a patient of its own.
    """
    distinct = list({study.uid: study for study in sorted(studies)}.values())
    by_id: dict[str, list[Study]] = defaultdict(list)
    names = patients_of([one.uid for one in distinct], [one.patient_id for one in distinct])
    for name, study in zip(names, distinct, strict=True):
        by_id[name].append(study)
    patients = defaultdict(list)
    for name, own in by_id.items():
        issuers = {one.issuer for one in own} - {""}
        for study in own:
            issuer = study.issuer if len(issuers) > 1 else ""
            births = {one.born for one in own if len(issuers) < 2 or one.issuer == issuer} - {""}
            patients[json.dumps([name, issuer, study.born if len(births) > 1 else ""])].append(study)
    return patients


def draw(studies: Iterable[Study], count: int | None, seed: int) -> tuple[list[list[Study]], int]:
    """A simple random sample of patients, and how many there are. With one seed, a larger sample holds a smaller."""
    patients = by_patient(studies)
    order = sorted(patients, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    return [patients[name] for name in order[:count]], len(order)


class Survey:
    """The searches of one run."""

    def __init__(self, archive: Archive, request: Request, progress: Progress) -> None:
        self._archive, self._request, self._progress = archive, request, progress
        self._listing = Listing(archive)
        self._search = Search(period(request.since, request.until))
        self._by_id: dict[str, list[Study]] = defaultdict(list)
        self._exams, self._studies_of = cache(self._ask_for_exams), cache(self._ask_for_studies_of)

    def cohort(self) -> Cohort:
        request = self._request
        unmatched: dict[str, str] = {}
        studies: list[Study] = []
        if request.accessions:
            for number in self._progress(request.accessions, "Finding studies", len(request.accessions)):
                found, why_not = self._with_accession(number)
                studies += found
                unmatched |= {} if found else {number: why_not}
        else:
            for study in self._listing.studies(self._search, self._progress):
                self._by_id[study.patient_id].append(study)
                studies += [study] if self._has_modality(study) else []
        return Cohort(*draw(studies, request.patients, request.seed), unmatched)

    def _with_accession(self, number: str) -> tuple[list[Study], str]:
        rows, cut = find_studies(self._archive, AccessionNumber=number)
        found = [one for one in map(Study.of, rows) if one.uid and one.accession.casefold() == number.casefold()]
        if cut:
            return [], f"the PACS did not finish the search ({cut})"
        if not found:
            return [], "the PACS has no study with this accession number"
        is_dated = self._request.since or self._request.until
        found = [one for one in found if self._search.admits(one) and (one.day or not is_dated)]
        found = list(filter(self._has_modality, found))
        if not all(_may_be_one_patient(one, other) for one in found for other in found):
            return [], "studies of several patients have this accession number"
        return found, "the study does not match --since, --until or --modality"

    def _has_modality(self, study: Study) -> bool:
        if not (wanted := set(self._request.modalities)):
            return True
        modalities = study.modalities or [exam.modality for exam in self._exams(study)]
        if "" in modalities and wanted.isdisjoint(modalities):
            raise UnlistedError("it does not list the modality of each study. Leave out --modality")
        return not wanted.isdisjoint(modalities)

    def _ask_for_exams(self, study: Study) -> tuple[Exam, ...]:
        rows, cut = find_series(self._archive, study.uid)
        exams = {Exam(text_of(row, "Modality").upper(), text_of(row, "BodyPartExamined")) for row in rows}
        if cut or not exams:
            exams.add(Exam())
        untold = set(study.modalities) - {exam.modality for exam in exams}
        return tuple(sorted(exams | set(map(Exam, untold))))

    def histories(self, cohort: Cohort) -> list[list[ListedStudy]]:
        """Each patient's studies, with the earlier ones that the request leaves out."""
        patients = self._progress(cohort.patients, "Finding earlier studies", len(cohort.patients))
        return [self._history(studies) for studies in patients]

    def _history(self, own: Sequence[Study]) -> list[ListedStudy]:
        history = [ListedStudy(one.uid, one.time, tuple(map(Exam, one.modalities or [""]))) for one in own]
        if not own[0].patient_id:
            return history
        if (others := self._studies_of(own[0].patient_id)) is None:
            return [*history, _UNKNOWN]
        last = max((one.day for one in own if one.day), default=date.max)
        families = {modality_family(modality) for one in own for modality in one.modalities}
        earlier = [
            other
            for other in others
            if (other.day or last) <= last
            and all(other.uid != one.uid and _may_be_one_patient(one, other) for one in own)
            and not (families and other.modalities and families.isdisjoint(map(modality_family, other.modalities)))
        ]
        earlier.sort(key=lambda other: other.time or "~")
        history += [ListedStudy(other.uid, other.time, self._exams(other)) for other in earlier[:_MOST_EARLIER]]
        return [*history, _UNKNOWN] if len(earlier) > _MOST_EARLIER else history

    def _ask_for_studies_of(self, patient_id: str) -> list[Study] | None:
        """None if the PACS may not have listed them all."""
        if not (self._request.since or self._request.accessions):
            return self._by_id[patient_id]
        try:
            return self._listing.studies(Search(patient_id=patient_id))
        except UnlistedError:
            return None


def _may_be_one_patient(one: Study, other: Study) -> bool:
    pairs = ((one.issuer, other.issuer), (one.born, other.born))
    return one.patient_id == other.patient_id and all(own == theirs or not (own and theirs) for own, theirs in pairs)
