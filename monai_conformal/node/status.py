"""The status of a node and the history of a study, as records for JSON and as lines for a terminal.

Every list has a limit, and no query scans the finished studies. Times are seconds since 1970.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from sqlalchemy import Connection, Engine, func, select

from monai_conformal.node.monitoring.state import ModelStatus, monitoring_status
from monai_conformal.node.store.actions import Action, recent_actions
from monai_conformal.node.store.calibrations import measurement_line, read_outline
from monai_conformal.node.store.ledger import KeptDraft
from monai_conformal.node.store.presence import Process
from monai_conformal.node.store.retention import OPEN_FAILURE
from monai_conformal.node.store.schema import (
    LARGEST_NUMBER,
    UNFINISHED,
    UNSENT,
    arrivals,
    deliveries,
    read_rows,
    read_values,
    reports,
    runs,
    studies,
)

if TYPE_CHECKING:
    from monai_conformal.reports.report import VerificationRecord
    from monai_conformal.tasks.records import Structure

MOST_LISTED = 20
MOST_PER_STUDY = 1000
_LONGEST_LINE = 600


class QueueStatus(TypedDict):
    waiting: int
    queued: int
    oldest: float | None


class FailedRun(TypedDict):
    study: int
    model: str
    reason: str
    last_arrival: float
    holds_images: bool


class Failures(TypedDict):
    count: int
    kept: int  # how many of those studies still have their images
    latest: list[FailedRun]


class UnsentObject(TypedDict):
    study: int
    time: float
    kind: str
    attempts: int
    reason: str


class DestinationStatus(TypedDict):
    name: str
    configured: bool
    pending: int
    refused: int
    oldest: float | None
    reason: str
    last_sent: float | None
    refusals: list[UnsentObject]


class NodeStatus(TypedDict):
    queue: QueueStatus
    failed: Failures
    models: list[ModelStatus]
    destinations: list[DestinationStatus]


class ArrivalEntry(TypedDict):
    uid: str
    caller: str
    time: float
    state: str


class RunEntry(TypedDict):
    revision: int
    model: str
    state: str
    tries: int
    reason: str


class DeliveryEntry(TypedDict):
    destination: str
    kind: str
    state: str
    attempts: int
    reason: str
    sent: float | None


class ReportEntry(TypedDict):
    revision: int
    model: str
    fingerprint: str
    calibration: str
    time: float
    files: dict[str, str]
    draft: KeptDraft | None
    current: bool
    findings: dict[str, str] | None
    set: list[str] | None
    estimate: NotRequired[float | None]
    interval: NotRequired[list[float] | None]
    structures: NotRequired[dict[str, dict[str, "Structure"]]]  # by case
    measurement: NotRequired[str]  # those as the report words them
    confidence: str | None
    instances: dict[str, dict[str, str]] | None
    verification: "VerificationRecord | None"
    notes: list[str]
    deliveries: list[DeliveryEntry]


class StudyHistory(TypedDict):
    study: int
    uid: str
    revision: int
    state: str
    last_arrival: float
    accession: str
    holds_images: bool
    drawn: bool
    dismissed: float | None
    arrival_count: int
    arrivals: list[ArrivalEntry]
    runs: list[RunEntry]
    reports: list[ReportEntry]
    actions: list[Action]


def overview(engine: Engine, destinations: Iterable[str]) -> NodeStatus:
    """The queue, the failures, the models and the deliveries."""
    configured = list(destinations)
    models = monitoring_status(engine)  # it takes a connection of its own, and the pool is limited
    with engine.connect() as connection:
        unsent = select(deliveries.c.destination).where(deliveries.c.state.in_(UNSENT)).distinct()
        names = dict.fromkeys([*configured, *connection.scalars(unsent)])
        return {
            "queue": _queue(connection),
            "failed": _failed(connection),
            "models": models,
            "destinations": [_destination(connection, name, name in configured) for name in names],
        }


def find_studies(engine: Engine, key: str) -> list[int]:
    """The newest studies with this number, UID or accession number. An accession number can look like a number."""
    key = key.strip()
    if not (key and key.isprintable()):
        return []
    matches = (studies.c.uid == key) | (studies.c.accession == key)
    if key.isdecimal() and len(key) <= 10 and key == str(int(key)) and int(key) <= LARGEST_NUMBER:
        matches |= studies.c.id == int(key)
    return read_values(engine, select(studies.c.id).where(matches).order_by(-studies.c.id).limit(MOST_LISTED))


def history(engine: Engine, study: int) -> StudyHistory:
    """What arrived, which model and calibration decided what, and what was sent where; oldest first."""
    arrived = select(*arrivals.c["uid", "caller", "time", "state"]).where(arrivals.c.study == study)
    ran = select(*runs.c["revision", "model", "state", "tries", "reason"]).where(runs.c.study == study)
    reported = select(reports).where(reports.c.study == study)
    actions = recent_actions(engine, study, MOST_PER_STUDY)[::-1]
    with engine.connect() as connection:

        def latest(kind: Any, query: Any, order: Any) -> list[Any]:
            return read_rows(connection, kind, query.order_by(order.desc()).limit(MOST_PER_STUDY))[::-1]

        found = connection.execute(select(studies).filter_by(id=study)).one()._asdict()
        made = latest(dict, reported, reports.c.id)
        current = {report["model"]: report["id"] for report in made}
        entries = {
            "arrival_count": connection.scalar(select(func.count()).where(arrivals.c.study == study)),
            "arrivals": latest(ArrivalEntry, arrived, arrivals.c.id),
            "runs": latest(RunEntry, ran, runs.c.revision),
            "reports": [_report(connection, report, report["id"] in current.values()) for report in made],
        }
    return cast(StudyHistory, {"study": found.pop("id"), **found, **entries, "actions": actions})


def _report(connection: Connection, report: dict[str, Any], is_current: bool) -> ReportEntry:
    sent = select(*deliveries.c[tuple(DeliveryEntry.__annotations__)]).filter_by(report=report["id"])
    record, outline = report["record"], read_outline(connection, report["calibration"])
    entry = {
        **{key: report[key] for key in ("revision", "model", "fingerprint", "calibration", "time", "files", "draft")},
        "current": is_current,
        "findings": record.get("findings") and outline.calibrated(record["findings"]),
        "set": record.get("set") if outline.has_label else None,
        **{key: record.get(key) for key in ("confidence", "instances", "verification")},
        "notes": record.get("text", {}).get("notes", []),
        "deliveries": read_rows(connection, DeliveryEntry, sent.order_by(deliveries.c.id)),
    }
    if "estimate" in record:
        entry |= {key: record[key] for key in ("estimate", "interval")}
    if "structures" in record:
        entry["structures"] = {one["id"]: one["structures"] for one in record["decisions"]}
    if {"estimate", "structures"} & record.keys():
        entry |= {"set": None, "measurement": measurement_line(record)}
    return cast(ReportEntry, entry)


def _queue(connection: Connection) -> QueueStatus:
    def count(state: str) -> int:
        return connection.execute(select(func.count()).where(studies.c.state == state)).scalar_one()

    oldest = select(func.min(studies.c.last_arrival)).where(studies.c.state.in_(UNFINISHED))
    return {"waiting": count("waiting"), "queued": count("queued"), "oldest": connection.scalar(oldest)}


def _failed(connection: Connection) -> Failures:
    listed = select(*runs.c["study", "model", "reason"], *studies.c["last_arrival", "holds_images"]).where(OPEN_FAILURE)
    count = select(func.count(runs.c.study.distinct())).where(OPEN_FAILURE)
    return {
        "count": connection.scalar(count) or 0,
        "kept": connection.scalar(count.where(studies.c.holds_images)) or 0,
        "latest": read_rows(connection, FailedRun, listed.order_by(runs.c.study.desc()).limit(MOST_LISTED)),
    }


def _destination(connection: Connection, destination: str, configured: bool) -> DestinationStatus:
    def in_state(state: str, *columns: Any) -> Any:
        query = select(*columns).select_from(deliveries)
        return query.where(deliveries.c.state == state, deliveries.c.destination == destination)

    def first(state: str, most: int) -> list[UnsentObject]:
        query = in_state(state, reports.c["study", "time"], deliveries.c["kind", "attempts", "reason"]).join(reports)
        return read_rows(connection, UnsentObject, query.order_by(deliveries.c.id).limit(most))

    pending, refusals = first("pending", 1), first("refused", MOST_LISTED)
    return {
        "name": destination,
        "configured": configured,
        "pending": connection.execute(in_state("pending", func.count())).scalar_one(),
        "refused": connection.execute(in_state("refused", func.count())).scalar_one(),
        "oldest": min((delivery["time"] for delivery in pending + refusals), default=None),
        "reason": pending[0]["reason"] if pending else "",
        "last_sent": connection.scalar(in_state("sent", deliveries.c.sent).order_by(deliveries.c.id.desc()).limit(1)),
        "refusals": refusals,
    }


def printable(lines: Iterable[str]) -> str:
    """Senders and destinations wrote some of this text, and a terminal would obey its control characters."""
    cut = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
    return "\n".join("".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in line) for line in cut)


def node_lines(status: NodeStatus, processes: Sequence[Process]) -> Iterator[str]:
    yield f"Processes: {len(processes) or 'none running'}"
    yield from (f"  {one.roles} on {one.host} ({one.id})" for one in processes)
    queue, failed = status["queue"], status["failed"]
    yield f"Queue: {queue['waiting']} waiting for more images, {queue['queued']} to be scored{_oldest(queue)}"
    yield f"Failed or set aside: {failed['count'] or 'none'}"
    for run in failed["latest"]:
        deleted = "" if run["holds_images"] else ", images deleted"
        yield f"  Study {run['study']}, {run['model']} ({_moment(run['last_arrival'])}{deleted}): {run['reason']}"
    yield from _more(failed["count"] - len({run["study"] for run in failed["latest"]}), "  ")
    if failed["kept"]:
        yield f"  The images of {failed['kept']} are kept until retry gives a report, or you run dismiss."
    for model in status["models"]:
        yield from model_lines(model)
    yield "Deliveries:" if status["destinations"] else "Deliveries: no destination"
    for one in status["destinations"]:
        name = one["name"] + ("" if one["configured"] else " (no longer in the node file)")
        last = f"; last sent {_moment(one['last_sent'])}" if one["last_sent"] else ""
        yield f"  {name}: {one['pending']} pending, {one['refused']} refused{_oldest(one)}{last}"
        if one["reason"]:
            yield f"    Last try: {one['reason']}"
        for refusal in one["refusals"]:
            yield f"    Study {refusal['study']}, {refusal['kind']}: {refusal['reason']}"
        yield from _more(one["refused"] - len(one["refusals"]), "    ")


def model_lines(model: ModelStatus) -> Iterator[str]:
    yield f"Model {model['model']}: calibration {model['calibration']}, from the {model['origin']}"
    if model["no_gate"]:
        yield f"  Drafts are withheld. {model['no_gate']}"
    yield f"  Labels: {model['counted']:,} cases have counted, {model['waiting']:,} drawn ones wait"
    for alarm in model["alarms"]:
        when = f"{_moment(alarm['time'])}, after {alarm['cases']:,} patients"
        yield f"  DRIFT ALARM for {alarm['group']}, on {alarm['kind']} ({when}, calibration {alarm['calibration']})"
    for shift in model["prevalence_alarms"]:
        when = f"{_moment(shift['time'])}, after {shift['cases']:,} patients, calibration {shift['calibration']}"
        kind, effect = ("Notice", "No promise rests on it")
        if not shift["is_notice"]:
            kind, effect = "DRIFT ALARM", "Its predictive values can't be relied on"
        yield f"  {kind} for {shift['finding']}, on its prevalence ({when}). {effect}"
    if not model["alarms"] and all(shift["is_notice"] for shift in model["prevalence_alarms"]):
        # Groups may overlap, but a martingale on prevalence sees each patient once.
        watched = max((one["cases"] for one in model["prevalence_martingales"]), default=0)
        watched = watched or sum(one["cases"] for one in model["martingales"] if one["kind"] == "scores")
        yield f"  No drift alarm, with {watched:,} patients watched"


def study_lines(study: StudyHistory) -> Iterator[str]:
    dismissed, deleted = ", dismissed" * bool(study["dismissed"]), ", images deleted" * (not study["holds_images"])
    yield f"Study {study['study']}: {study['state']}{dismissed}{deleted}"
    yield f"  UID {study['uid']}" + (f", accession number {study['accession']}" if study["accession"] else "")
    yield f"Arrivals: {study['arrival_count']}"
    for arrival in study["arrivals"][-MOST_LISTED:]:
        yield f"  {_moment(arrival['time'])} from {arrival['caller']}: {arrival['uid']} ({arrival['state']})"
    yield from _more(study["arrival_count"] - MOST_LISTED, "  ")
    yield "Scoring:" if study["runs"] else "Scoring: not yet"
    for run in study["runs"]:
        yield f"  Revision {run['revision']}, {run['model']}: {run['state']}{_because(run)}"
    for report in study["reports"]:
        yield from _report_lines(report)
    for action in study["actions"]:
        yield f"{_moment(action['time'])}: {action['action']} by {action['user']}"


def _report_lines(report: ReportEntry) -> Iterator[str]:
    standing = "Current" if report["current"] else "Replaced"
    yield f"{standing} report of {report['model']} on revision {report['revision']}, {_moment(report['time'])}"
    yield f"  Fingerprint {report['fingerprint']}, calibration {report['calibration']}"
    if measurement := report.get("measurement"):
        yield f"  {measurement}"
    for finding, state in (report["findings"] or {}).items():
        yield f"  {finding}: {state.replace('_', ' ')}"
    if report["set"] is not None:
        yield f"  Set: {', '.join(report['set'] or ['empty'])}"
    yield from (f"  Note: {note}" for note in report["notes"])
    yield from _draft_lines(report["draft"]) if report["draft"] else ()
    for one in report["deliveries"]:
        sent = f" {_moment(one['sent'])}" if one["sent"] else ""
        state = "sent" if one["state"] == "expired" else one["state"]
        yield f"  {one['kind']} to {one['destination']}: {state}{sent}{_because(one)}"


def _draft_lines(kept: KeptDraft) -> Iterator[str]:
    if "release" not in kept:
        done = "taken back" if kept["review"]["action"] == "rejected" else "written"
        yield f"  Report text {done} by {kept['review']['user']}."
        return
    release = kept["release"]
    state = "released" if release["released"] else "WITHHELD"
    yield " ".join([f"  Draft, machine-written and unverified: {state} by gate {kept['gate']}.", *release["notes"]])
    for line in str(kept["draft"]["text"]).splitlines():
        yield from (f"    | {part}" for part in wrap(line, 100))
    if review := kept.get("review"):
        yield f"  Then {review['action']} by {review['user']}."


def _because(record: RunEntry | DeliveryEntry) -> str:
    return f" ({record['reason']})" if record["reason"] else ""


def _more(count: int, indent: str) -> list[str]:
    return [f"{indent}and {count} more"] if count > 0 else []


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _oldest(record: QueueStatus | DestinationStatus) -> str:
    if record["oldest"] is None:
        return ""
    age = max(0, time.time() - record["oldest"])
    size, unit = next((unit for unit in ((86_400, "days"), (3600, "h"), (60, "min")) if age >= 2 * unit[0]), (1, "s"))
    return f", the oldest for {age // size:.0f} {unit}"
