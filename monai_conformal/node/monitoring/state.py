"""Which calibration a model uses, and the state of its martingales and alarms."""

from typing import NamedTuple, TypedDict

from sqlalchemy import ColumnElement, Connection, Engine, and_, func, select

from monai_conformal.errors import InputError, listed
from monai_conformal.node.store.calibrations import read_outline
from monai_conformal.node.store.schema import alarms, calibrations, cases, martingales, monitors, read_rows, steps

PREVALENCE = "prevalence"  # the kind of a martingale or alarm whose `group` is a finding


class Monitor(NamedTuple):
    """One model with one set of weights: a row of `monitors`."""

    id: int
    model: str
    fingerprint: str
    classes: list[str]
    salt: str
    configured: str
    calibration: str
    judged_by: str
    queue_after: int
    turns: int
    delta: float
    started: float


class Alarm(TypedDict):
    group: str
    attributes: dict[str, str]
    kind: str
    cases: int
    time: float
    calibration: str


class PrevalenceAlarm(TypedDict):
    finding: str
    cases: int
    time: float
    calibration: str
    is_notice: bool  # whether the calibration in use promises no predictive value of it


class MartingaleStatus(TypedDict):
    id: int
    group: str
    kind: str
    cases: int
    log_value: float
    log_level: float


class ModelStatus(TypedDict):
    model: str
    fingerprint: str
    calibration: str
    origin: str
    no_gate: str
    waiting: int
    counted: int
    alarms: list[Alarm]
    martingales: list[MartingaleStatus]
    prevalence_alarms: list[PrevalenceAlarm]
    prevalence_martingales: list[MartingaleStatus]


class MartingaleStep(NamedTuple):
    number: int
    log_value: float


def read_monitor(source: Engine | Connection, monitor: int) -> Monitor:
    return read_rows(source, Monitor, select(monitors).filter_by(id=monitor))[0]


def current_monitors(source: Engine | Connection) -> dict[str, Monitor]:
    """Per model, the monitor of the weights that were started last."""
    return {one.model: one for one in read_rows(source, Monitor, select(monitors).order_by(monitors.c.started))}


def find_monitor(engine: Engine, model: str | None) -> Monitor:
    if not (known := current_monitors(engine)):
        raise InputError("The ledger knows no model yet. Start the node first.")
    if model is None and len(known) == 1:
        return known.popitem()[1]
    if model not in known:
        problem = "The ledger has several models" if model is None else f"The ledger has no model {model!r:.80}"
        raise InputError(f"{problem}. Give one of {listed(sorted(known))} with --model.")
    return known[model]


def is_calibration(monitor: Monitor, name: str = "") -> ColumnElement[bool]:
    """By default the one in use."""
    return and_(calibrations.c.monitor == monitor.id, calibrations.c.id == (name or monitor.calibration))


def is_waiting(monitor: Monitor) -> ColumnElement[bool]:
    return and_(cases.c.monitor == monitor.id, cases.c.wanted, cases.c.id > monitor.queue_after)


def standing_alarms(source: Engine | Connection, monitor: Monitor) -> list[Alarm]:
    """Every group's alarm since the calibration in use was made, whichever raised it: a rollback clears none."""
    query = select(*alarms.c[tuple(Alarm.__annotations__)]).where(_stands(monitor), alarms.c.kind != PREVALENCE)
    return read_rows(source, Alarm, query.order_by(alarms.c.id))


def prevalence_alarms(connection: Connection, monitor: Monitor) -> list[PrevalenceAlarm]:
    """The alarms on prevalence that are still raised, by the rule of `standing_alarms`."""
    is_notice = alarms.c.group.not_in(read_outline(connection, monitor.calibration).predictive).label("is_notice")
    query = select(alarms.c.group.label("finding"), *alarms.c["cases", "time", "calibration"], is_notice)
    query = query.where(_stands(monitor), alarms.c.kind == PREVALENCE)
    return read_rows(connection, PrevalenceAlarm, query.order_by(alarms.c.id))


def _stands(monitor: Monitor) -> ColumnElement[bool]:
    answered = select(calibrations.c.after_alarm).where(is_calibration(monitor)).scalar_subquery()
    return and_(alarms.c.monitor == monitor.id, alarms.c.id > answered)


def newest(connection: Connection, monitor: Monitor) -> dict[str, int]:
    """The last case, alarm and label so far. A calibration that is made now watches those after them."""
    case, alarm = (
        connection.scalar(select(func.max(table.c.id)).where(table.c.monitor == monitor.id)) or 0
        for table in (cases, alarms)
    )
    return {"after_case": case, "last_case": case, "after_alarm": alarm, "last_turn": monitor.turns}


def monitoring_status(engine: Engine) -> list[ModelStatus]:
    """Per model. Logarithms are natural."""
    with engine.connect() as connection:
        return [_status(connection, monitor) for _, monitor in sorted(current_monitors(connection).items())]


def _status(connection: Connection, monitor: Monitor) -> ModelStatus:
    in_use = connection.execute(select(*calibrations.c["origin", "no_gate"]).where(is_calibration(monitor))).one()
    watched = select(*martingales.c[tuple(MartingaleStatus.__annotations__)]).order_by("group", "kind")
    watched = watched.filter_by(monitor=monitor.id, calibration=monitor.calibration)
    return {
        "model": monitor.model,
        "fingerprint": monitor.fingerprint,
        "calibration": monitor.calibration,
        "origin": in_use.origin,
        "no_gate": in_use.no_gate,
        "waiting": connection.scalars(select(func.count()).where(is_waiting(monitor))).one(),
        "counted": monitor.turns,
        "alarms": standing_alarms(connection, monitor),
        "martingales": read_rows(connection, MartingaleStatus, watched.where(martingales.c.kind != PREVALENCE)),
        "prevalence_alarms": prevalence_alarms(connection, monitor),
        "prevalence_martingales": read_rows(connection, MartingaleStatus, watched.filter_by(kind=PREVALENCE)),
    }


def martingale_path(engine: Engine, martingale: int, points: int = 200) -> list[MartingaleStep]:
    """Evenly spaced steps, up to the newest."""
    with engine.connect() as connection:
        count = connection.scalar(select(martingales.c.cases).where(martingales.c.id == martingale)) or 0
        spaced = steps.c.number.in_(range(count, 0, -max(1, -(-count // points))))
        query = select(*steps.c[MartingaleStep._fields]).filter_by(martingale=martingale).where(spaced)
        return read_rows(connection, MartingaleStep, query.order_by(steps.c.number))
