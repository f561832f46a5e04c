"""A storage folder and a ledger belong together. With another partner, either would lose acknowledged studies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from uuid import uuid4

from sqlalchemy import Engine, select

from monai_conformal.errors import InputError
from monai_conformal.node.config import NodeConfig
from monai_conformal.node.database import alone, database_url, open_database
from monai_conformal.node.ledger import Ledger
from monai_conformal.node.schema import storage
from monai_conformal.node.spool import Spool


@contextmanager
def paired_ledger(config: NodeConfig, spool: Spool) -> Iterator[Ledger]:
    with ExitStack() as parts:
        if config.database is None:
            parts.enter_context(spool.claimed())
        elif spool.database.exists():
            raise InputError(
                f"The storage {spool.root} has an SQLite ledger, whose studies PostgreSQL would not know. "
                "Let them finish without database in the node file, then give PostgreSQL a new storage."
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
                f"The storage {spool.root} belongs to another database than {engine.url.database}. "
                "Name its own under database in the node file, or give another storage."
            )
        if ledger.claimed and not marked:
            raise InputError(
                f"The database {engine.url.database} belongs to another storage than {spool.root}. "
                "Mount the folder that its other processes use, or give a new database."
            )
        spool.prepare()
        if not marked:
            spool.write_mark(ledger.id)
        connection.execute(storage.update().values(claimed=True))
