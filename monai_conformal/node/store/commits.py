"""Group commit: writes that wait at the same time share a transaction, and so one sync."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import OperationalError

_Result = TypeVar("_Result")
_Waiting = tuple[Callable[[Connection], Any], Future[Any]]


class Commits:
    """The senders then take one place in SQLite's queue of writers, so that scoring does not wait behind each of them.

    PostgreSQL groups commits by itself, and there a transaction that locked several studies could deadlock.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.are_shared = engine.name == "sqlite"
        self._changed = threading.Condition()
        self._waiting: list[_Waiting] = []
        self._is_writing = False

    def commit(self, write: Callable[[Connection], _Result]) -> _Result:
        """Returns once `write` is committed. It may be rolled back and run again, on another thread."""
        outcome: Future[_Result] = Future()
        if not self.are_shared:
            self._write([(write, outcome)])
            return outcome.result()
        with self._changed:
            self._waiting.append((write, outcome))
            self._changed.wait_for(lambda: outcome.done() or not self._is_writing)
            if outcome.done():
                return outcome.result()
            group, self._waiting, self._is_writing = self._waiting, [], True
        try:
            self._write(group)
        finally:
            for _, other in group:
                other.cancel()  # only if this thread was interrupted
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
        return outcome.result()

    def _write(self, group: list[_Waiting]) -> None:
        try:
            with self._engine.begin() as connection:
                results = [write(connection) for write, _ in group]
        except Exception as error:
            for write, outcome in group:
                if len(group) == 1 or isinstance(error, OperationalError):  # the database's fault
                    outcome.set_exception(error)
                else:  # so that one's fault does not fail the others
                    self._write([(write, outcome)])
        else:
            for (_, outcome), result in zip(group, results, strict=True):
                outcome.set_result(result)
