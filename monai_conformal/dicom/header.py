"""Find DICOM files and read them and their values, telling a damaged one from a file that is something else."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, Sequence, dcmread, uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.filereader import read_dataset, read_partial
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, TEXT_VR_DELIMS

from monai_conformal.errors import InputError

MAX_INFLATED_BYTES = 2**30

_DEFERRED_BYTES = 2**20  # a longer value in a header stays on disk until it is used
_PIXEL_TAGS = {0x7FE00008, 0x7FE00009, 0x7FE00010}
_BEFORE_PIXELS = 0x7FDFFFFF
_SERIES_UID = 0x0020000E
_UNDEFINED_LENGTH = 0xFFFFFFFF
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_MACOS_SIDECAR = b"\x00\x05\x16\x07"
_SYNTAX_OF_ENCODING: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

_tag = lru_cache(maxsize=1024)(Tag)  # Tag first tries a keyword as a number, which takes longer than reading the value

MANUFACTURER = "monai-conformal"
MODEL_NAME = "monai-conformal"


class NotDicomError(InputError):
    """A file that is plainly something else."""


class UnreadableError(InputError):
    """A damaged file, or one whose pixels can't be used."""


class FolderError(InputError):
    """A path that can't be opened while `root` is searched."""

    path = root = Path()


def find_files(folder: Path | str) -> list[Path]:
    """Every file under a folder, sorted, whatever its name ends in. Links are followed, each folder once.

    Our own staging folders are left out, since what is in them is not whole.
    """

    def refuse(error: OSError) -> None:
        path = Path(error.filename)
        refusal = FolderError(f"{path}: {error.strerror}. Give a folder of DICOM files that you may read.")
        refusal.path, refusal.root = path, Path(folder)
        raise refusal from None

    found: list[Path] = []
    seen: set[Path] = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not (name.startswith(".") and name.endswith(".partial")))
        paths = (Path(parent, name) for name in names)
        try:
            # A broken link is kept, so that it is reported; a pipe would block its reader.
            found += [path for path in paths if path.is_file() or not path.exists()]
        except OSError as error:  # a folder that may be listed but not entered
            refuse(error)
    return sorted(found)


def read_header(path: Path | str) -> Dataset:
    """All that comes before the pixel data, which is checked for its length but not read."""
    with _opened(Path(path)) as file:
        pixel_elements = []

        def at_pixels(tag: BaseTag, vr: str | None, length: int) -> bool:
            if tag in _PIXEL_TAGS:
                pixel_elements.append((vr, length))
            return tag in _PIXEL_TAGS

        header = _with_syntax(read_partial(file, at_pixels, _DEFERRED_BYTES, force=True))
        kind = sop_class(header)
        if not kind or ("SOPInstanceUID" not in header and kind != uid.MediaStorageDirectoryStorage):
            raise UnreadableError(f"{path}: lacks its SOP Class or Instance UID, so it is damaged. Export it again.")
        if not pixel_elements and "Image Storage" not in kind.name:
            return header
        if not pixel_elements or _ends_early(file, header, *pixel_elements[-1]):
            raise UnreadableError(f"{path}: the pixel data is missing or cut short. Copy or export the file again.")
        for keyword in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "Rows", "Columns"):
            if not header.get(keyword):
                raise UnreadableError(f"{path}: has no {keyword}. Export it again, keeping that attribute.")
        return header


def is_sound(file: Path) -> bool:
    try:
        read_header(file)
    except InputError:
        return False
    return True


def read_file(path: Path | str) -> Dataset:
    """The header with the pixel data."""
    with _opened(Path(path)) as file:
        return _with_syntax(dcmread(file, force=True))


def peek_header(path: Path | str) -> Dataset:
    """As much of a header as can be read, unchecked. That of a damaged file may still tell its study."""
    for last in (_BEFORE_PIXELS, _SERIES_UID):
        with suppress(InputError), _opened(Path(path)) as file:
            return read_partial(file, partial(_is_past, last), _DEFERRED_BYTES, force=True)
    return Dataset()


