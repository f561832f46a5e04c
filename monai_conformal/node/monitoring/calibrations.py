"""A model's calibrations in the ledger: keeping them, and switching the one that workers use."""

import logging
import time
from secrets import token_hex
from typing import Any, NamedTuple, TypedDict

from sqlalchemy import Connection, Engine, select

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError, listed
from monai_conformal.fingerprints import without_code
from monai_conformal.gate.gate import Gate
from monai_conformal.node.monitoring.cases import CaseWriter, writing_cases
from monai_conformal.node.monitoring.rates import CalibrationComparison
from monai_conformal.node.monitoring.state import Monitor, find_monitor, is_calibration, newest, standing_alarms
from monai_conformal.node.store.actions import NODE, log_action
from monai_conformal.node.store.calibrations import read_calibration
from monai_conformal.node.store.database import alone
from monai_conformal.node.store.schema import calibrations, monitors, read_rows

log = logging.getLogger(__name__)


class ModelIdentity(TypedDict):
    model: str
    fingerprint: str
    classes: list[str]


class ListedCalibration(NamedTuple):
    id: str
    origin: str
    time: float
    no_gate: str
    comparison: CalibrationComparison | None
    replaced: str | None
    in_use: bool


def list_calibrations(engine: Engine, model: str | None) -> list[ListedCalibration]:
    """Newest first."""
    monitor = find_monitor(engine, model)
    query = select(*calibrations.c[ListedCalibration._fields[:-1]], is_calibration(monitor).label("in_use"))
    query = query.filter_by(monitor=monitor.id).order_by(calibrations.c.time.desc())
    return read_rows(engine, ListedCalibration, query)


def find_calibration(engine: Engine, model: str | None, name: str) -> ListedCalibration:
    known = {one.id: one for one in list_calibrations(engine, model)}
    if found := known.get(name.strip().lower()):
        return found
    raise InputError(f"This model has no calibration {name!r:.80}. Give one of {listed(known)}.")


def switch(engine: Engine, model: str | None, name: str, user: str, seen: str = "", lost: str = "") -> None:
    """Refuses if `seen` is given and is no longer in use. The text `lost` goes into the log of actions."""
    name = find_calibration(engine, model, name).id
    with writing_cases(engine, find_monitor(engine, model).id) as writer:
        check_in_use(writer.monitor, seen or writer.monitor.calibration)
        if name == writer.monitor.calibration:
            raise InputError(f"The calibration {name} is in use already.")
        _switch_to(writer, name, user, **{"lost": lost} if lost else {})


def roll_back(engine: Engine, model: str | None, user: str, seen: str = "", lost: str = "") -> str:
    """Switch back to the calibration that the one in use replaced."""
    with writing_cases(engine, find_monitor(engine, model).id) as writer:
        check_in_use(writer.monitor, seen or writer.monitor.calibration)
        earlier = way_back(writer.connection, writer.monitor)
        _use(writer, earlier, user, "roll back", **{"lost": lost} if lost else {})
    return earlier


def way_back(connection: Connection, monitor: Monitor) -> str:
    if not (earlier := connection.scalar(select(calibrations.c.replaced).where(is_calibration(monitor)))):
        raise InputError(
            f"The calibration {monitor.calibration} did not replace another, so there is none to go back to."
        )
    return str(earlier)


def check_in_use(monitor: Monitor, seen: str) -> None:
    if seen != monitor.calibration:
        raise InputError(
            f"Nothing was changed: the calibration has been switched meanwhile, and {monitor.calibration} is in use."
        )


def _switch_to(writer: CaseWriter, name: str, user: str, **details: Any) -> None:
    new = calibrations.update().where(is_calibration(writer.monitor, name))
    writer.connection.execute(new.values(replaced=writer.monitor.calibration))
    _use(writer, name, user, "switch calibration", **details)


