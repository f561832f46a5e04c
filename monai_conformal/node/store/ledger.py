"""What arrived, and which model and calibration decided what. Every change is written whole or not at all."""

import errno
import random
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Connection, Engine, Executable, bindparam, event, func, select, tuple_
from sqlalchemy.engine import ExceptionContext

from monai_conformal.node.loop import DAMAGED
from monai_conformal.node.store.actions import ReviewRecord
from monai_conformal.node.store.commits import Commits
from monai_conformal.node.store.completeness import (
    IS_HELD,
    NEXT_REVISION,
    Change,
    Due,
    Hold,
    due_of,
    strike_off,
    take_as_whole,
)
from monai_conformal.node.store.patients import Patient, enter_patient, read_again
from monai_conformal.node.store.schema import (
    UNFINISHED,
    arrivals,
    deliveries,
    insert_into,
    read_rows,
    read_values,
    reports,
    runs,
    studies,
)
from monai_conformal.node.store.worklist import list_report

if TYPE_CHECKING:  # a listener needs no torch
    from monai_conformal.gate.release import ReleaseRecord
    from monai_conformal.reports.report import ReportRecord

_LONGEST_ACCESSION = 64
_SECONDS_TO_CATCH_UP = 30
_CORRUPT = ("XX001", "XX002")  # PostgreSQL's codes for a table and an index; SQLite's driver keeps its own watch

# Every object runs these, and building a statement takes longer than running it.
_NEXT_REVISION = (
    studies.update()
    .where(studies.c.uid == bindparam("study_uid"))
    .values(revision=studies.c.revision + 1)
    .returning(studies.c.id, studies.c.revision)
)
_NEW_ARRIVAL = arrivals.insert()
_MISFILED = (
    (arrivals.c.uid == bindparam("image")) & (arrivals.c.study != bindparam("own")) & (arrivals.c.state != "moved")
)
_OTHER_STUDIES = select(arrivals.c.study).where(_MISFILED).distinct()
_ANOTHER_QUEUED = select(studies.c.id).where(studies.c.state == "queued", studies.c.id != bindparam("own")).limit(1)


class Revision(NamedTuple):
    """A study, by its number in the ledger, as it stood after one arrival."""

    study: int
    number: int


class Run(NamedTuple):
    study: int
    model: str
    state: str
    reason: str


class Image(NamedTuple):
    file: str
    state: str  # kept, deleted or moved
    came_again: bool


class KeptDraft(TypedDict):
    """A gated draft, with its review once it has one. For a model without a drafter it holds only the review."""

    gate: NotRequired[str]
    draft: NotRequired[dict[str, JsonValue]]
    release: NotRequired["ReleaseRecord"]
    review: NotRequired[ReviewRecord]


@dataclass(frozen=True)
class KeptReport:
    """A report as the ledger stores it."""

    fingerprint: str
    calibration: str
    digest: str  # equal for two reports that say the same about the same patient and images
    record: "ReportRecord"
    files: dict[str, str]  # by format, from the storage's root
    draft: KeptDraft | None = None  # for the ledger alone, since it may be withheld


