"""Tracks which processes are alive, and which one holds each duty that only one process may do."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import NamedTuple, Self
from uuid import uuid4

from sqlalchemy import ColumnElement, Double, Engine, cast, func, select
from sqlalchemy.exc import DBAPIError

from monai_conformal.node.loop import POLL_SECONDS, Loop
from monai_conformal.node.receive.refusals import enter_refusals
from monai_conformal.node.store.completeness import drop_spent_holds
from monai_conformal.node.store.schema import DAY, duties, insert_into, processes, read_rows, read_values
from monai_conformal.node.store.spool import Spool

log = logging.getLogger(__name__)

_BEATS_PER_TAKEOVER = 6
_JULIAN_1970 = 2440587.5


class Process(NamedTuple):
    id: str
    host: str
    roles: str
    heartbeat: float


class Presence:
    """A process counts as alive while it has a row. Any other deletes a row whose heartbeat is too old.

    One that was only paused writes its row again and carries on. Its studies and duties may have gone to others.
    """

    def __init__(self, engine: Engine, spool: Spool, roles: str, takeover_seconds: float) -> None:
        self.id = uuid4().hex
        self._engine, self._spool, self._roles, self._takeover_seconds = engine, spool, roles, takeover_seconds
        self._last_beat = time.monotonic()
        self._judging_from = self._last_beat
        self._last_time: float | None = None  # by the database's clock

    @contextmanager
    def announced(self) -> Iterator[None]:
        if self._engine.name == "sqlite":  # the storage's lock shows that all others are dead
            self._delete(processes.c.id != self.id)
        self._beat()
        try:
            with Loop("The heartbeat", self._beat):
                yield
        finally:
            with suppress(DBAPIError):  # then the others notice by themselves
                self._delete(processes.c.id == self.id)
                self._clear_up()

    def living(self) -> set[str]:
        return set(read_values(self._engine, select(processes.c.id)))

    def holds(self, duty: str) -> bool:
        """Takes the duty if no living process has it."""
        vacant = duties.c.holder.not_in(select(processes.c.id))
        claim = insert_into(self._engine, duties).values(name=duty, holder=self.id)
        claim = claim.on_conflict_do_update(index_elements=["name"], set_={"holder": self.id}, where=vacant)
        holder = select(duties.c.holder).where(duties.c.name == duty, ~vacant)
        with self._engine.begin() as connection:
            if connection.scalar(holder) is None:
                connection.execute(claim)
            return bool(connection.scalar(holder) == self.id)

    def _beat(self) -> float:
        now = _now(self._engine)
        row = insert_into(self._engine, processes).values(
            id=self.id, host=socket.gethostname(), roles=self._roles, heartbeat=now
        )
        with self._engine.begin() as connection:
            connection.execute(row.on_conflict_do_update(index_elements=["id"], set_={"heartbeat": now}))
            told: float = connection.execute(select(now)).scalar_one()
        earlier, self._last_beat = self._last_beat, time.monotonic()
        gaps = self._last_beat - earlier, abs(told - (self._last_time or told))
        self._last_time = told
        # The database may have been away for the others too, or its clock was set, and they have not beaten since.
        if max(gaps) > self._takeover_seconds / 2:
            self._judging_from = self._last_beat + self._takeover_seconds
        if self._last_beat >= self._judging_from:
            for dead in self._delete(~_is_fresh(told, self._takeover_seconds)):
                log.warning(
                    "A process on %s (%s) has stopped responding. The other processes take over its work",
                    dead.host,
                    dead.roles,
                )
        self._clear_up()
        self._spool.incoming_of(self.id)  # gone if the others took this process for dead
        return self._takeover_seconds / _BEATS_PER_TAKEOVER

    def _clear_up(self) -> None:
        enter_refusals(self._engine, self._spool, self.living)
        self._spool.clear_incoming(self.living)

    def _delete(self, which: ColumnElement[bool]) -> list[Process]:
        with self._engine.begin() as connection:
            if deleted := read_rows(connection, Process, processes.delete().where(which).returning(processes)):
                drop_spent_holds(connection)
        return deleted


class Duty:
    """Runs the loop that `start` gives for as long as this process holds the duty."""

    def __init__(self, presence: Presence, name: str, start: Callable[[], AbstractContextManager[Loop]]) -> None:
        self._presence, self._name, self._start = presence, name, start
        self._running = ExitStack()
        self._loop: Loop | None = None

    @property
    def is_held(self) -> bool:
        return self._loop is not None

    def wake(self) -> None:
        if loop := self._loop:
            loop.wake()

    @contextmanager
    def sought(self) -> Iterator[Self]:
        with self._running:
            self._review()
            with Loop(f"Checking which process handles {self._name}", self._review, POLL_SECONDS):
                yield self

    def _review(self) -> None:
        if not self._presence.holds(self._name):
            self._loop = None
            self._running.close()
        elif not self.is_held:
            self._loop = self._running.enter_context(self._start())


def live_processes(engine: Engine, takeover_seconds: float) -> list[Process]:
    query = select(processes).where(_is_fresh(_now(engine), takeover_seconds))
    return read_rows(engine, Process, query.order_by(processes.c.host, processes.c.roles))


def _is_fresh(now: ColumnElement[float] | float, seconds: float) -> ColumnElement[bool]:
    """A heartbeat from the future is from before the clock went back."""
    return func.abs(processes.c.heartbeat - now) <= seconds


def _now(engine: Engine) -> ColumnElement[float]:
    """By the database's clock, since those of two machines may differ."""
    if engine.name == "sqlite":
        return cast((func.julianday("now") - _JULIAN_1970) * DAY, Double)
    return cast(func.extract("epoch", func.clock_timestamp()), Double)
