"""Which of a model's calibrations is in use. Workers look before each study."""

from typing import Any

from sqlalchemy import Engine, select

from monai_conformal.errors import InputError, listed
from monai_conformal.node.actions import log_action
from monai_conformal.node.monitoring.book import Book, open_book
from monai_conformal.node.monitoring.state import find_monitor, is_calibration, standing_alarms
from monai_conformal.node.schema import Record, calibrations


def list_calibrations(engine: Engine, model: str | None) -> list[Record]:
    """Newest first."""
    monitor = find_monitor(engine, model)
    query = select(*calibrations.c["id", "origin", "time", "no_gate", "comparison"]).filter_by(monitor=monitor.id)
    with engine.connect() as connection:
        rows = connection.execute(query.order_by(calibrations.c.time.desc()))
        return [row._asdict() | {"in_use": row.id == monitor.calibration} for row in rows]


def find_calibration(engine: Engine, model: str | None, name: str) -> Record:
    known = {one["id"]: one for one in list_calibrations(engine, model)}
    if found := known.get(name.strip().lower()):
        return found
    raise InputError(f"This model has no calibration {name!r:.80}. Give one of {listed(known)}.")


def switch(engine: Engine, model: str | None, name: str, user: str) -> None:
    name = find_calibration(engine, model, name)["id"]
    with open_book(engine, find_monitor(engine, model).id) as book:
        if name == book.monitor.calibration:
            raise InputError(f"The calibration {name} is in use already.")
        go_on_to(book, name, user)


def roll_back(engine: Engine, model: str | None, user: str) -> str:
    """To the calibration that the one in use replaced."""
    with open_book(engine, find_monitor(engine, model).id) as book:
        earlier: str | None = book.connection.scalar(
            select(calibrations.c.replaced).where(is_calibration(book.monitor))
        )
        if not earlier:
            raise InputError(f"The calibration {book.monitor.calibration} replaced none, so there is no way back.")
        _use(book, earlier, user, "roll back")
    return earlier


def go_on_to(book: Book, name: str, user: str, **details: Any) -> None:
    way_back = calibrations.update().where(is_calibration(book.monitor, name)).values(replaced=book.monitor.calibration)
    book.connection.execute(way_back)
    _use(book, name, user, "switch calibration", **details)


def _use(book: Book, name: str, user: str, action: str, **details: Any) -> None:
    details |= {"model": book.monitor.model, "old": book.monitor.calibration, "new": name}
    book.change_monitor(calibration=name)
    in_alarm = sorted({alarm["group"] for alarm in standing_alarms(book.connection, book.monitor)})
    log_action(book.connection, user, action, in_alarm=in_alarm, **details)
