"""Open the ledger's database, on SQLite or PostgreSQL, and bring it to the current format."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from uuid import uuid4

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import (
    JSON,
    URL,
    Connection,
    Engine,
    LargeBinary,
    MetaData,
    cast,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.exc import DatabaseError

from monai_conformal.errors import InputError, refuse_newer
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.schema import calibrations, metadata, storage, studies
from monai_conformal.node.store.spool import Spool
from monai_conformal.node.store.sqlite import DRIVER, is_damage, shared_file

_SETUP_LOCK = 0x6D6F6E6169
# A server that stops answering must fail a request before its sender gives up. The URL may say otherwise.
_PATIENCE = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10", "keepalives_interval": "5"}
# PostgreSQL turns away its 101st connection by default, so a process's senders wait for one of these.
_POOL = {"pool_size": 5, "max_overflow": 15, "pool_timeout": 300, "pool_pre_ping": True}
_RECOVER = (
    "Restore the ledger from a backup if you have one. In either case, then run `monai-conformal recover`, which "
    "enters the stored images and reports into the ledger."
)


class DamagedLedgerError(InputError):
    def __init__(self, engine: Engine, cause: str) -> None:
        super().__init__(f"The ledger {engine.url.database} is damaged and can't be opened: {cause}. {_RECOVER}")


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
    absent = _RECOVER if _holds_studies(spool) else "Give the node file of a node that has run, with --config."
    if config.database is None:
        spool.require_unshared()
        if not _has_content(spool.database):
            raise InputError(f"There is no ledger in {spool.root}. {absent}")
    with _engine(database_url(config)) as engine, _explained(engine):
        with engine.connect() as connection:
            version = _checked_version(connection)
        if version is None:
            raise InputError(f"There is no ledger in the database {engine.url.database}. {absent}")
        if version < _newest_version():
            raise InputError(
                f"The ledger {engine.url.database} has the older format version {version}. Start the node with this "
                "release, which upgrades it."
            )
        yield Ledger(engine)


def check_ledger(config: NodeConfig) -> None:
    """Refuse a ledger that is damaged, or that has lost studies which the storage holds. It changes nothing."""
    spool = Spool(config.storage)
    if config.database is None:
        spool.require_unshared()
    elif spool.database.exists():
        return  # pairing them is refused
    # The storage is read first, since a running node enters a study before it makes its folder.
    holds_studies, last_folder = _holds_studies(spool), max(report_folders(spool), default=0)
    last = last_study(config)
    if holds_studies and (last is None or last < last_folder):
        ledger = f"its ledger {spool.database}"
        if config.database:
            ledger = f"the ledger in the database {database_url(config).database}"
        state = "is empty or gone" if last is None else "is older than some of them"
        typo = " Check `database` in the node file." if config.database else ""
        raise InputError(f"The storage {spool.root} holds studies, but {ledger} {state}.{typo} {_RECOVER}")


def report_folders(spool: Spool) -> dict[int, Path]:
    """Each study's folder of reports, by the study's number in the ledger."""
    numbered = {folder.name.removeprefix("study-"): folder for folder in spool.root.glob("reports/study-*/")}
    return {int(number): folder for number, folder in numbered.items() if number.isdecimal()}


def image_files(spool: Spool) -> Iterator[Path]:
    digest = "[0-9a-f]" * 32
    return spool.root.glob(f"images/{digest}/*.dcm")


def _holds_studies(spool: Spool) -> bool:
    return any(image_files(spool)) or bool(report_folders(spool))


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def last_study(config: NodeConfig) -> int | None:
    """Checks the ledger for damage, and returns its highest study number, or None if there is no ledger."""
    if config.database is None and not _has_content(Spool(config.storage).database):
        return None
    with _engine(database_url(config)) as engine, _explained(engine), engine.connect() as connection:
        if _checked_version(connection) is None:
            return None
        if engine.name == "sqlite":
            _check_pages(connection)
        return connection.scalar(select(func.max(studies.c.id))) or 0


def _check_pages(connection: Connection) -> None:
    if connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() != "ok":
        raise DamagedLedgerError(connection.engine, "a page fails SQLite's check")
    # That check can't tell when the last page of a long value is zeroed. But JSON holds no zero byte.
    stored = MetaData()  # its format may be an older one
    stored.reflect(connection, only=lambda name, _: name in metadata.tables)
    for table in stored.tables.values():
        for column in table.c:
            is_json_text = table.name == calibrations.name and column.name in ("content", "gate")
            if is_json_text or isinstance(column.type, JSON):
                zeroed = select(1).select_from(table).where(func.instr(cast(column, LargeBinary), b"\0") > 0)
                if connection.scalar(zeroed.limit(1)):
                    raise DamagedLedgerError(connection.engine, f"a value in its table {table.name} is zeroed")


def upgrade(engine: Engine) -> None:
    with _explained(engine), alone(engine) as connection:
        _migrate(connection)


@contextmanager
def rebuilding(config: NodeConfig) -> Iterator[Connection]:
    """One transaction that also makes the tables, so that a kill leaves no ledger that merely looks whole."""
    with _engine(database_url(config)) as engine, _explained(engine), alone(engine) as connection:
        if engine.name != "sqlite":  # files are read meanwhile
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        _migrate(connection)
        yield connection


def _migrate(connection: Connection) -> None:
    _checked_version(connection)
    config = _migrations()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


@contextmanager
def alone(engine: Engine) -> Iterator[Connection]:
    """A transaction that holds the setup lock, so that other starting processes wait."""
    with engine.begin() as connection:
        if engine.name == "sqlite":  # its driver would commit table by table, and a kill would leave half of them
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(select(func.pg_advisory_xact_lock(_SETUP_LOCK)))
        yield connection


@contextmanager
def _engine(url: URL) -> Iterator[Engine]:
    on_sqlite = url.get_backend_name() == "sqlite"
    with shared_file(str(url.database)) if on_sqlite else nullcontext():
        if on_sqlite:
            if not (file := Path(str(url.database))).exists():
                file.touch(0o600)  # its journal gets the same mode
            engine = create_engine(url.set(drivername=DRIVER), hide_parameters=True, max_overflow=-1)
        else:  # from a database in SQL_ASCII, the driver would otherwise give bytes for text
            engine = create_engine(url.update_query_dict({"client_encoding": "utf8"}), hide_parameters=True, **_POOL)
        event.listen(engine, "connect", _prepare_sqlite if on_sqlite else _prepare_postgresql)
        try:
            yield engine
        finally:
            engine.dispose()


def _prepare_sqlite(connection: DBAPIConnection, _: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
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
    config.set_main_option("script_location", "monai_conformal.node.store:migrations")
    return config


@contextmanager
def _explained(engine: Engine) -> Iterator[None]:
    name = f"The ledger {engine.url.database}"
    try:
        yield
    except DatabaseError as error:
        cause = str(error.orig).partition("\n")[0]
        if is_damage(error.orig):
            raise DamagedLedgerError(engine, cause) from None
        remedy = "Check its disk and permissions" if engine.name == "sqlite" else "Check `database` in the node file"
        raise InputError(f"{name} can't be opened: {cause}. {remedy}.") from None


@contextmanager
def paired_ledger(config: NodeConfig, spool: Spool) -> Iterator[Ledger]:
    with ExitStack() as parts:
        if config.database is None:
            parts.enter_context(spool.claimed())
        elif spool.database.exists():
            raise InputError(
                f"The storage {spool.root} has an SQLite ledger, whose studies PostgreSQL would not know. "
                "Let them finish without `database` in the node file, then give PostgreSQL a new storage."
            )
        engine = parts.enter_context(open_database(database_url(config)))
        if config.database is not None:
            _pair(engine, spool)
        yield Ledger(engine, config.monitoring.label_share)


def _pair(engine: Engine, spool: Spool) -> None:
    """The ledger's id is committed before the folder gets it, so that a kill in between does no harm."""
    with alone(engine) as connection:
        if connection.scalar(select(storage.c.id)) is None:
            connection.execute(storage.insert().values(id=uuid4().hex, claimed=False))
    with alone(engine) as connection:
        ledger = connection.execute(select(storage)).one()
        marked = spool.mark.exists()
        if marked and spool.mark.read_text() != ledger.id:
            raise InputError(
                f"The storage {spool.root} belongs to a database other than {engine.url.database}. "
                "Give that database under `database` in the node file, or give another storage."
            )
        if ledger.claimed and not marked:
            raise InputError(
                f"The database {engine.url.database} belongs to a storage other than {spool.root}. "
                "Mount the folder that its other processes use, or give a new database."
            )
        spool.prepare()
        if not marked:
            spool.write_mark(ledger.id)
        connection.execute(storage.update().values(claimed=True))