class Ledger:
    def __init__(self, engine: Engine, label_share: float = 0) -> None:
        self.engine, self._label_share = engine, label_share
        self._random = random.Random()
        self._commits = Commits(engine)
        self._backlog: list[Change] = []
        self._backlog_lock, self._writing_backlog = threading.Lock(), threading.Lock()
        self._is_damaged = False
        event.listen(engine, "handle_error", self._note_damage)

    def record_arrival(
        self,
        study_uid: str,
        image_uid: str,
        file: str,
        caller: str,
        accession: str = "",
        series: str = "",
        hold: Hold | None = None,
        patient: Patient | None = None,
    ) -> Revision:
        if self._is_damaged:  # an arrival might still be written, but never be reported
            raise OSError(errno.EIO, DAMAGED)
        self.catch_up()
        now = time.time()
        waiting = {"state": "waiting", "last_arrival": now, "holds_images": True, "dismissed": None}
        if accession and accession.isprintable():
            waiting["accession"] = accession[:_LONGEST_ACCESSION]

        def write(connection: Connection) -> Revision:
            known = connection.execute(_NEXT_REVISION, {"study_uid": study_uid, **waiting}).first()
            revision = Revision(*(known or connection.execute(self._new_study(study_uid, waiting)).one()))
            arrival = {"study": revision.study, "uid": image_uid, "file": file, "caller": caller, "time": now}
            connection.execute(_NEW_ARRIVAL, arrival)
            enter_patient(connection, revision.study, patient or Patient())
            _take_from_other_studies(connection, image_uid, revision.study)
            strike_off(connection, study_uid, series, image_uid)
            if hold:
                hold.take(connection)
            return revision

        return self._commits.commit(write)

    def note(self, *changes: Change) -> None:
        """Write these in order. If that raises, they are kept, and written before any later arrival or report."""
        with self._backlog_lock:
            # A sender repeats a refused object for as long as the disk is full.
            self._backlog += [change for change in changes if change not in self._backlog]
        self.catch_up()

    def backlog(self) -> list[Change]:
        return list(self._backlog)

    def catch_up(self) -> None:
        if not self._backlog:
            return
        if not self._writing_backlog.acquire(timeout=_SECONDS_TO_CATCH_UP):
            raise OSError(errno.EBUSY, "the ledger does not answer")
        try:
            backlog = self.backlog()
            for changes in [backlog] if backlog and self._commits.are_shared else [[one] for one in backlog]:
                self._commits.commit(partial(_write_all, changes))
                with self._backlog_lock:
                    del self._backlog[: len(changes)]
        finally:
            self._writing_backlog.release()

    def _note_damage(self, context: ExceptionContext) -> None:
        self._is_damaged |= getattr(context.original_exception, "sqlstate", None) in _CORRUPT

    def _new_study(self, study_uid: str, waiting: dict[str, Any]) -> Executable:
        """An upsert, since another listener may be adding the same study."""
        upsert: Executable = (
            insert_into(self.engine, studies)
            .values(uid=study_uid, revision=1, drawn=self._random.random() < self._label_share, **waiting)
            .on_conflict_do_update(index_elements=["uid"], set_={"revision": studies.c.revision + 1, **waiting})
            .returning(studies.c.id, studies.c.revision)
        )
        return upsert

    def waiting(self) -> dict[Revision, float]:
        """The studies that wait only for their quiet time, each with the time of its last image, oldest first."""
        query = select(*studies.c["id", "revision", "last_arrival"]).where(studies.c.state == "waiting", ~IS_HELD)
        with self.engine.connect() as connection:
            rows = connection.execute(query.order_by(studies.c.last_arrival))
            return {Revision(row.id, row.revision): row.last_arrival for row in rows}

    def due(self, study: int) -> Due:
        self.catch_up()
        with self.engine.connect() as connection:
            return due_of(connection, study)

    def is_another_queued(self, study: int) -> bool:
        with self.engine.connect() as connection:
            return connection.scalar(_ANOTHER_QUEUED, {"own": study}) is not None

    def mark_queued(self, revision: Revision) -> None:
        self._change_study(_is(revision) & (studies.c.state == "waiting"), state="queued")

    def mark_done(self, revision: Revision) -> None:
        self._change_study(_is(revision), state="done")

    def reopen(self, revision: Revision) -> None:
        """Have a study taken up again, as a new revision, when its job ended without finishing it."""
        self._change_study(_is(revision) & (studies.c.state != "done"), state="waiting", revision=revision.number + 1)

    def retry(self, study: int | None = None) -> int:
        """Have a study scored again, or all in which a model failed, and return how many.

        Studies whose images are deleted are left out. A series whose sending was cut off is taken as whole.
        """
        failed = select(runs.c.study, runs.c.revision).where(runs.c.state == "failed")
        which = tuple_(studies.c.id, studies.c.revision).in_(failed) if study is None else studies.c.id == study
        if study is None:
            which &= studies.c.dismissed.is_(None)
        can_be_retried = (studies.c.state == "done") & studies.c.holds_images
        again, count = studies.update().where(can_be_retried).values(dismissed=None, **NEXT_REVISION), 0
        with self.engine.begin() as connection:
            for uid in connection.scalars(select(studies.c.uid).where(which, can_be_retried)).all():
                if connection.execute(again.where(studies.c.uid == uid)).rowcount:
                    take_as_whole(connection, uid)
                    count += 1
        return count

    def images(self, revision: Revision) -> list[Image]:
        """Every object that came for the study; none if a later revision has overtaken this one."""
        query = select(arrivals.c.file, arrivals.c.state).join(studies).where(_is(revision)).order_by(arrivals.c.id)
        found: dict[str, Image] = {}
        with self.engine.connect() as connection:
            for file, state in connection.execute(query):
                found[file] = Image(file, state, came_again=file in found)
        return list(found.values())

    def begin_run(self, revision: Revision, model: str) -> int | None:
        """Count a try before it starts, so that one which kills the process counts too. None if the run has ended."""
        upsert = (
            insert_into(self.engine, runs)
            .values(study=revision.study, revision=revision.number, model=model, state="running", tries=1, reason="")
            .on_conflict_do_update(
                index_elements=runs.primary_key, set_={"tries": runs.c.tries + 1}, where=runs.c.state == "running"
            )
            .returning(runs.c.tries)
        )
        with self.engine.begin() as connection:
            return connection.execute(upsert).scalar_one_or_none()

    def end_run(self, revision: Revision, model: str, state: str, reason: str) -> None:
        with self.engine.begin() as connection:
            connection.execute(runs.update().where(_is_running(revision, model)).values(state=state, reason=reason))

    def set_aside(self, revision: Revision, model: str, reason: str) -> None:
        """Allow a run no further try. Whoever takes it up next ends it, and withdraws the earlier report."""
        self.end_run(revision, model, "running", reason)

    def why_set_aside(self, revision: Revision, model: str) -> str:
        return next(iter(read_values(self.engine, select(runs.c.reason).where(_is_running(revision, model)))), "")

    def add_report(
        self,
        revision: Revision,
        model: str,
        report: KeptReport,
        reason: str,
        sends: Iterable[tuple[str, str]],
        state: str = "reported",
    ) -> bool:
        """End a run with its report and a delivery per (destination, kind), unless an image has come meanwhile.

        Only the newest revision can add a report, so each one replaces exactly the one before it.
        """
        self.catch_up()
        with self.engine.begin() as connection:
            # A write, so that the study stays locked until the commit, on SQLite too.
            is_newest = connection.execute(studies.update().where(_is(revision)).values(uid=studies.c.uid)).rowcount
            end_run = runs.update().values(state=state if is_newest else "overtaken", reason=reason)
            if not (connection.execute(end_run.where(_is_running(revision, model))).rowcount and is_newest):
                return False
            insert_report(connection, revision, model, report, sends)
        return True

    def current_report(self, study: int, model: str) -> KeptReport | None:
        query = select(*reports.c[tuple(KeptReport.__annotations__)]).filter_by(study=study, model=model)
        return next(iter(read_rows(self.engine, KeptReport, query.order_by(reports.c.revision.desc()).limit(1))), None)

    def latest_runs(self, study_uid: str) -> list[Run]:
        """What each model made of the study as it stands."""
        is_latest = (studies.c.uid == study_uid) & (runs.c.revision == studies.c.revision)
        query = select(*runs.c[Run._fields]).join_from(runs, studies).where(is_latest)
        return read_rows(self.engine, Run, query.order_by(runs.c.model))

    def unfinished_studies(self) -> int:
        return int(read_values(self.engine, select(func.count()).where(studies.c.state.in_(UNFINISHED)))[0])

    def _change_study(self, which: ColumnElement[bool], **values: object) -> None:
        with self.engine.begin() as connection:
            connection.execute(studies.update().where(which).values(**values))


