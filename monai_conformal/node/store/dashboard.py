"""The dashboard's queries. Each list but a search reads one page through an index, however large the ledger is."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, Engine, Select, exists, false, func, or_, select
from sqlalchemy.exc import OperationalError

from monai_conformal.node.store.calibrations import read_calibration
from monai_conformal.node.store.ledger import KeptDraft, Revision
from monai_conformal.node.store.patients import matching
from monai_conformal.node.store.schema import (
    DAY,
    UNFINISHED,
    arrivals,
    calibrations,
    cases,
    monitors,
    read_rows,
    read_values,
    reports,
    runs,
    search_texts,
    studies,
    worklist,
)
from monai_conformal.node.store.worklist import HAS_TRUTH
from monai_conformal.reports.formats import DICOM_FORMATS

if TYPE_CHECKING:
    from monai_conformal.calibration.calibration import Calibration
    from monai_conformal.reports.report import ReportRecord, VerificationRecord

PAGE = 50
MOST_COUNTED = 1000

_other = worklist.alias()
_HAS_FAILED = exists().where(
    runs.c.study == studies.c.id, runs.c.revision == studies.c.revision, runs.c.state == "failed"
)
# "+ 0" makes the database start from the study's few cases, and not from all of a model's.
_OWN_CASES = (cases.c.study == worklist.c.study) & (monitors.c.id == cases.c.monitor + 0)
_CASE = exists().where(_OWN_CASES, monitors.c.model == worklist.c.model, cases.c.standing)
_BLIND = _CASE.where(
    cases.c.wanted, cases.c.id > monitors.c.queue_after, ~HAS_TRUTH | (monitors.c.judged_by == "reference")
)
_ANOTHER_MODEL_DIFFERS = exists().where(_other.c.study == worklist.c.study, _other.c.triage != "ruled_out")
_LISTED = worklist.join(studies, studies.c.id == worklist.c.study)
_UNREAD = select(worklist.c.report).where(worklist.c.triage == "ruled_in")
_STUDIES = select(
    *studies.c["id", "uid", "accession", "revision", "state", "last_arrival", "holds_images"],
    _HAS_FAILED.label("failed"),
)


class AlarmScope(NamedTuple):
    """An alarm concerns the cases of a `model`, or those that a `calibration` decided, but for some groups."""

    unconcerned: Collection[str]
    model: str = ""
    calibration: str = ""


class StudySummary(NamedTuple):
    id: int
    uid: str
    accession: str
    revision: int
    state: str
    last_arrival: float
    holds_images: bool
    failed: bool


class NumberedReport(NamedTuple):
    id: int
    study: int
    model: str
    time: float
    calibration: str
    record: "ReportRecord"
    files: dict[str, str]
    draft: KeptDraft | None


class ListedReport(NamedTuple):
    report: int
    study: int
    model: str
    time: float
    triage: str
    read_by: str | None
    in_alarm: bool
    record: "ReportRecord"

    @property
    def is_flagged_earlier(self) -> bool:
        """Whether the flag is that of a report which the model replaced before anybody had read it."""
        return self.triage in ("ruled_in", "read") and "ruled_in" not in self.record["findings"].values()


class Listing(NamedTuple):
    rows: list[ListedReport]
    total: int  # up to MOST_COUNTED
    older: int | None  # where the next page starts


class Signature(NamedTuple):
    study: int
    model: str
    urgency: str | None
    is_current: bool  # false once the model has replaced the signed report
    findings_kept: bool
    verification: "VerificationRecord"


def is_outage(error: Exception) -> bool:
    return isinstance(error, OperationalError)


@dataclass(frozen=True)
class DashboardQueries:
    engine: Engine

    def newest_report(self) -> int:
        return self._first(select(func.max(reports.c.id))) or 0

    def listing(self, name: str, scopes: Sequence[AlarmScope], days: int, before: int, most: int) -> Listing:
        """One of the lists for triage and review, newest first."""
        recent = select(worklist.c.report).where(worklist.c.time >= time.time() - days * DAY)
        if not (first := self._first(recent.order_by(worklist.c.time))):
            return Listing([], 0, None)
        found = select(worklist.c.report).select_from(_LISTED).where(_belongs(name, scopes), worklist.c.report >= first)
        found = found.order_by(worklist.c.report.desc())
        rows = self._listed(found.where(worklist.c.report < before).limit(most + 1), scopes)
        return Listing(rows[:most], self._count(found), rows[most - 1].report if len(rows) > most else None)

    def unread(self, scopes: Sequence[AlarmScope], start: int, most: int) -> Listing:
        """The flags that nobody has read, however old, in the order in which their studies came."""
        oldest = _UNREAD.where(worklist.c.study >= start).order_by(worklist.c.study, worklist.c.model)
        rows = self._listed(oldest.limit(most + 1), scopes)
        return Listing(rows[:most], self._count(_UNREAD), rows[most].study if len(rows) > most else None)

    def newest_unread(self, scopes: Sequence[AlarmScope], start: int, most: int) -> list[ListedReport]:
        newest = _UNREAD.where(worklist.c.study >= start).order_by(worklist.c.study.desc())
        return self._listed(newest.limit(most), scopes)[::-1]

    def listed_reports(self, numbers: Sequence[int], scopes: Sequence[AlarmScope]) -> list[ListedReport]:
        """Each model's current report on these studies."""
        own = select(worklist.c.report).where(worklist.c.study.in_(numbers))
        return self._listed(own.order_by(worklist.c.study, worklist.c.model), scopes)

    def signatures(self, numbers: Sequence[int]) -> list[Signature]:
        query = select(*worklist.c["study", "model", "urgency", "report", "signed"], *reports.c["record", "draft"])
        query = query.join_from(worklist, reports, reports.c.id == worklist.c.signed)
        with self.engine.connect() as connection:
            rows = connection.execute(query.where(worklist.c.study.in_(numbers))).all()
        return [
            Signature(
                *(row.study, row.model, row.urgency, row.signed == row.report),
                findings_kept=not row.draft or row.draft["review"]["findings_kept"],
                verification=row.record["verification"],
            )
            for row in rows
        ]

    def studies_matching(self, sought: str, before: int, most: int) -> list[int]:
        """Newest first. It reads every study's search text until it has enough."""
        query = matching(self.engine, sought).where(search_texts.c.study < before)
        return read_values(self.engine, query.order_by(search_texts.c.study.desc()).limit(most))

    def studies_before(self, number: int, most: int) -> list[StudySummary]:
        query = _STUDIES.where(studies.c.id < number).order_by(studies.c.id.desc())
        return read_rows(self.engine, StudySummary, query.limit(most))

    def studies_numbered(self, numbers: Sequence[int]) -> list[StudySummary]:
        query = _STUDIES.where(studies.c.id.in_(numbers)).order_by(studies.c.id.desc())
        return read_rows(self.engine, StudySummary, query)

    def unfinished(self, most: int) -> list[StudySummary]:
        query = _STUDIES.where(studies.c.state.in_(UNFINISHED)).order_by(studies.c.last_arrival)
        return read_rows(self.engine, StudySummary, query.limit(most))

    def report(self, number: int) -> NumberedReport | None:
        query = select(*reports.c[NumberedReport._fields]).filter_by(id=number)
        return next(iter(read_rows(self.engine, NumberedReport, query)), None)

    def current_reports(self, study: int) -> list[NumberedReport]:
        query = select(*reports.c[NumberedReport._fields]).join(worklist).where(worklist.c.study == study)
        return read_rows(self.engine, NumberedReport, query.order_by(worklist.c.model))

    def file_of(self, study: int, sop_instance_uid: str) -> str | None:
        """Of an object that any of the study's reports wrote."""
        query = select(*reports.c[NumberedReport._fields]).filter_by(study=study)
        for report in read_rows(self.engine, NumberedReport, query):
            for key, uids in report.record["instances"].items():
                if uids["sop_instance_uid"] == sop_instance_uid and key in report.files:
                    return report.files[key]
        return None

    def is_current(self, report: int, seen: Revision) -> bool:
        """Whether the study is done, at this revision and with this report."""
        same = select(studies.c.id).filter_by(id=seen.study, revision=seen.number, state="done").join(worklist)
        return bool(self._first(same.where(worklist.c.report == report)))

    def is_blind(self, study: int, model: str) -> bool:
        """Whether it was sampled for labelling and lacks its label, or the reference that its gate needs."""
        return bool(self._first(select(worklist.c.study).filter_by(study=study, model=model).where(_BLIND)))

    def in_alarm(self, study: int, scopes: Sequence[AlarmScope]) -> bool:
        return bool(self._first(select(worklist.c.study).filter_by(study=study).where(_in_alarm(scopes))))

    def file_with_patient(self, study: int) -> str | None:
        """The newest report, or else an image. A report keeps the name after the ledger has lost it."""
        files = self._first(select(reports.c.files).filter_by(study=study).order_by(reports.c.id.desc())) or {}
        written = (files[kind] for kind, one in DICOM_FORMATS.items() if kind in files and not one.has_pixels)
        kept = select(arrivals.c.file).filter_by(study=study, state="kept")
        file: str | None = next(written, None) or self._first(kept)
        return file

    def calibration(self, name: str) -> "Calibration":
        with self.engine.connect() as connection:
            return read_calibration(connection, name)

    def all_calibrations(self) -> list[tuple[str, "Calibration"]]:
        """Each with its model's name, oldest first."""
        query = select(monitors.c.model, calibrations.c.id).join(calibrations).order_by(calibrations.c.time)
        with self.engine.connect() as connection:
            return [(model, read_calibration(connection, name)) for model, name in connection.execute(query).all()]

    def _listed(self, found: Select[tuple[int]], scopes: Sequence[AlarmScope]) -> list[ListedReport]:
        record = select(reports.c.record).where(reports.c.id == worklist.c.report).scalar_subquery().label("record")
        shown = found.add_columns(*worklist.c["study", "model", "time", "triage", "read_by"], record)
        return read_rows(self.engine, ListedReport, shown.add_columns(_in_alarm(scopes).label("in_alarm")))

    def _count(self, found: Select[tuple[int]]) -> int:
        return int(self._first(select(func.count()).select_from(found.limit(MOST_COUNTED).subquery())))

    def _first(self, query: Any) -> Any:
        return next(iter(read_values(self.engine, query.limit(1))), None)