def _use(writer: CaseWriter, name: str, user: str, action: str, **details: Any) -> None:
    details |= {"model": writer.monitor.model, "old": writer.monitor.calibration, "new": name}
    writer.change_monitor(calibration=name)
    in_alarm = sorted({alarm["group"] for alarm in standing_alarms(writer.connection, writer.monitor)})
    log_action(writer.connection, user, action, in_alarm=in_alarm, **details)


def keep(
    writer: CaseWriter, calibration: Calibration, gate: Gate | None, origin: str, start: dict[str, int], **values: Any
) -> None:
    """Store a calibration. One that the ledger knows keeps its martingales and alarms. `start` is from `newest`."""
    values = {"gate": gate and gate.model_dump_json(), "no_gate": ""} | values
    known = calibrations.update().where(is_calibration(writer.monitor, calibration.id)).values(**values)
    if not writer.connection.execute(known).rowcount:
        row = {"monitor": writer.monitor.id, "id": calibration.id, "origin": origin, "time": time.time(), **start}
        writer.connection.execute(calibrations.insert(), row | values | {"content": calibration.model_dump_json()})


def load_calibration(engine: Engine, monitor: Monitor) -> Calibration:
    with engine.connect() as connection:
        return read_calibration(connection, monitor.calibration)


def load_gate(engine: Engine, monitor: Monitor, name: str = "") -> tuple[Gate | None, str]:
    """A calibration's gate, or why it has none."""
    with engine.connect() as connection:
        row = connection.execute(select(*calibrations.c["gate", "no_gate"]).where(is_calibration(monitor, name))).one()
    return Gate.model_validate_json(row.gate) if row.gate else None, row.no_gate


def register(
    engine: Engine, model: ModelIdentity, calibration: Calibration, gate: Gate | None, is_shipped: bool, **settings: Any
) -> int:
    """Store what the node file names, and return the monitor's id. Only a change in the file overrules a switch.

    A calibration that `is_shipped` with the package changes at an upgrade, without anyone at the site asking for it.
    So it overrules no switch and ends no alarm.
    """
    name = {"model": model["model"], "fingerprint": model["fingerprint"]}
    settings["started"] = time.time()
    with alone(engine) as connection:
        # Older ledgers hold fingerprints without the bundle's code. Such a model keeps its alarms and calibrations.
        earlier = name | {"fingerprint": without_code(model["fingerprint"])}
        connection.execute(monitors.update().filter_by(**earlier).values(**name))
        monitor = connection.scalar(select(monitors.c.id).filter_by(**name))
        if monitor is None:
            blank = {"salt": token_hex(32), "queue_after": 0, "turns": 0, **model, **settings}
            ids = {"configured": calibration.id, "calibration": calibration.id}
            [row] = read_rows(connection, Monitor, monitors.insert().values(blank | ids).returning(monitors))
            keep(CaseWriter(connection, row), calibration, gate, "node file", newest(connection, row))
            log_action(connection, NODE, "new model", calibration=calibration.id, **name)
            return row.id
    with writing_cases(engine, monitor) as writer:
        start = newest(writer.connection, writer.monitor) | ({"after_alarm": 0} if is_shipped else {})
        keep(writer, calibration, gate, "node file", start)
        known = {writer.monitor.configured, writer.monitor.calibration}
        if calibration.id not in known and not (is_shipped and len(known) > 1):
            log.warning(
                "%s now uses the calibration %s in place of %s, because the node file or its bundle names another "
                "one. To go back, run `monai-conformal calibration rollback`",
                model["model"],
                calibration.id,
                writer.monitor.calibration,
            )
            _switch_to(writer, calibration.id, NODE, reason="the node file names another calibration")
        writer.change_monitor(configured=calibration.id, **settings)
    if (in_use := writer.monitor.calibration) != calibration.id:
        log.info(
            "%s uses the calibration %s, which a user switched to, and not the node file's", model["model"], in_use
        )
    return int(monitor)
