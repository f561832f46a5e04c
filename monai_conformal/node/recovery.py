"""Enter the storage's images and reports into a ledger that was lost or damaged, or that comes from a backup.

Reports are sent again as they were written. Scoring afresh would double them, and undo reviews and drift alarms.
The dashboard's lists omit recovered reports if their calibration was lost.
"""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import Connection, func, select

from monai_conformal.dicom.header import peek_header, read_header
from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.monitoring.history import enter_visit
from monai_conformal.node.receive.intake import usable_uid
from monai_conformal.node.receive.senders import is_slice
from monai_conformal.node.review import REVIEW_FILE
from monai_conformal.node.send.outbox import outgoing
from monai_conformal.node.store.actions import ReviewRecord, log_action
from monai_conformal.node.store.completeness import NEXT_REVISION
from monai_conformal.node.store.database import DamagedLedgerError, image_files, last_study, rebuilding, report_folders
from monai_conformal.node.store.ledger import KeptDraft, KeptReport, Revision, insert_report
from monai_conformal.node.store.patients import read_again, read_patients
from monai_conformal.node.store.presence import live_processes
from monai_conformal.node.store.schema import arrivals, calibrations, holds, reports, runs, storage, studies, worklist
from monai_conformal.node.store.spool import Spool
from monai_conformal.reports.formats import file_suffix
from monai_conformal.reports.formats.sr_reader import cited_instances

if TYPE_CHECKING:
    from monai_conformal.node.work.scorer import NodeScorer
    from monai_conformal.reports.report import ReportRecord

_CALLER = "(recovered)"


@dataclass
class Recovered:
    images: int = 0
    reports: int = 0
    to_score: int = 0  # studies
    to_send: int = 0  # objects
    is_new: bool = False  # whether the ledger is
    set_aside: list[Path] = field(default_factory=list)


class _Image(NamedTuple):
    time: float
    file: str
    uid: str
    study_uid: str
    series: str  # of a slice; empty for an image that stands alone
    accession: str


class _Report(NamedTuple):
    time: float
    revision: int  # of the study
    record: "ReportRecord"
    files: dict[str, Path]
    cited: set[str]
    review: ReviewRecord | None


class _Lacking(NamedTuple):
    """A report to enter. It is read again then, since all of a storage's would not fit in memory."""

    time: float  # none earlier than that of the study's report before it
    study: int
    revision: int
    model: str
    folder: Path


def recover(config: NodeConfig, scorers: Mapping[str, "NodeScorer"], user: str) -> Recovered:
    """It deletes nothing, and is safe to repeat. What it can't use goes to the folder `ledger/set-aside-*`."""
    spool = Spool(config.storage)
    if not (spool.root / "images").is_dir():
        raise InputError(f"{spool.root} is not a node's storage. Give the node file with --config.")
    if config.database and spool.database.exists():
        raise InputError(f"The storage {spool.root} has an SQLite ledger. Remove `database` from the node file.")
    recovery = _Recovery(config, spool, scorers)
    with nullcontext() if config.database else spool.claimed():
        try:
            recovery.done.is_new = last_study(config) is None
        except DamagedLedgerError:
            recovery.done.is_new = True
        if recovery.done.is_new:  # the journal first, or a kill would leave it to the next ledger
            recovery.set_aside(sorted(spool.database.parent.glob(f"{spool.database.name}*"), reverse=True))
        with rebuilding(config) as connection:
            if config.database:
                _pair(connection, config, spool, recovery.done.is_new)
            recovery.enter(connection)
            log_action(connection, user, "recovered the ledger")
    return recovery.done


def _pair(connection: Connection, config: NodeConfig, spool: Spool, is_new: bool) -> None:
    """An empty database takes the id that the storage knows."""
    if not is_new and live_processes(connection.engine, config.takeover_seconds):
        raise InputError("The node is running. Stop all of its processes first.")
    mark = spool.mark.read_text() if spool.mark.exists() else None
    paired = connection.scalar(select(storage.c.id).where(storage.c.claimed))
    if paired not in (None, mark):
        raise InputError(
            f"The database {connection.engine.url.database} belongs to a storage other than {spool.root}. "
            "Name the storage's own database in the node file, or a new one."
        )
    if mark and not paired:
        connection.execute(storage.delete())
        connection.execute(storage.insert().values(id=mark, claimed=True))