def _is_past(last: int, tag: BaseTag, vr: str | None, length: int) -> bool:
    return int(tag) > last


def sop_class(header: Dataset) -> uid.UID:
    """The kind of object. A DICOMDIR names it only in its file meta."""
    meta = getattr(header, "file_meta", {})
    return uid.UID(str(header.get("SOPClassUID") or meta.get("MediaStorageSOPClassUID") or ""))


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            start = file.read(132)
            if start[128:] == b"DICM":
                _check_inflated_size(file, path)
            elif not (start[:2] in _FIRST_GROUPS and len(start) == 132 and 0 in start[2:4]):
                if path.suffix.lower() in (".dcm", ".dicom") and not start.startswith(_MACOS_SIDECAR):
                    raise UnreadableError(f"{path}: is {'not DICOM' if start else 'empty'}. Copy or export it again.")
                raise NotDicomError(f"{path}: is not a DICOM file.")
            file.seek(0)
            yield file
    except InputError:
        raise
    except Exception as error:  # pydicom raises all kinds, and its messages may quote the patient's data
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
        raise UnreadableError(f"{path}: is damaged or cut short. Copy or export it again.") from None


def _check_inflated_size(file: BinaryIO, path: Path) -> None:
    """pydicom inflates a deflated file whole, even for its header."""
    meta = read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := file.read(2**14)):
        size += len(inflater.decompress(chunk))
        if size > MAX_INFLATED_BYTES:
            raise UnreadableError(f"{path}: inflates to over {MAX_INFLATED_BYTES:,} bytes. Export a smaller image.")


def _with_syntax(dataset: Dataset) -> Dataset:
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = _SYNTAX_OF_ENCODING[dataset.original_encoding]
    return dataset


def _ends_early(file: BinaryIO, header: Dataset, vr: str | None, length: int) -> bool:
    """Whether the file, which stands at its pixel element, ends inside it."""
    if header.file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian:
        return False  # inflating it has shown that it is whole
    # By the element itself: some files are in implicit VR though their file meta says explicit, or the reverse.
    position = file.tell() + (12 if vr in EXPLICIT_VR_LENGTH_32 else 8)
    if length != _UNDEFINED_LENGTH:
        return position + length > file.seek(0, os.SEEK_END)
    file.seek(position)
    while (item := file.read(8)).startswith(b"\xfe\xff\x00\xe0"):
        file.seek(int.from_bytes(item[4:], "little"), os.SEEK_CUR)
    return len(item) < 8


def text_of(header: Dataset, name: str | int) -> str:
    """The value for a keyword or tag; "" if absent or broken. Several are joined by a backslash, as in DICOM."""
    tag = _tag(name)
    holder = getattr(header, "file_meta", header) if tag.group == 2 else header
    try:
        value = holder[tag].value
    except Exception:  # absent, or pydicom can't convert it, for which it raises all kinds
        return ""
    if isinstance(value, bytes):
        value = _decoded(value, header).split("\\")
    parts = value if isinstance(value, MultiValue | Sequence | list) else [value]
    return "\\".join(_part_text(part) for part in parts)


def _part_text(part: object) -> str:
    if isinstance(part, Dataset):
        return text_of(part, "CodeMeaning") or text_of(part, "CodeValue")
    return "" if part is None else str(part).strip(" \0")


def _decoded(value: bytes, header: Dataset) -> str:
    """An element that pydicom doesn't know comes as bytes in implicit VR: text if it reads as such, else hex."""
    encodings = convert_encodings(header.get("SpecificCharacterSet"))
    text = decode_bytes(value, encodings, TEXT_VR_DELIMS).rstrip(" \0")
    return text if "".join(text.split()).isprintable() else value.hex()


def is_ours(header: Dataset) -> bool:
    return (text_of(header, "Manufacturer"), text_of(header, "ManufacturerModelName")) == (MANUFACTURER, MODEL_NAME)