def _in_alarm(scopes: Sequence[AlarmScope]) -> ColumnElement[bool]:
    """Whether a listed study has a case that an alarm concerns."""
    trusted: dict[tuple[str, str], set[str]] = {}
    for groups, model, calibration in scopes:
        trusted.setdefault((model, calibration), set(groups)).intersection_update(groups)
    doubts = [
        (monitors.c.model == model if model else cases.c.calibration == calibration) & cases.c.group.not_in(groups)
        for (model, calibration), groups in trusted.items()
    ]
    return exists().where(_OWN_CASES, cases.c.standing, or_(*doubts)) if doubts else false()


def _belongs(name: str, scopes: Sequence[AlarmScope]) -> ColumnElement[bool]:
    """The condition for a list. "ruled_out" takes only studies on which nothing at all casts doubt."""
    cleared, measured, in_alarm = worklist.c.triage == "ruled_out", worklist.c.triage == "measured", _in_alarm(scopes)
    # The concatenation keeps the database off the index by state, which nearly all studies would match.
    settled = (studies.c.state.concat("") == "done") & ~_HAS_FAILED & ~_ANOTHER_MODEL_DIFFERS
    return {
        "in_alarm": worklist.c.triage.in_(["ruled_out", "measured", "drafted"]) & in_alarm,
        "measured": measured & ~in_alarm,
        "drafted": (worklist.c.triage == "drafted") & ~in_alarm,
        "ruled_out": cleared & settled & ~in_alarm,
        "drafts": (worklist.c.awaits == "draft") & ~_BLIND,
        "labels": (worklist.c.awaits == "label") & _CASE.where(~HAS_TRUTH) & ~_BLIND,
    }.get(name, worklist.c.triage == name)
