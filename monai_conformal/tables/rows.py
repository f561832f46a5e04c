"""The rows of a CSV, TSV or xlsx file, from its header on. The header is the first row with a cell that marks it."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from monai_conformal.errors import InputError, listed
from monai_conformal.files import check_size, read_text
from monai_conformal.tables.names import as_text

MAX_MEGABYTES = 1000
MAX_XLSX_MEGABYTES = 100
MAX_INFLATION = 100
MAX_LINE_CHARACTERS = 2_000_000
_HEADER_WITHIN = 50

Rows = Iterator[tuple[int, list[str]]]  # numbered as a spreadsheet does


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
        "Give a CSV, TSV or xlsx table with a header, and call the column that names each case id."
    )


def _text_rows(path: Path, marks: Sequence[str]) -> Rows:
    """The separator is the one that sets the mark apart."""
    content = read_text(path, MAX_MEGABYTES).encode()  # StringIO would hold four bytes per character
    found = []
    for separator in "\t;,":
        with suppress(csv.Error):
            lines = _lines(content, path)
            if header := _header(csv.reader(lines, delimiter=separator, skipinitialspace=True), marks):
                found.append((header, separator, lines))
    if not found:
        raise _no_header(path, marks)
    (number, names), separator, lines = min(found, key=lambda each: (each[0][0], -len(each[0][1])))
    yield number, names
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            yield number, cells
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. Look for a stray quote.") from None


def _lines(content: bytes, path: Path) -> Iterator[str]:
    file = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    for line in iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{path} has a line past the limit of {MAX_LINE_CHARACTERS:,} characters. Give a table.")
        yield line


@contextmanager
def _sheet_rows(path: Path, marks: Sequence[str]) -> Iterator[Rows]:
    """Of the one sheet that has a header."""
    from openpyxl import load_workbook  # slow to import

    check_size(path, MAX_XLSX_MEGABYTES)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            _check_inflation(path)
            yield _only_table(load_workbook(file, read_only=True, data_only=True).worksheets, path, marks)
        except InputError:
            raise
        except Exception:  # zip, XML and openpyxl each raise their own
            raise InputError(f"{path} is not a readable xlsx workbook. Save it again as xlsx or CSV.") from None


def _check_inflation(path: Path) -> None:
    with ZipFile(path) as archive:  # it never yields more than a member declares
        size = sum(member.file_size for member in archive.infolist())
    if size > min(MAX_MEGABYTES * 10**6, MAX_INFLATION * max(path.stat().st_size, 10**5)):
        raise InputError(
            f"{path} unpacks to {size // 10**6:,} MB, past the limit of {MAX_MEGABYTES:,} MB or {MAX_INFLATION} times "
            "its size. Save the table alone, as CSV."
        )


def _only_table(sheets: Iterable[Any], path: Path, marks: Sequence[str]) -> Rows:
    headers = {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs write wrong ones
        if header := _header(map(_sheet_texts, sheet.iter_rows()), marks):
            headers[sheet] = header
    if len(headers) > 1:
        titles = listed(sheet.title for sheet in headers)
        raise InputError(f"{path} has a table on each of the sheets {titles}. Save the one you mean alone.")
    if not headers:
        raise _no_header(path, marks)
    sheet, (number, names) = headers.popitem()
    while not names[-1].strip():  # cells that are only formatted
        names.pop()
    body = map(_sheet_texts, sheet.iter_rows(min_row=number + 1, max_col=len(names)))
    return enumerate(chain([names], body), start=number)


def _sheet_texts(cells: Iterable[Any]) -> list[str]:
    return list(map(_sheet_text, cells))


def _sheet_text(cell: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # as Excel stores it
    text = as_text(value)
    # A spreadsheet keeps 007 as the number 7, with the format 000.
    return text.zfill(len(cell.number_format)) if text.isdigit() and re.fullmatch("0+", cell.number_format) else text