@dataclass
class _Recovery:
    config: NodeConfig
    spool: Spool
    scorers: Mapping[str, "NodeScorer"]
    done: Recovered = field(default_factory=Recovered)

    def enter(self, connection: Connection) -> None:
        new = self._new_images(connection)
        folders = sorted(report_folders(self.spool).items())
        lacking = sorted(one for number, folder in folders for one in self._lacking(connection, number, folder))
        newest = {one.study: one for one in lacking}
        for one in lacking:  # by time, since the lists take a higher number for a later report
            if report := _read_report(one.folder):
                self._enter_report(connection, Revision(one.study, one.revision), one.model, report)
                if newest[one.study] == one:
                    self._enter_rest(connection, one.study, report, new)
        if connection.engine.name != "sqlite":  # those studies kept the numbers of their folders
            highest = select(func.max(studies.c.id)).scalar_subquery()
            connection.execute(select(func.setval(func.pg_get_serial_sequence(studies.name, "id"), highest)))
        for uid, images in new.items():
            number = connection.scalar(select(studies.c.id).filter_by(uid=uid)) or _add_study(connection, uid)
            self._enter_images(connection, number, images, None)
        _mark_moved(connection)
        while read_patients(connection, self.spool):
            pass

    def set_aside(self, paths: Iterable[Path]) -> None:
        for path in paths:
            earlier = self.done.set_aside
            folder = earlier[0].parent if earlier else tempfile.mkdtemp("", "set-aside-", self.spool.database.parent)
            earlier.append(path.rename(Path(folder, path.name)))

    def _new_images(self, connection: Connection) -> dict[str, list[_Image]]:
        """By study, oldest first. A file too damaged to name its study counts for the others in its folder."""
        known = set(connection.scalars(select(arrivals.c.file).where(arrivals.c.state != "deleted")))
        found = []
        for path in image_files(self.spool):
            if (file := self.spool.relative(path)) not in known:
                header = peek_header(path)
                uid, study, series, accession = (
                    usable_uid(header, keyword)
                    for keyword in ("SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID", "AccessionNumber")
                )
                series = series if is_slice(header) else ""
                found.append(_Image(path.stat().st_mtime, file, uid or path.stem, study, series, accession))
        named = {Path(image.file).parent: image.study_uid for image in found if image.study_uid}
        by_study = defaultdict(list)
        for image in sorted(found):
            if study_uid := named.get(Path(image.file).parent):
                by_study[study_uid].append(image)
        return by_study

    def _lacking(self, connection: Connection, number: int, folder: Path) -> list[_Lacking]:
        """Enters the study too, if the ledger lacks it."""
        uid = connection.scalar(select(studies.c.uid).filter_by(id=number))
        known = connection.execute(select(*reports.c["model", "revision", "files"]).filter_by(study=number)).all()
        entered = {(self.spool.root / row.files["sr"]).parent for row in known}
        unknown = (one for one in folder.iterdir() if one not in entered)
        found = sorted(filter(None, map(_read_report, unknown)), key=lambda report: (report.revision, report.time))
        if uid is None:
            uid = found[-1].record["study_uid"] if found else None
            if uid is None or connection.scalar(select(studies.c.id).filter_by(uid=uid)):
                self.set_aside([folder])  # or the next study of this number would share it
                return []
            _add_study(connection, uid, id=number)
        # A try that was cut off has the same place in its chain as the report that followed it.
        own = (report for report in found if report.record["study_uid"] == uid)
        chains = {(self._model(report.record), report.record["revision"]): report for report in own}
        later = [
            (model, report)
            for (model, _), report in chains.items()
            if all(row.revision < report.revision for row in known if row.model == model)
        ]
        later.sort(key=lambda pair: pair[1].revision)
        times = accumulate((report.time for _, report in later), max)
        return [
            _Lacking(when, number, report.revision, model, report.files["json"].parent)
            for when, (model, report) in zip(times, later, strict=True)
        ]

    def _enter_rest(self, connection: Connection, number: int, newest: _Report, new: dict[str, list[_Image]]) -> None:
        uid = newest.record["study_uid"]
        change = studies.update().filter_by(id=number).where(studies.c.revision <= newest.revision)
        connection.execute(change.values(revision=newest.revision, state="done"))
        self._enter_images(connection, number, new.pop(uid, []), newest)
        self._enter_deleted(connection, number, uid, newest)

    def _model(self, record: "ReportRecord") -> str:
        """The model's name in the node file, which its report does not hold."""
        name = record["model"]["name"]
        same = {key: one.calibration.id for key, one in self.scorers.items() if one.model.name == name}
        return max(same, key=lambda key: same[key] == record["calibration"], default=name)

    def _enter_report(self, connection: Connection, revision: Revision, model: str, report: _Report) -> None:
        record, written = report.record, report.files
        sends: list[tuple[str, str]] = []
        # Retention deletes pixels only once every destination has the report.
        if all(map(Path.exists, written.values())):
            written, sends = outgoing(self.config.named_destinations(), written)
        files = {kind: self.spool.relative(path) for kind, path in written.items()}
        draft = _kept_draft(report)
        kept = KeptReport(record["model"]["fingerprint"], record["calibration"], "recovered", record, files, draft)
        number = insert_report(connection, revision, model, kept, sends)
        enter_visit(connection, model, revision.study, peek_header(report.files["sr"]))
        run = {"study": revision.study, "revision": revision.number, "model": model}
        connection.execute(runs.delete().filter_by(**run))
        connection.execute(runs.insert().values(**run, state="reported", tries=1, reason=""))
        connection.execute(reports.update().filter_by(id=number).values(time=report.time))
        # Only the ledger held a withheld draft. And the dashboard can't show a report without its calibration.
        connection.execute(worklist.update().filter_by(report=number).values(time=report.time, awaits=""))
        configured = {one.calibration.id for one in self.scorers.values()}
        stored = select(calibrations.c.id).filter_by(id=kept.calibration).limit(1)
        if kept.calibration not in configured and not connection.scalar(stored):
            connection.execute(worklist.delete().filter_by(report=number))
        self.done.reports += 1
        self.done.to_send += len(sends)

    def _enter_images(self, connection: Connection, number: int, images: list[_Image], report: _Report | None) -> None:
        """The study is scored if an image is newer than a model's last report, or images outnumber revisions."""
        read_again(connection, [number])
        if not images:
            return
        for image in images:
            row = {"study": number, "uid": image.uid, "file": image.file, "caller": _CALLER, "time": image.time}
            connection.execute(arrivals.insert(), row)
        self.done.images += len(images)
        this, last = studies.update().filter_by(id=number), images[-1]
        connection.execute(this.values(holds_images=True, last_arrival=last.time, accession=last.accession))
        study = connection.execute(select(studies).filter_by(id=number)).one()
        by_model = select(func.max(reports.c.time)).filter_by(study=number).group_by(reports.c.model)
        times = connection.scalars(by_model.where(reports.c.model.in_(self.scorers))).all()
        is_reported = report and last.time <= min([report.time, *times]) and len(images) <= study.revision
        if not is_reported:
            _queue(connection, number)
            self.done.to_score += 1
        if report and report.record["confidence"] != "non_diagnostic":  # what it decided on was whole
            undecided = [image for image in images if image.uid not in report.cited or image.time > report.time]
            images = [] if is_reported else undecided
        for series in {image.series for image in images if image.series}:  # its sender may have been cut off
            hold = {"study_uid": study.uid, "series": series, "association": _CALLER}
            connection.execute(holds.delete().filter_by(**hold))
            connection.execute(holds.insert().values(**hold, process=_CALLER, cut=True, continued=False))

    def _enter_deleted(self, connection: Connection, number: int, uid: str, report: _Report) -> None:
        """Enters cited images that are gone as deleted, so that a later image is not taken for the whole study."""
        for image in report.cited - set(connection.scalars(select(arrivals.c.uid).filter_by(study=number))):
            file = self.spool.relative(self.spool.image_path(uid, image))
            row = {"study": number, "uid": image, "file": file, "caller": _CALLER, "time": report.time}
            connection.execute(arrivals.insert().values(**row, state="deleted"))


