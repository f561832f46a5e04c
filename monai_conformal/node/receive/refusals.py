"""Refusals that the ledger could not take, kept in a file so that they outlast the listener.

The file's space is reserved at the start, since the disk is likely to be full when it is needed.
"""

import json
import logging
import os
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import asdict

from sqlalchemy import Engine

from monai_conformal.node.store.completeness import MissingObject
from monai_conformal.node.store.ledger import Ledger
from monai_conformal.node.store.spool import Spool

log = logging.getLogger(__name__)

_SUFFIX = ".refusals"
_RESERVED_BYTES = 2**20  # for about 3,000


class RefusalFile:
    def __init__(self, ledger: Ledger, spool: Spool, process: str) -> None:
        self._ledger, self._path = ledger, spool.database.with_name(f"{process}{_SUFFIX}")
        self._lock = threading.Lock()
        self._written: list[MissingObject] | None = None

    def update(self) -> None:
        """Writes the refusals that the ledger still lacks. The first call reserves the disk space."""
        with self._lock:
            refusals = [change for change in self._ledger.backlog() if isinstance(change, MissingObject)]
            if refusals == self._written:
                return
            self._written = refusals
            lines = "".join(f"{json.dumps(asdict(refusal))}\n" for refusal in refusals).encode()
            try:
                with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:  # keeps its room
                    file.write(lines.ljust(_RESERVED_BYTES))
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                log.error("The list of refused objects can't be saved to disk: %s", error.strerror)


def enter_refusals(engine: Engine, spool: Spool, living: Callable[[], Container[str]]) -> None:
    """Enters the refusals that dead listeners left in their files. Entering one twice does no harm."""
    files = list(spool.database.parent.glob(f"*{_SUFFIX}"))  # listed first, so that one who starts now is spared
    spared = living() if files else ()
    for file in (file for file in files if file.stem not in spared):
        with suppress(FileNotFoundError):  # another process may be at it too
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError), engine.begin() as connection:  # padding, or torn by a kill
                    MissingObject(**json.loads(line)).write(connection)
            file.unlink()
