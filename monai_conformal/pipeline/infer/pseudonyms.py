"""Keyed hashes in place of identifiers and file names, in a score table and in the messages about it.

A hash is `h` and the first 32 hex digits of HMAC-SHA256 over the column's name, a zero byte and the cell. An empty cell
stays empty, and `file` is first made relative to the folder. Rows are ordered by hash. The lookup table has the columns
`hash`, `column` and `original`.
"""

import hmac
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from monai_conformal.dicom.header import FolderError
from monai_conformal.errors import InputError
from monai_conformal.files import read_text
from monai_conformal.tables.table import write_table

KEY_VARIABLE = "MONAI_CONFORMAL_HASH_KEY"
HASHED_COLUMNS = ("id", "file", "study_uid", "patient_id")

_SHORTEST_KEY = 32
_STARTS = re.compile(r"(?<![^\s(\['\"])\S")
_ENDS = re.compile(r"(?![^\s:,.)\]'\"])")


@dataclass(frozen=True)
class Sharing:
    """How to make a table that can be shared. Without a file, the key is the environment's."""

    key_file: Path | None = None
    kept_columns: Sequence[str] = ()
    lookup: Path | None = None


def _read_key(file: Path | None) -> bytes:
    """Never an argument, which other users of the machine could read."""
    key = (read_text(file, 1) if file else os.environ.get(KEY_VARIABLE, "")).strip()
    if len(key) < _SHORTEST_KEY:
        raise InputError(
            f"{file or KEY_VARIABLE} holds no key of at least {_SHORTEST_KEY} characters, and with a shorter one the "
            f"hashes could be guessed. Make one with `openssl rand -hex 32`, and give --key-file or {KEY_VARIABLE}."
        )
    return os.fsencode(key)


class Pseudonyms:
    """HMAC-SHA256 of a column's name and a cell, so that one text in two columns has two hashes."""

    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self._key = _read_key(sharing.key_file)
        self.key_id = hmac.digest(self._key, b"", "sha256")[:8].hex()
        self._originals: dict[str, tuple[str, str]] = {}
        self._hidden: dict[str, tuple[str, str]] = {}

    def __call__(self, column: str, text: str) -> str:
        """An empty cell stays empty: one hash for all would make them one patient."""
        if not text:
            return ""
        digest = hmac.digest(self._key, f"{column}\0{text}".encode(), "sha256")
        name = f"h{digest[:16].hex()}"  # the letter keeps a spreadsheet from reading a number
        self._originals[name] = column, text
        return name

    def hide(self, folder: Path, files: Iterable[Path], ids: Iterable[str]) -> None:
        """Learn the names that messages may hold."""
        for file in files:
            known = "file", printable(file.relative_to(folder).as_posix())
            self._hidden |= dict.fromkeys((str(file), repr(file.name)), known)
        self._hidden |= {repr(text): ("id", text) for text in ids}

    def hide_masks(self, masks: Mapping[Path, str]) -> None:
        """Each file, with the table's cell for it."""
        self._hidden |= {str(file): ("mask", cell) for file, cell in masks.items()}

    def scrubbed(self, message: object) -> str:
        text = str(message)
        ends = [match.start() for match in _ENDS.finditer(text)][::-1]
        parts, done = [], 0
        for start in (match.start() for match in _STARTS.finditer(text)):
            if start >= done and (end := next((end for end in ends if text[start:end] in self._hidden), 0)):
                parts += [text[done:start], self(*self._hidden[text[start:end]])]
                done = end
        return "".join([*parts, text[done:]])

    @contextmanager
    def scrubbing(self) -> Iterator[None]:
        """For the warnings and the error of a block."""
        show = warnings.showwarning
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, kind, *rest, **named: show(
                kind(self.scrubbed(text)), kind, *rest, **named
            )
            try:
                yield
            except InputError as error:
                if isinstance(error, FolderError) and error.path != error.root:  # it may be named after a patient
                    self.hide(error.root, [error.path], ())
                message, lookup = self.scrubbed(error), self.sharing.lookup
                if message != str(error) and lookup and not lookup.exists():
                    self.write_lookup()  # or nobody could tell which file is meant
                raise InputError(message) from None

    def write_lookup(self) -> None:
        """The way back from every hash that was given out."""
        if self.sharing.lookup:
            rows = ([name, *original] for name, original in sorted(self._originals.items()))
            write_table(self.sharing.lookup, ["hash", "column", "original"], rows)


def printable(path: Path | str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")
