"""Open the ledger's database, on SQLite or PostgreSQL, and bring it to the current format."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.exc import DatabaseError

from monai_conformal.errors import InputError, refuse_newer
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.ledger import Ledger
from monai_conformal.node.spool import Spool

_SETUP_LOCK = 0x6D6F6E6169
# A server that stops answering must fail a request before its sender gives up. The URL may say otherwise.
_PATIENCE = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10", "keepalives_interval": "5"}


def database_url(config: NodeConfig) -> URL:
    if config.database is None:
        return URL.create("sqlite", database=str(Spool(config.storage).database))
    url = make_url(config.database.get_secret_value())
    return url.set(drivername="postgresql+psycopg", query={**_PATIENCE, **url.query})


@contextmanager
def open_database(url: URL) -> Iterator[Engine]:
    with _engine(url) as engine:
        upgrade(engine)
        yield engine


@contextmanager
def open_ledger(config: NodeConfig) -> Iterator[Ledger]:
    """For commands beside a node, running or not. It takes no lock and creates nothing."""
    spool = Spool(config.storage)
    absent = "Give the node file of a node that has run, with --config."
    if config.database is None:
        spool.require_unshared()
        if not spool.database.exists():
            raise InputError(f"There is no ledger in {spool.root}. {absent}")
    with _engine(database_url(config)) as engine:
        with _explained(engine), engine.connect() as connection:
            version = _checked_version(connection)
        if version is None:
            raise InputError(f"There is no ledger in the database {engine.url.database}. {absent}")
        if version < _newest_version():
            raise InputError(
                f"The ledger {engine.url.database} has the older format version {version}. Start the node with this "
                "release, which upgrades it."
            )
        yield Ledger(engine)


def try_database(config: NodeConfig) -> None:
    """Log in, and change nothing."""
    with _engine(database_url(config)) as engine, _explained(engine):
        engine.connect().close()


def upgrade(engine: Engine) -> None:
    config = _migrations()
    with _explained(engine), alone(engine) as connection:
        _checked_version(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


@contextmanager
def alone(engine: Engine) -> Iterator[Connection]:
    """A transaction for which other processes that are setting up wait."""
    with engine.begin() as connection:
        if engine.name == "sqlite":  # its driver would commit table by table, and a kill would leave half of them
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(select(func.pg_advisory_xact_lock(_SETUP_LOCK)))
        yield connection


@contextmanager
def _engine(url: URL) -> Iterator[Engine]:
    on_sqlite = url.drivername == "sqlite"
    engine = create_engine(url, hide_parameters=True, max_overflow=-1, pool_pre_ping=not on_sqlite)
    event.listen(engine, "connect", _prepare_sqlite if on_sqlite else _prepare_postgresql)
    try:
        yield engine
    finally:
        engine.dispose()


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _prepare_postgresql(connection: DBAPIConnection, _: object) -> None:
    """A process that freezes inside a transaction must not keep its rows locked."""
    connection.cursor().execute("SET idle_in_transaction_session_timeout = '20s'")
    connection.commit()


def _checked_version(connection: Connection) -> int | None:
    """Migrations are named by the format version that they lead to. None without a ledger."""
    revision = MigrationContext.configure(connection).get_current_revision()
    name = f"The ledger {connection.engine.url.database}"
    if revision and not revision.isdecimal():
        raise InputError(f"{name} has another program's tables. Give the node a database of its own.")
    version = int(revision) if revision else None
    refuse_newer(name, version, _newest_version())
    return version


def _newest_version() -> int:
    return int(ScriptDirectory.from_config(_migrations()).get_current_head() or 0)


def _migrations() -> Config:
    config = Config()
    config.set_main_option("script_location", "monai_conformal.node:migrations")
    return config


@contextmanager
def _explained(engine: Engine) -> Iterator[None]:
    name = f"The ledger {engine.url.database}"
    try:
        yield
    except DatabaseError as error:
        cause = str(error.orig).partition("\n")[0]
        cure = "Restore it, or give another storage" if engine.name == "sqlite" else "Check database in the node file"
        raise InputError(f"{name} can't be opened: {cause}. {cure}.") from None