def _read_report(folder: Path) -> _Report | None:
    """Reads a report's folder. Returns None if the report was not written whole."""
    try:
        [file] = folder.glob("*.json")
        record = json.loads(file.read_bytes())
        files = {key: file.with_name(file.stem + file_suffix(key)) for key in ("json", *record["instances"])}
        cited = {one.sop_instance_uid for one in cited_instances(read_header(files["sr"]))}
        review = None
        with suppress(FileNotFoundError, ValueError):  # earlier releases wrote none
            review = json.loads((folder / REVIEW_FILE).read_bytes())
        return _Report(file.stat().st_mtime, int(folder.name.split("-")[0]), record, files, cited, review)
    except (ValueError, KeyError, InputError):
        return None


def _kept_draft(report: _Report) -> KeptDraft | None:
    """The review that made the report, or else its released draft, which a reviewer must be able to retract."""
    if report.review:
        return {"review": report.review}
    if not ((shown := report.record.get("draft")) and shown["released"]):
        return None
    return {
        "gate": shown["gate"],
        "draft": {"text": shown["text"]},
        "release": {"id": report.record["study_uid"], "released": True, "p_value": None, "notes": shown["notes"]},
    }


def _add_study(connection: Connection, uid: str, **number: int) -> int:
    row = {"uid": uid, "revision": 0, "state": "done", "last_arrival": time.time(), "holds_images": False}
    added: int = connection.execute(studies.insert().values(**row, **number).returning(studies.c.id)).scalar_one()
    return added


def _queue(connection: Connection, number: int) -> None:
    connection.execute(studies.update().filter_by(id=number).values(dismissed=None, **NEXT_REVISION))


def _mark_moved(connection: Connection) -> None:
    """An image that came again under another study was misfiled. Its first study is scored unless that is reported."""
    later = arrivals.alias()
    elsewhere = (later.c.uid == arrivals.c.uid) & (later.c.study != arrivals.c.study) & (later.c.time > arrivals.c.time)
    misfiled = select(*arrivals.c["id", "study"], later.c.time).join(later, elsewhere)
    for row in connection.execute(misfiled.where(later.c.caller == _CALLER, arrivals.c.state != "moved")).all():
        connection.execute(arrivals.update().filter_by(id=row.id).values(state="moved"))
        if not connection.scalar(select(reports.c.id).filter_by(study=row.study).where(reports.c.time > row.time)):
            _queue(connection, row.study)
