"""The sheets of an xlsx file, as rows of text.

calamine reads them many times as fast as openpyxl, which is left with the workbooks that calamine would change.
Those have a format such as `000`, a number with 16 or more digits, or cells far outside their table.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time
from functools import partial
from typing import Any, BinaryIO
from zipfile import ZipFile

from python_calamine import CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum

from monai_conformal.tables.names import as_text

Sheet = Callable[[int | None], Iterator[list[str]]]  # its rows from the first on, with at most so many cells each

# calamine holds a sheet as a full rectangle, which a few cells far apart can make larger than any memory.
_MOST_AREA, _SMALL_AREA, _AREA_PER_CELL = 20_000_000, 1_000_000, 20
_CELL = re.compile(rb'<(?:\w+:)?c(?: r="([A-Z]{1,3})(\d{1,7})"(?: [a-qs-z]\w*="\w*")* ?/?>|[\s/>])')
_BYTES_AT_ONCE = 2**16
# It knows no format such as 000, rounds long whole numbers, and turns escapes into control characters.
_PADDED = re.compile(rb"""formatCode\s*=\s*["']00+["']""")
_LONG_NUMBER = re.compile(rb"v>\s*-?\d{16,}\s*<")
_ESCAPE = re.compile(rb"_x(?!000D)[0-9A-Fa-f]{4}_")
# It joins the words of differently formatted parts of a cell, unless their spaces are marked to be preserved.
_BARE_SPACE = re.compile(rb"<(?:\w+:)?t>(?:\s[^<]*|[^<]*\s)</(?:\w+:)?t>\s*</(?:\w+:)?r>")


def read_sheets(file: BinaryIO) -> dict[str, Sheet]:
    """By title."""
    if not _suits_calamine(file):
        from openpyxl import load_workbook  # slow to import

        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
        return {sheet.title: partial(_formatted_rows, sheet) for sheet in sheets}
    file.seek(0)
    with CalamineWorkbook.from_filelike(file) as book:
        titles = [one.name for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
        return {title: partial(_plain_rows, book.get_sheet_by_name(title, load_merged_cells=False)) for title in titles}


def _suits_calamine(file: BinaryIO) -> bool:
    extents = []
    with ZipFile(file) as archive:
        for member in archive.infolist():
            content = archive.read(member)
            is_sheet = b"sheetData" in content
            if not (is_sheet or member.filename.lower().endswith(".xml")):
                continue
            if b"\0" in content or any(lost.search(content) for lost in (_PADDED, _LONG_NUMBER, _ESCAPE)):
                return False
            if (b"/r>" in content or b":r>" in content) and _BARE_SPACE.search(content):
                return False
            if is_sheet:
                extents.append(_extent(content))
    area, cells = sum(area for area, _ in extents), sum(cells for _, cells in extents)
    return bool(extents) and area <= min(_MOST_AREA, max(_SMALL_AREA, _AREA_PER_CELL * cells))


def _extent(xml: bytes) -> tuple[float, int]:
    """The area from A1 to a sheet's last row and column, and the number of its cells. Its header may be wrong."""
    height = width = count = start = 0
    while start < len(xml):
        end = xml.find(b"<", start + _BYTES_AT_ONCE) % (len(xml) + 1)
        if places := _CELL.findall(xml, start, end):
            columns, rows = map(set, zip(*places, strict=True))
            if b"" in columns:  # a cell that does not say where it is
                return float("inf"), count
            height, width = max(height, *map(int, rows)), max(width, *map(_column_number, columns))
        start, count = end, count + len(places)
    return height * width, count


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _plain_rows(sheet: CalamineSheet, width: int | None) -> Iterator[list[str]]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]  # it starts at the first row, but not at the first column
    for values in sheet.iter_rows(preserve_errors=True):
        yield [*margin, *map(_text, values)][:width]


def _formatted_rows(sheet: Any, width: int | None) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    rows: Iterable[Iterable[Any]] = sheet.iter_rows(max_col=width)
    return (list(map(_formatted_text, cells)) for cells in rows)


def _formatted_text(cell: Any) -> str:
    text = _text(value := cell.value)
    # A spreadsheet keeps 007 as the number 7, with the format 000.
    is_padded = not isinstance(value, str) and text.isdigit() and re.fullmatch("0+", cell.number_format)
    return text.zfill(len(cell.number_format)) if is_padded else text


def _text(value: object) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_", "\r")  # as Excel stores it
    if isinstance(value, CellError):
        return value.value
    return as_text(datetime.combine(value, time()) if type(value) is date else value)
