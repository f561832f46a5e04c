"""The ledger's deliveries: what has yet to be sent where."""

import time
from typing import NamedTuple

from sqlalchemy import ColumnElement, Engine, func, select

from monai_conformal.node.schema import deliveries, reports

_PENDING = deliveries.c.state == "pending"


class Delivery(NamedTuple):
    id: int
    study: int
    kind: str
    file: str
    attempts: int


class Outbox:
    """The deliveries to one destination."""

    def __init__(self, engine: Engine, destination: str) -> None:
        self._engine = engine
        self._pending = _PENDING & (deliveries.c.destination == destination)

    def due(self, most: int) -> list[Delivery]:
        """Oldest first, so that a report comes before the one that replaces it."""
        query = select(deliveries, reports.c.study, reports.c.files).join(reports)
        query = query.where(self._pending, deliveries.c.next_try <= time.time()).order_by(deliveries.c.id).limit(most)
        with self._engine.connect() as connection:
            rows = connection.execute(query)
            return [Delivery(row.id, row.study, row.kind, row.files[row.kind], row.attempts) for row in rows]

    def next_try(self) -> float | None:
        with self._engine.connect() as connection:
            earliest: float | None = connection.scalar(select(func.min(deliveries.c.next_try)).where(self._pending))
        return earliest

    def make_all_due(self) -> None:
        self._change(self._pending, next_try=time.time())

    def mark_sent(self, delivery: Delivery) -> None:
        self._count_attempt(deliveries.c.id == delivery.id, state="sent", sent=time.time(), reason="")

    def defer(self, delivery: Delivery, reason: str, until: float) -> None:
        self._count_attempt(deliveries.c.id == delivery.id, reason=reason, next_try=until)

    def defer_all(self, reason: str, until: float) -> None:
        self._count_attempt(self._pending & (deliveries.c.next_try <= until), reason=reason, next_try=until)

    def _count_attempt(self, which: ColumnElement[bool], **values: object) -> None:
        self._change(which, attempts=deliveries.c.attempts + 1, **values)

    def _change(self, which: ColumnElement[bool], **values: object) -> None:
        with self._engine.begin() as connection:
            connection.execute(deliveries.update().where(which).values(**values))


def pending_deliveries(engine: Engine) -> dict[str, int]:
    """How many objects wait, by destination."""
    query = select(deliveries.c.destination, func.count()).where(_PENDING).group_by(deliveries.c.destination)
    with engine.connect() as connection:
        return {row[0]: row[1] for row in connection.execute(query)}
