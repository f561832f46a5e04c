"""The folder that `fetch` fills. A study is gathered beside it, and moves in only once it is whole.

Files are stored as they arrive. Compressed images stay compressed unless the PACS converts them.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from monai_conformal.dicom.header import is_ours, peek_header, text_of
from monai_conformal.dicom.history import HISTORY_FILE, PLAN_FILE, STUDIES_FILE, hashed_name
from monai_conformal.errors import InputError, listed
from monai_conformal.files import PRIVATE_FILE, PRIVATE_FOLDER, write_text
from monai_conformal.pacs.archive import Archive, Study, find_studies
from monai_conformal.pacs.cohort import Cohort, Request
from monai_conformal.pacs.dimse import PeerRefusedError
from monai_conformal.tables.table import write_table

_COLUMNS = (
    "study_uid",
    "accession",
    "patient_id",
    "issuer",
    "date",
    "modalities",
    "status",
    "files",
    "folder",
    "reason",
)


@dataclass(frozen=True)
class _Plan:
    source: str
    request: Request
    cohort: Cohort


class NotAskedForError(Exception):
    """Its sender is told to try later, since the object may be meant for the node."""


class Download:
    """`staging` is outside the folder: `infer` reads all that is in it, and a kill leaves no time to clean up."""

    def __init__(self, folder: Path, staging: Path) -> None:
        self.folder, self.incoming = folder, staging / "incoming"
        self._gathered = staging / "study"
        self._lock = threading.Lock()  # C-MOVE's objects come in other threads
        self._wanted: str | None = None
        self._came: set[str] = set()
        self._fault: OSError | None = None

    def earlier_cohort(self, source: str, request: Request) -> Cohort | None:
        """The cohort of the run to continue. It is not sampled again, since the PACS may hold other studies by now."""
        path = self.folder / PLAN_FILE
        if not path.exists():
            held = self.folder.iterdir() if self.folder.exists() else ()
            if any(one.name != HISTORY_FILE and one.suffix != ".partial" for one in held):
                raise InputError(f"{self.folder} holds other files. Give --out a new or empty folder.")
            return None
        try:
            plan = TypeAdapter(_Plan).validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(f"{path} is damaged. Give --out a new folder.") from None
        names = [one.name for one in fields(Request) if getattr(request, one.name) != getattr(plan.request, one.name)]
        if differing := names + ["from"] * (plan.source != source):
            flags = listed(f"--{name.replace('modalities', 'modality')}" for name in differing)
            raise InputError(f"{self.folder} was fetched with another {flags}. Give the same options, or a new folder.")
        return plan.cohort

    def begin(self, source: str, request: Request, cohort: Cohort, history: str) -> None:
        self.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_text(self.folder / HISTORY_FILE, history)
        write_text(self.folder / PLAN_FILE, TypeAdapter(_Plan).dump_json(_Plan(source, request, cohort)).decode())

    def has(self, study: Study) -> bool:
        return (self.folder / hashed_name(study.uid)).is_dir()

    def fetch(self, archive: Archive, study: Study) -> None:
        shutil.rmtree(self._gathered, ignore_errors=True)
        self._gathered.mkdir(PRIVATE_FOLDER)
        self._wanted, self._came = study.uid, set()
        try:
            archive.retrieve(study.uid)
        except NotAskedForError:
            raise PeerRefusedError("it sent a file that is not of this study") from None
        finally:
            with self._lock:
                self._wanted = None
            if self._fault:  # such as a full disk, which the PACS would be blamed for
                raise self._fault
        came, expected = len(self._came), study.objects
        if came < expected:  # some may have been deleted since
            now = map(Study.of, find_studies(archive, StudyInstanceUID=study.uid).rows)
            expected = max((one.objects for one in now if one.uid == study.uid), default=expected)
        if came < expected or not came:
            raise PeerRefusedError(f"it sent {came} of the study's {expected or 'listed'} objects")
        self._gathered.rename(self.folder / hashed_name(study.uid))

    def keep_bytes(self, content: bytes) -> None:
        file = self.incoming / secrets.token_hex(8)
        try:
            with self._noting_faults():
                file.write_bytes(content)
            self.keep(file)
        finally:
            file.unlink(missing_ok=True)

    def keep(self, received: Path, caller: str = "", broken_off: bool = False) -> None:
        """Take a file of the study that is being fetched. Our own reports are counted and dropped."""
        if broken_off:
            return
        header = peek_header(received)
        instance = text_of(header, "SOPInstanceUID")
        with self._lock, self._noting_faults():
            if not instance or text_of(header, "StudyInstanceUID") != self._wanted:
                raise NotAskedForError
            name = hashed_name(f"{text_of(header, 'SeriesInstanceUID')} {instance}")
            if not is_ours(header):
                received.chmod(PRIVATE_FILE)
                with received.open("r+b") as file:
                    os.fsync(file.fileno())
                received.replace(self._gathered / f"{name}.dcm")
            self._came.add(name)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fault = error
            raise

    def write_table(self, cohort: Cohort, failures: Mapping[str, str]) -> None:
        def row(study: Study) -> tuple[object, ...]:
            listing = (study.uid, study.accession, study.patient_id, study.issuer, str(study.day or ""))
            own = self.folder / hashed_name(study.uid)
            if self.has(study):
                fate = ("fetched", len(list(own.iterdir())), own.name, "")
            else:
                fate = ("failed" if study.uid in failures else "waiting", 0, "", failures.get(study.uid, ""))
            return (*listing, "|".join(study.modalities), *fate)

        rows = [row(study) for studies in cohort.patients for study in studies]
        rows += [("", number, "", "", "", "", "not found", 0, "", why) for number, why in cohort.unmatched.items()]
        write_table(self.folder / STUDIES_FILE, _COLUMNS, rows)


@contextmanager
def open_download(folder: Path) -> Iterator[Download]:
    real = folder.resolve()
    if real.exists() and not real.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    real.parent.mkdir(parents=True, exist_ok=True)
    if real.is_mount() or not os.access(real.parent, os.W_OK):
        raise InputError(
            f"fetch needs a temporary folder beside {folder}, on the same file system, and can't create one there. "
            "Give --out a new folder inside one that you may write to."
        )
    staging = real.with_name(f".{real.name}.partial")
    staging.mkdir(PRIVATE_FOLDER, exist_ok=True)
    try:
        lock = FileLock(staging / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another fetch is writing to {folder}. Wait until it has ended.") from None
    with lock:
        try:
            download = Download(folder, staging)
            download.incoming.mkdir(PRIVATE_FOLDER, exist_ok=True)
            yield download
        finally:
            shutil.rmtree(staging, ignore_errors=True)
