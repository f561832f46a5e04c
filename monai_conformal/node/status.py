"""The status of a node and the history of a study, as records for JSON, the terminal and the dashboard.

Every list has a limit, and no query scans the finished studies. Times are seconds since 1970.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from sqlalchemy import Connection, Engine, func, select

from monai_conformal.node.monitoring.state import ModelStatus, monitoring_status
from monai_conformal.node.store.actions import Action, recent_actions
from monai_conformal.node.store.calibrations import measurement_line, read_outline
from monai_conformal.node.store.ledger import KeptDraft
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
    measurement: NotRequired[str]  # those as the report phrases them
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
