"""The node's storage folder. File names are hashes, so that no sender chooses one."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monai_conformal.errors import InputError

PARTIAL = ".partial"
_OWNER_ONLY = 0o700


class Spool:
    """The ledger holds paths relative to `root`, so the folder can be moved."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.incoming = self.root / "incoming"
        self.database = self.root / "ledger" / "ledger.sqlite"
        self.mark = self.database.with_name("postgresql")  # names the database that a shared storage belongs to

    def prepare(self) -> None:
        with self._explained():
            self.root.mkdir(parents=True, exist_ok=True)
            if not any(self.root.iterdir()):  # a folder that holds other things is not ours to close
                self.root.chmod(_OWNER_ONLY)
            for folder in (self.incoming, self.database.parent, self.root / "images", self.root / "reports"):
                folder.mkdir(exist_ok=True)
                folder.chmod(_OWNER_ONLY)
            _sync([self.root])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folders and keep other nodes out, as SQLite needs."""
        lock = FileLock(self.database.with_name("lock"), blocking=False, thread_local=False)
        self.prepare()
        with self._explained():
            self.require_unshared()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def require_unshared(self) -> None:
        if self.mark.exists():
            raise InputError(
                f"The storage {self.root} belongs to a PostgreSQL database. "
                "Give its URL under `database` in the node file, or give another storage."
            )

    def write_mark(self, ledger_id: str) -> None:
        partial = self.mark.with_suffix(PARTIAL)
        partial.write_text(ledger_id)
        _sync([partial])
        partial.replace(self.mark)
        _sync([self.mark.parent])

    def incoming_of(self, process: str) -> Path:
        """Each listener receives into a folder of its own."""
        folder = self.incoming / f"{process}{PARTIAL}"
        folder.mkdir(_OWNER_ONLY, exist_ok=True)
        return folder

    def clear_incoming(self, living: Callable[[], Container[str]]) -> None:
        """Drop what dead listeners had half received."""
        folders = list(self.incoming.glob(f"*{PARTIAL}/"))  # listed first, so that one who starts now is spared
        spared = living()
        for folder in folders:
            if folder.stem not in spared:
                shutil.rmtree(folder, ignore_errors=True)  # another process may be at it too

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise InputError(f"Another node is using {self.root}. Stop it, or give this one its own storage.") from None
        except OSError as error:
            raise InputError(
                f"The storage {self.root} can't be used: {error.strerror}. Give a folder that you may write to."
            ) from None

    def image_path(self, study_uid: str, image_uid: str, series_uid: str = "") -> Path:
        """With `series_uid`, the place for an image whose UID is taken by one of another series."""
        name = _digest(image_uid) + (f"-{_digest(series_uid)}" if series_uid else "")
        return self.root / "images" / _digest(study_uid) / f"{name}.dcm"

    def find_image(self, study_uid: str, image_uid: str, series_uid: str) -> Path:
        apart = self.image_path(study_uid, image_uid, series_uid)
        return apart if apart.exists() else self.image_path(study_uid, image_uid)

    def keep_image(self, received: Path, path: Path, overwrite: bool = True) -> str:
        """Put a received file in its place, where it survives a power cut. Without `overwrite`, that must be free."""
        path.parent.mkdir(_OWNER_ONLY, exist_ok=True)
        _sync([received])
        if overwrite:
            received.replace(path)
        else:
            path.hardlink_to(received)
        _sync(path.parents[:2])
        return self.relative(path)

    def new_report_folder(self, study: int, revision: int) -> Path:
        """Makes a new folder for each try, so that a repeated try can't touch files that may have been sent."""
        parent = self.root / "reports" / f"study-{study}"
        parent.mkdir(_OWNER_ONLY, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{revision}-", dir=parent))

    def keep_report(self, folder: Path, files: dict[str, Path]) -> dict[str, str]:
        _sync([*files.values(), folder, *folder.parents[:2]])
        return {kind: self.relative(path) for kind, path in files.items()}

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def _digest(uid: str) -> str:
    return hashlib.sha256(uid.encode()).hexdigest()[:32]


def _sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
