"""Open the ledger's database, on SQLite or PostgreSQL, and bring it to the current format."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.exc import DatabaseError

from monai_conformal.errors import InputError


@contextmanager
def open_database(url: URL) -> Iterator[Engine]:
    engine = create_engine(url, hide_parameters=True, max_overflow=-1)
    if engine.name == "sqlite":
        event.listen(engine, "connect", _prepare_sqlite)
    try:
        upgrade(engine)
        yield engine
    finally:
        engine.dispose()


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def upgrade(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", "monai_conformal.node:migrations")
    name = f"The ledger {engine.url.database}"
    try:
        with engine.begin() as connection:
            if engine.name == "sqlite":  # its driver would commit table by table, and a kill would leave half of them
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except CommandError:
        raise InputError(f"{name} was written by a newer monai-conformal. Upgrade this one.") from None
    except DatabaseError as error:
        raise InputError(f"{name} can't be opened: {error.orig}. Restore it, or give another storage.") from None
