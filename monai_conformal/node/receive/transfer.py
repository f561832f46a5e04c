"""One object as it arrives. It is written straight to disk, within the limits on its size."""

import io
import math
import os
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_partial
from pydicom.uid import UID
from pynetdicom.association import Association
from pynetdicom.dimse_messages import C_STORE_RQ, DIMSEMessage

from monai_conformal.dicom.header import peek_header, read_header, text_of
from monai_conformal.errors import InputError
from monai_conformal.node.config import Limits
from monai_conformal.node.receive.encoding import file_start
from monai_conformal.node.receive.intake import LONGEST_UID
from monai_conformal.node.store.spool import PARTIAL

_HEADER_BYTES = 2**24  # by then, the header of a large object has come
_BYTES_IN_MEMORY = 2**20  # of its start, which tell whose an object was when the disk did not take it
_IDENTITY_END = 0x00200032
_CHUNK = 2**20
_PIXEL_GROUP_START = 0x7FE00008
_WRITE_OUT_BYTES = 2**21


class Transfer(io.BytesIO):
    """Stands in for pynetdicom's buffer. After a fault it discards the rest, so that the sender can get a status.

    A deflated object is written inflated: the size limit then holds for it too, and no reader inflates it in memory.
    """

    def __init__(self, association: Association, message: DIMSEMessage, folder: Path, limits: Limits) -> None:
        self.path: Path | None = None
        self.refusal: str | None = None
        self.failure: OSError | None = None
        self.sound_header: Dataset | None = None  # once it is finished, unless it is damaged or refused
        self._association, self._message, self._folder, self._limits = association, message, folder, limits
        self._file: IO[bytes] | None = None
        self._inflater: Any = None
        self._size = self._written_out = 0
        self._start = bytearray()
        self.began = time.monotonic()

    @property
    def uid(self) -> str:
        """The instance that the request names, fit for the ledger."""
        return ascii(text_of(self._message.command_set, "AffectedSOPInstanceUID"))[1:-1][:LONGEST_UID]

    def header(self) -> Dataset | None:
        """Enough of it to tell the study and the series. None until that much has come."""
        try:
            syntax, start = self._syntax(), bytes(self._start)
            if syntax == uid.DeflatedExplicitVRLittleEndian:
                start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(start, _CHUNK)
            stream = io.BytesIO(start)
            is_implicit, is_big = syntax == uid.ImplicitVRLittleEndian, syntax == uid.ExplicitVRBigEndian
            header = read_dataset(stream, is_implicit, not is_big, stop_when=lambda tag, *_: tag > _IDENTITY_END)
        except Exception:  # pydicom raises all kinds for a header that is cut short
            return None
        return header if stream.tell() < len(start) else None  # else its last value may be cut short

    def write(self, data: Any) -> int:
        if len(self._start) < _BYTES_IN_MEMORY:
            self._start += data[: _BYTES_IN_MEMORY - len(self._start)]
        if not (self.refusal or self.failure):
            try:
                self._file = self._file or self._begin()
                self._take(self._file, data)
            except zlib.error:
                self.refusal = "its deflated data is damaged."
            except OSError as error:
                self.failure = error
                self.discard()
        return len(data)

    def finish(self) -> Path:
        """Closes and returns the file. A refused object's file is cut off before its pixels."""
        if self.failure:
            raise self.failure
        self._file = self._file or self._begin()
        if not self._file.closed:
            self._write_out(self._file)
        self._file.close()
        path = Path(self._file.name)
        if self._inflater and not self._inflater.eof:
            self.refusal = self.refusal or "its deflated data is cut short."
        header = None
        if not self.refusal:
            with suppress(InputError):
                header = read_header(path)
            self._check_pixels(header or peek_header(path))
        if self.refusal:
            _drop_pixels(path)
        else:
            self.sound_header = header
        return path

    def break_off(self) -> Path | None:
        """What came of an unanswered object, up to where its pixels would begin."""
        if self.failure or not self._file:
            return None
        self.refusal = self.refusal or "its transfer broke off."
        return self.finish()

    def discard(self) -> None:
        if self._file:
            with suppress(OSError):  # closing writes, which a full disk refuses again
                self._file.close()
        if self.path:
            self.path.unlink(missing_ok=True)

    def _syntax(self) -> UID:
        return self._association._accepted_cx[self._message.context_id or 0].transfer_syntax[0]

    def _begin(self) -> IO[bytes]:
        if not isinstance(self._message, C_STORE_RQ):
            raise ValueError("a data set outside a C-STORE request")
        syntax = self._syntax()
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            syntax, self._inflater = uid.ExplicitVRLittleEndian, zlib.decompressobj(-zlib.MAX_WBITS)
        command = self._message.command_set
        start = file_start(command.AffectedSOPClassUID, command.AffectedSOPInstanceUID, syntax)
        file: Any = tempfile.NamedTemporaryFile("wb", suffix=PARTIAL, dir=self._folder, delete=False)  # noqa: SIM115
        self._file, self.path = file, Path(file.name)
        file.write(start)
        return cast(IO[bytes], file)

    def _take(self, file: IO[bytes], data: bytes) -> None:
        if not self._inflater:
            self._append(file, data)
        while self._inflater and not (self._inflater.eof or self.refusal):
            if not (plain := self._inflater.decompress(data, _CHUNK)):
                break
            self._append(file, plain)
            data = self._inflater.unconsumed_tail

    def _append(self, file: IO[bytes], data: bytes) -> None:
        file.write(data)
        file.flush()
        before, self._size = self._size, self._size + len(data)
        if self._size > self._limits.object_megabytes * 1e6:
            self.refusal = f"is over {self._limits.object_megabytes:g} MB (limits.object_megabytes)."
        elif before < _HEADER_BYTES <= self._size:
            self._check_pixels(peek_header(Path(file.name)))
        if self._size - self._written_out >= _WRITE_OUT_BYTES:
            self._write_out(file)

    def _write_out(self, file: IO[bytes]) -> None:
        """On this advice Linux starts to write, so the disk works while we do, and the sync has little left."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), self._written_out, 0, os.POSIX_FADV_DONTNEED)
        self._written_out = self._size

    def _check_pixels(self, header: Dataset) -> None:
        if _declared_pixels(header) > self._limits.megapixels * 1e6:
            self.refusal = f"has over {self._limits.megapixels:g} million pixels (limits.megapixels)."


def _declared_pixels(header: Dataset) -> int:
    counts = (text_of(header, key).lstrip("+")[:20] for key in ("Rows", "Columns", "NumberOfFrames"))
    return math.prod(max(1, int(count)) for count in counts if count.isdecimal())


def _drop_pixels(path: Path) -> None:
    with path.open("r+b") as file:
        end = file.truncate(min(_HEADER_BYTES, path.stat().st_size))
        with suppress(Exception):  # pydicom raises all kinds for a header that is cut short
            header = read_partial(file, lambda tag, vr, length: tag >= _PIXEL_GROUP_START)
            end = min(end, file.tell() + (8 if header.original_encoding[0] else 12))
        file.truncate(end)
