"""The rows of a CSV, TSV or xlsx file, from its header on. The header is the first row with a cell that marks it."""

import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self, TextIO
from zipfile import ZipFile

from monai_conformal.errors import InputError, listed
from monai_conformal.files import check_size, read_text
from monai_conformal.tables.workbooks import Sheet, read_sheets

MAX_MEGABYTES = 1000
MAX_XLSX_MEGABYTES = 100
MAX_INFLATION = 100
MAX_LINE_CHARACTERS = 2_000_000
_HEADER_WITHIN = 50
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 2**16, 256  # more would leave the processor's cache


class Block(NamedTuple):
    """Rows that follow each other: the first one's number in a spreadsheet, all their cells, and how many each has."""

    first: int
    cells: list[str]
    widths: list[int]

    @classmethod
    def of(cls, first: int, rows: Sequence[list[str]]) -> Self:
        return cls(first, list(chain.from_iterable(rows)), list(map(len, rows)))


Rows = Iterator[Block]  # the first is the header alone


class NoHeaderError(InputError):
    """No row has a cell that marks the header."""


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def open_rows(path: Path, marks: Sequence[str]) -> AbstractContextManager[Rows]:
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path}: {path.suffix} files can't be read. Save it as xlsx or CSV.")
    return _sheet_rows(path, marks) if is_workbook(path) else nullcontext(_text_rows(path, marks))


def _header(rows: Iterable[list[str]], marks: Sequence[str]) -> tuple[int, list[str]] | None:
    numbered = enumerate(islice(rows, _HEADER_WITHIN), start=1)
    return next((row for row in numbered if any(cell.strip().casefold() in marks for cell in row[1])), None)


def _no_header(path: Path, marks: Sequence[str]) -> NoHeaderError:
    return NoHeaderError(
        f"{path} has no column named {' or '.join(marks[:2])} in its first {_HEADER_WITHIN} rows. "
        "Give a CSV, TSV or xlsx table with a header row, and name the column that identifies each case 'id'."
    )


def _text_rows(path: Path, marks: Sequence[str]) -> Rows:
    """The separator is the one that sets the mark apart."""
    content = read_text(path, MAX_MEGABYTES).encode()  # StringIO would hold four bytes per character
    found = []
    for separator in "\t;,":
        with suppress(csv.Error):
            file = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
            if header := _header(csv.reader(_lines(file, path), delimiter=separator, skipinitialspace=True), marks):
                found.append((header, separator, file))
    if not found:
        raise _no_header(path, marks)
    (number, names), separator, file = min(found, key=lambda each: (each[0][0], -len(each[0][1])))
    yield (block := Block.of(number, [names]))
    in_cells = bytes(byte for byte in range(256) if chr(byte) not in (separator, "\n"))
    while text := file.read(_CHARACTERS_AT_ONCE) + file.readline(MAX_LINE_CHARACTERS + 1):
        number += len(block.widths)
        if '"' not in text and len(text) <= csv.field_size_limit():  # there is nothing to parse
            text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True).removesuffix("\n")
            widths = [len(line) + 1 for line in text.encode().translate(None, in_cells).split(b"\n")]
            yield (block := Block(number, text.replace("\n", separator).split(separator), widths))
            continue
        lines = list(_lines(io.StringIO(text, newline=""), path))
        # A quoted cell may go on past these lines.
        reader = csv.reader(chain(lines, _lines(file, path)), delimiter=separator, skipinitialspace=True, strict=True)
        rows: list[list[str]] = []
        try:
            rows.extend(islice(reader, len(lines)))
        except csv.Error as error:
            yield Block.of(number, rows)
            raise InputError(f"{path}, row {number + len(rows)}: {error}. Look for a stray quote.") from None
        yield (block := Block.of(number, rows))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for line in iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path} has a line past the limit of {MAX_LINE_CHARACTERS:,} characters. Check that it is a CSV or "
                f"TSV table."
            )
        yield line


@contextmanager
def _sheet_rows(path: Path, marks: Sequence[str]) -> Iterator[Rows]:
    """Of the one sheet that has a header."""
    check_size(path, MAX_XLSX_MEGABYTES)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            _check_inflation(path)
            yield _only_table(read_sheets(file), path, marks)
        except InputError:
            raise
        except Exception:  # zip, XML and the readers each raise their own
            raise InputError(f"{path} is not a readable xlsx workbook. Save it again as xlsx or CSV.") from None


def _check_inflation(path: Path) -> None:
    with ZipFile(path) as archive:  # it never yields more than a member declares
        size = sum(member.file_size for member in archive.infolist())
    if size > min(MAX_MEGABYTES * 10**6, MAX_INFLATION * max(path.stat().st_size, 10**5)):
        raise InputError(
            f"{path} unpacks to {size // 10**6:,} MB, past the limit of {MAX_MEGABYTES:,} MB or {MAX_INFLATION} times "
            "its size. Save the table alone, as CSV."
        )


def _only_table(sheets: Mapping[str, Sheet], path: Path, marks: Sequence[str]) -> Rows:
    headers = {title: header for title, sheet in sheets.items() if (header := _header(sheet(None), marks))}
    if len(headers) > 1:
        raise InputError(
            f"{path} has a table on each of the sheets {listed(headers)}. Save the sheet that you want as a file of "
            f"its own."
        )
    if not headers:
        raise _no_header(path, marks)
    title, (number, names) = headers.popitem()
    while not names[-1].strip():  # cells that are only formatted
        names.pop()
    yield Block.of(number, [names])
    body = islice(sheets[title](len(names)), number, None)
    while rows := list(islice(body, _ROWS_AT_ONCE)):
        yield Block.of(number + 1, rows)
        number += len(rows)
