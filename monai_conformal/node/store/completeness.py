"""What the ledger knows of studies that are not whole: who is still sending them, and what was cut off or refused.

Whatever writes here locks the study's row first, as an arrival does.
"""

import time
from dataclasses import dataclass, field
from typing import Protocol

from sqlalchemy import Connection, bindparam, exists, select

from monai_conformal.node.store.schema import arrivals, holds, insert_into, missing, processes, studies

# A dead listener's holds count as cut off. Nothing is due of a series that another association has continued.
_IS_OPEN = ~holds.c.cut & holds.c.process.in_(select(processes.c.id))
_IS_SPENT = ~_IS_OPEN & ((holds.c.series == "") | holds.c.continued)
_IS_DUE = (holds.c.series != "") & ~_IS_SPENT

# Conditions on a row of `studies`.
IS_HELD = exists().where(holds.c.study_uid == studies.c.uid, _IS_OPEN)
NEXT_REVISION = {"state": "waiting", "revision": studies.c.revision + 1}

# Every object runs these.
_SERIES = (holds.c.study_uid == bindparam("study")) & (holds.c.series == bindparam("slices"))
_HOLDERS = select(holds.c.association, holds.c.cut, holds.c.continued).where(_SERIES)
_AWAITED = (missing.c.uid == bindparam("image")) & missing.c.series.in_([bindparam("own"), ""])
_AWAITING = select(missing.c.study_uid).where(_AWAITED)
_LOCK = studies.update().where(studies.c.uid == bindparam("study")).values(state=studies.c.state)
_OWN = _SERIES & (holds.c.association == bindparam("holder"))
_WAS_TAKEN_UP = exists().where(studies.c.uid == bindparam("study"), studies.c.state != "waiting")
_NEW_HOLD, _RELEASE = holds.insert(), holds.delete().where(_OWN)
_RELEASE_IF_MISSED = _RELEASE.where(_IS_DUE, ~_IS_OPEN | _WAS_TAKEN_UP)


@dataclass(frozen=True)
class Due:
    """The reasons to think that more of a study should have come."""

    objects: int = 0  # that were refused, or broke off
    series: frozenset[str] = frozenset()  # of slices, whose sending was cut off


class Change(Protocol):
    def write(self, connection: Connection) -> None: ...


@dataclass(frozen=True)
class Hold:
    """Keeps a study from being scored while an association is sending it."""

    study_uid: str
    series: str  # of slices; empty for objects that stand alone
    association: str
    process: str

    @property
    def key(self) -> dict[str, str]:
        """The parameters that select its row."""
        return {"study": self.study_uid, "slices": self.series, "holder": self.association}

    def write(self, connection: Connection) -> None:
        _score_again(connection, self.study_uid)
        self.take(connection)

    def take(self, connection: Connection) -> None:
        """Takes the hold, with the study locked. More of the series is coming, so an earlier cut is cleared."""
        which = self.key
        holders = connection.execute(_HOLDERS, which).all()
        if [tuple(row) for row in holders] == [(self.association, False, False)]:
            return
        if holders:
            connection.execute(holds.delete().where(_SERIES, ~_IS_OPEN | _OWN), which)
            connection.execute(holds.update().where(_SERIES, ~holds.c.continued).values(continued=True), which)
        connection.execute(_NEW_HOLD, vars(self) | {"cut": False, "continued": False})


@dataclass(frozen=True)
class HoldReleased:
    """The sender has finished with what it held."""

    hold: Hold

    def write(self, connection: Connection) -> None:
        _lock(connection, self.hold.study_uid)
        if connection.execute(_RELEASE_IF_MISSED, self.hold.key).rowcount:
            _score_again(connection, self.hold.study_uid)
        connection.execute(_RELEASE, self.hold.key)


@dataclass(frozen=True)
class HoldCutOff:
    """The sender stopped without finishing.

    A sender that is only `silent` may have lost its connection long ago, and have sent the rest over another.
    """

    hold: Hold
    silent: bool = False

    def write(self, connection: Connection) -> None:
        _lock(connection, self.hold.study_uid)
        cut = holds.update().where(_OWN).values(cut=True)
        connection.execute(cut if self.silent else cut.values(continued=False), self.hold.key)
        connection.execute(_RELEASE.where(_IS_SPENT), self.hold.key)


@dataclass(frozen=True)
class MissingObject:
    """An object that was begun and not stored."""

    study_uid: str
    series: str  # empty if its header did not tell whose it is
    uid: str
    file: str = ""  # where a sound copy lies, if that makes up for it
    since: float = field(default_factory=time.time, compare=False)

    def write(self, connection: Connection) -> None:
        _lock(connection, self.study_uid)
        came = arrivals.c.time > self.since  # to another listener, while this one could not reach the ledger
        copies = select(arrivals.c.id).where(arrivals.c.uid == self.uid, arrivals.c.state == "kept")
        if connection.scalar(copies.where(came | (arrivals.c.file == self.file)).limit(1)):
            return
        row = {"uid": self.uid, "series": self.series, "study_uid": self.study_uid}
        if not connection.scalar(select(missing.c.uid).filter_by(**row)):
            connection.execute(insert_into(connection.engine, missing).values(row).on_conflict_do_nothing())
            _score_again(connection, self.study_uid)


def strike_off(connection: Connection, study_uid: str, series: str, uid: str) -> None:
    """This object has come, so no study waits for it any longer."""
    which = {"image": uid, "own": series}
    if awaiting := set(connection.scalars(_AWAITING, which)):
        for other in sorted(awaiting - {study_uid}):
            _score_again(connection, other)
        connection.execute(missing.delete().where(_AWAITED), which)


def due_of(connection: Connection, study: int) -> Due:
    uid = select(studies.c.uid).where(studies.c.id == study).scalar_subquery()
    objects = connection.scalars(select(missing.c.uid).where(missing.c.study_uid == uid)).all()
    series = connection.scalars(select(holds.c.series).where(holds.c.study_uid == uid, _IS_DUE))
    return Due(len(objects), frozenset(series))


def take_as_whole(connection: Connection, study_uid: str) -> None:
    """Treats the study's cut series as whole, and refused objects of unknown origin as no part of it."""
    connection.execute(holds.delete().where(holds.c.study_uid == study_uid, ~_IS_OPEN))
    connection.execute(missing.delete().where(missing.c.study_uid == study_uid, missing.c.series == ""))


def drop_spent_holds(connection: Connection) -> None:
    connection.execute(holds.delete().where(_IS_SPENT))


def _lock(connection: Connection, study_uid: str) -> None:
    connection.execute(_LOCK, {"study": study_uid})


def _score_again(connection: Connection, study_uid: str) -> None:
    connection.execute(studies.update().where(studies.c.uid == study_uid, studies.c.holds_images).values(NEXT_REVISION))
