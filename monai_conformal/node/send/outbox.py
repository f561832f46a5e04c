"""The ledger's deliveries: what has yet to be sent where, and in which order.

A model's reports on a study go to a destination in order: each waits until those before it are sent or superseded.
Only a refused one is superseded, so that it can't hold up its own correction.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import ColumnElement, Engine, case, exists, func, select

from monai_conformal.node.store.schema import UNSENT, deliveries, read_values, reports
from monai_conformal.pacs.destinations import Destination
from monai_conformal.reports.formats import SR_CLASSES, format_name

_other, _other_report = deliveries.alias(), reports.alias()
_SAME_CHAIN = (_other_report.c.study == reports.c.study) & (_other_report.c.model == reports.c.model)
_EARLIER = _SAME_CHAIN & (_other_report.c.revision < reports.c.revision)
_LATER = _SAME_CHAIN & (_other_report.c.revision > reports.c.revision)
# A first attempt does not wait, whatever the clock of the machine that wrote the report said.
_NEXT_TRY = case((deliveries.c.attempts == 0, 0), else_=deliveries.c.next_try)


class Delivery(NamedTuple):
    id: int
    report: int
    study: int
    kind: str
    original: str
    file: str  # the form for this destination
    attempts: int
    reason: str
    written: float
    never_taken: bool  # refused, and not sent before


class Outbox:
    """The deliveries to one destination. Only one courier may use them at a time."""

    def __init__(self, engine: Engine, destination: str) -> None:
        self._engine, self._destination = engine, destination
        self._ours = deliveries.c.destination == destination
        self._waiting = self._ours & deliveries.c.state.in_(UNSENT)
        self._other = (_other.c.report == _other_report.c.id) & (_other.c.destination == destination)
        # Written as "not in", so that the database starts from the study and not from all that wait.
        ahead = exists().where(self._other, _EARLIER, _other.c.state.not_in(["sent", "superseded", "expired"]))
        self._next_in_line = self._waiting & ~ahead

    def due(self, most: int) -> list[Delivery]:
        """Oldest first, and no two reports of which one replaces the other."""
        query = select(deliveries, reports.c.study, reports.c.files, reports.c.time).join(reports)
        query = query.where(self._next_in_line, time.time() >= _NEXT_TRY)
        with self._engine.connect() as connection:
            return [
                Delivery(
                    *(row.id, row.report, row.study, row.kind, row.files[row.kind], self._file(row.files, row.kind)),
                    *(row.attempts, row.reason, row.time, row.state == "refused" and row.sent is None),
                )
                for row in connection.execute(query.order_by(deliveries.c.id).limit(most))
            ]

    def next_try(self) -> float | None:
        query = select(func.min(_NEXT_TRY)).join_from(deliveries, reports).where(self._next_in_line)
        earliest: float | None = read_values(self._engine, query)[0]
        return earliest

    def supersede_refused(self) -> None:
        query = select(deliveries.c.id).join(reports).where(self._ours, deliveries.c.state == "refused")
        # Read first: an idle courier takes no write lock.
        for number in read_values(self._engine, query.where(exists().where(self._other, _LATER))):
            self._change(deliveries.c.id == number, state="superseded")

    def to_replace(self, delivery: Delivery) -> list[str]:
        """The files of earlier reports that the peer may hold as current, newest first.

        These are the last one sent and any superseded since, which an attempt without an answer may have left there.
        """
        query = select(_other.c.state, _other_report.c.files).where(self._other, _EARLIER)
        query = query.where(reports.c.id == delivery.report, _other.c.kind == delivery.kind)
        files = []
        with self._engine.connect() as connection:
            for row in connection.execute(query.order_by(_other_report.c.revision.desc())).all():
                files.append(self._file(row.files, delivery.kind))
                if row.state == "sent":
                    break
        return files

    def record_form(self, delivery: Delivery, file: str) -> None:
        this = reports.update().where(reports.c.id == delivery.report)
        with self._engine.begin() as connection:
            # A write, which keeps other destinations' couriers out until the commit.
            files = connection.execute(this.values(time=reports.c.time).returning(reports.c.files)).scalar_one()
            connection.execute(this.values(files=files | {file_key(delivery.kind, self._destination): file}))

    def keep_only(self, kinds: Sequence[str]) -> None:
        waiting = read_values(self._engine, select(deliveries.c.kind).where(self._waiting).distinct())
        unwanted = self._waiting & deliveries.c.kind.in_([key for key in waiting if format_name(key) not in kinds])
        self._change(unwanted, state="superseded", reason="the destination no longer asks for this kind")

    def make_all_due(self) -> None:
        self._change(self._waiting, next_try=time.time())

    def mark_sent(self, delivery: Delivery) -> None:
        self._count_attempt(deliveries.c.id == delivery.id, state="sent", sent=time.time(), reason="")

    def defer(self, delivery: Delivery, state: str, reason: str, until: float) -> None:
        still_waiting = self._waiting & (deliveries.c.id == delivery.id)  # another process may have taken over
        self._count_attempt(still_waiting, state=state, reason=reason, next_try=until)

    def defer_all(self, reason: str, until: float) -> None:
        """In an outage. A refusal keeps its own reason."""
        pending = self._ours & (deliveries.c.state == "pending") & (until >= _NEXT_TRY)
        self._count_attempt(pending, reason=reason, next_try=until)

    def _file(self, files: dict[str, str], kind: str) -> str:
        return files.get(file_key(kind, self._destination), files[kind])

    def _count_attempt(self, which: ColumnElement[bool], **values: object) -> None:
        self._change(which, attempts=deliveries.c.attempts + 1, **values)

    def _change(self, which: ColumnElement[bool], **values: object) -> None:
        with self._engine.begin() as connection:
            connection.execute(deliveries.update().where(which).values(**values))


def file_key(kind: str, destination: str) -> str:
    """Among a report's files, the form that this destination gets in place of the usual one."""
    return f"{kind} for {destination}"