def insert_report(
    connection: Connection, revision: Revision, model: str, report: KeptReport, sends: Iterable[tuple[str, str]]
) -> int:
    """Adds a report and its deliveries, and returns its number. The study must be locked at this revision."""
    now = time.time()
    row = {"study": revision.study, "revision": revision.number, "model": model, "time": now, **asdict(report)}
    number: int = connection.execute(reports.insert().returning(reports.c.id), row).scalar_one()
    pending = {"report": number, "state": "pending", "attempts": 0, "next_try": now, "reason": ""}
    for destination, kind in sends:
        connection.execute(deliveries.insert(), {"destination": destination, "kind": kind, **pending})
    list_report(
        connection, number, revision.study, model, report.record, report.draft.get("review") if report.draft else None
    )
    return number


def _write_all(changes: list[Change], connection: Connection) -> None:
    for change in changes:
        change.write(connection)


def _take_from_other_studies(connection: Connection, image_uid: str, study: int) -> None:
    """An image sent again under another study was misfiled, so the reports of its first study are in doubt."""
    which = {"image": image_uid, "own": study}
    if others := connection.scalars(_OTHER_STUDIES, which).all():
        connection.execute(studies.update().where(studies.c.id.in_(others)).values(holds_images=True, **NEXT_REVISION))
        connection.execute(arrivals.update().where(_MISFILED).values(state="moved"), which)
        read_again(connection, others)  # they may be listed under that image's patient


def _is(revision: Revision) -> ColumnElement[bool]:
    return (studies.c.id == revision.study) & (studies.c.revision == revision.number)


def _is_running(revision: Revision, model: str) -> ColumnElement[bool]:
    run = (runs.c.study == revision.study) & (runs.c.revision == revision.number) & (runs.c.model == model)
    return run & (runs.c.state == "running")
