"""The ledger's SQLite driver: writers take turns, and a file found damaged is not used again.

It is a dialect of SQLAlchemy because DBOS makes an engine of its own from the ledger's URL.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine, event
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine import ExceptionContext

from monai_conformal.errors import InputError

DRIVER = "sqlite+ledger"
WAIT_SECONDS = 300.0
_OLDEST = (3, 35)  # DBOS needs RETURNING

# Two copies of SQLite in one process would release each other's file locks, so one of them serves every engine.
if not TYPE_CHECKING and sqlite3.sqlite_version_info < _OLDEST:
    with suppress(ImportError):
        sqlite3 = import_module("pysqlite3.dbapi2")


class LedgerFile:
    """What all of a process's connections to one file share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.turn = threading.Lock()  # SQLite's own waiters poll, so that newcomers can starve them
        self.damage = ""
        self._inode: int | None = None

    def require_sound(self) -> None:
        """SQLite would go on writing to a file that has been deleted, and to the sound tables of a damaged one."""
        try:
            inode = self.path.stat().st_ino
        except FileNotFoundError:
            inode = None
        if self._inode not in (None, inode):
            self.damage = "its file was deleted or replaced"
        if self.damage:
            raise sqlite3.DatabaseError(self.damage)
        self._inode = inode


_files: dict[str, LedgerFile] = {}


@contextmanager
def shared_file(path: str) -> Iterator[None]:
    """Engines on this file are made inside the block."""
    if sqlite3.sqlite_version_info < _OLDEST:
        raise InputError(
            f"The ledger needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. Install a pysqlite3 "
            "that has a later one, or give a PostgreSQL URL under `database` in the node file."
        )
    file = LedgerFile(Path(path))
    is_first = _files.setdefault(path, file) is file
    try:
        yield
    finally:
        if is_first:
            del _files[path]


def is_damage(error: BaseException | None) -> bool:
    """The driver has a subclass for every other error."""
    return type(error) is sqlite3.DatabaseError


def found_damage(engine: Engine) -> str:
    """What any connection of this process has found wrong with the file. Empty if nothing, and on PostgreSQL."""
    return engine.dialect.file.damage if isinstance(engine.dialect, LedgerDialect) else ""


class _Connection(sqlite3.Connection):
    file: LedgerFile
    _has_turn = False

    def prepare(self, statement: str) -> None:
        """A writer holds the turn from its first write to the end of its transaction."""
        if not (self._has_turn or statement.lstrip()[:6].upper() in ("SELECT", "PRAGMA")):
            self._has_turn = self.file.turn.acquire(timeout=WAIT_SECONDS)
            if not self._has_turn:
                raise sqlite3.OperationalError("database is locked")
        self.file.require_sound()

    def commit(self) -> None:
        super().commit()  # a rollback follows if it fails
        self._pass_turn()

    def rollback(self) -> None:
        super().rollback()  # the connection is closed if it fails
        self._pass_turn()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._pass_turn()

    def _pass_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self.file.turn.release()


class LedgerDialect(SQLiteDialect_pysqlite):
    supports_statement_cache = True
    file: LedgerFile

    @classmethod
    def import_dbapi(cls) -> Any:
        return sqlite3

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        assert isinstance(engine.dialect, cls)
        file = engine.dialect.file = _files[str(engine.url.database)]

        @event.listens_for(engine, "handle_error")
        def note_damage(context: ExceptionContext) -> None:
            if is_damage(context.original_exception):
                file.damage = str(context.original_exception)

    def connect(self, *arguments: Any, **keywords: Any) -> Any:
        self.file.require_sound()
        keywords.update(factory=_Connection, timeout=WAIT_SECONDS)
        connection = sqlite3.connect(*arguments, **keywords)
        connection.file = self.file
        return connection

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        cursor.connection.prepare(statement)
        cursor.execute(statement, parameters)

    def do_executemany(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        cursor.connection.prepare(statement)
        cursor.executemany(statement, parameters)


registry.register(DRIVER.replace("+", "."), __name__, LedgerDialect.__name__)