def outgoing(
    destinations: Mapping[str, Destination], files: dict[str, Path]
) -> tuple[dict[str, Path], list[tuple[str, str]]]:
    """A report's files by key, with the forms that destinations ask for, and each (destination, key) to send.

    They go in the order of `files`, which has a SEG before the SR that cites it.
    """
    from monai_conformal.reports.formats.sr_forms import sr_form  # a listener must not import torch

    sends = [(name, key) for name, one in destinations.items() for key in files if format_name(key) in one.kinds]
    forms = {
        file_key("sr", name): sr_form(files["sr"], SR_CLASSES[one.sr_class])
        for name, one in destinations.items()
        if "sr" in one.kinds and one.sr_class != "comprehensive_3d"
    }
    return files | forms, sends


def pending_deliveries(engine: Engine) -> dict[str, int]:
    """How many objects wait, refused ones too, by destination."""
    query = select(deliveries.c.destination, func.count()).where(deliveries.c.state.in_(UNSENT))
    with engine.connect() as connection:
        return {row[0]: row[1] for row in connection.execute(query.group_by(deliveries.c.destination))}


def resend(engine: Engine, destination: str | None, study: int | None) -> int:
    """Make what waits due now, and with a study also what was sent of its current reports. Returns how many objects."""
    change = deliveries.update().values(next_try=time.time())
    if destination is not None:
        change = change.where(deliveries.c.destination == destination)
    if study is not None:
        of_study = select(reports.c.id).where(reports.c.study == study)
        change = change.where(deliveries.c.report.in_(of_study))
    with engine.begin() as connection:
        count = connection.execute(change.where(deliveries.c.state.in_(UNSENT))).rowcount
        if study is not None:
            current = deliveries.c.report.in_(of_study.where(~exists().where(_LATER)))
            again = change.where(current, deliveries.c.state == "sent").values(state="pending", attempts=0)
            count += connection.execute(again).rowcount
    return count
