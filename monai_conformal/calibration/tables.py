"""Tables as people save them: CSV, TSV or xlsx, with the header wherever the `id` column is named."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from monai_conformal.calibration.names import as_text
from monai_conformal.errors import InputError, listed
from monai_conformal.files import check_size, read_text, replacing

MAX_MEGABYTES = 1000
MAX_XLSX_MEGABYTES = 100
MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_PLAIN_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")

_Rows = Iterator[tuple[int, list[str]]]


def header_key(name: str) -> str:
    """`Patient ID` is `patient_id`."""
    return "_".join(name.casefold().split())


@dataclass(frozen=True)
class Table:
    """Every cell as text, without the spaces around it. A column is found by its name in any letter case."""

    path: Path
    columns: list[str]
    _cells: dict[str, list[str]]
    _row_numbers: list[int]

    def __len__(self) -> int:
        return len(self._row_numbers)

    def has(self, name: str) -> bool:
        return header_key(name) in self._cells

    def column(self, name: str) -> list[str]:
        if not self.has(name):
            raise InputError(f"{self.path} has no column {name!r}. Add it. It has {listed(self.columns, 12)}.")
        return self._cells[header_key(name)]

    def where(self, index: int) -> str:
        """The row as a spreadsheet or an editor numbers it."""
        return f"row {self._row_numbers[index]}"


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put a table's path before the messages about its rows."""
    try:
        yield
    except InputError as error:
        if not isinstance(source, Path | str):
            raise
        raise InputError(f"{source}{',' if str(error).startswith('row ') else ':'} {error}") from None


def read_table(path: Path | str) -> Table:
    path = Path(path)
    rows = _sheet_rows(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _text_rows(path)
    header = [_unescaped(cell) for cell in next(rows)[1]]
    # A column without a name is an index that pandas or R wrote, or a spreadsheet's padding.
    named = [(position, name) for position, name in enumerate(header) if not re.fullmatch(r"(Unnamed: \d+)?", name)]
    if twice := [key for key, count in Counter(header_key(name) for _, name in named).items() if count > 1]:
        raise InputError(f"{path} has two columns named {listed(twice)}. Remove or rename one.")
    width = named[-1][0] + 1
    numbers, kept = [], []
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{path}, row {number}: the header has {len(header)} cells and this row {len(cells)}. Look for a "
                "missing separator, a note under the table, or a comma in a number or text that is not in quotes."
            )
        numbers.append(number)
        kept.append(cells)
        if len(kept) > MAX_ROWS:
            raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Split it.")
    cells_of = {header_key(name): [_unescaped(cells[position]) for cells in kept] for position, name in named}
    return Table(path, [name for _, name in named], cells_of, numbers)


def _is_header(cells: Iterable[str]) -> bool:
    return "id" in map(header_key, cells)


def _no_header(path: Path) -> InputError:
    return InputError(
        f"{path} has no column named id in its first {_HEADER_WITHIN} rows. "
        "Give a CSV, TSV or xlsx table with a header, and call the column that names each case id."
    )


def _text_rows(path: Path) -> _Rows:
    """The rows from the header on. The separator is the one that sets `id` apart."""
    lines = io.StringIO(read_text(path, MAX_MEGABYTES), newline="")
    for skipped in range(_HEADER_WITHIN):
        start, line = lines.tell(), lines.readline()
        separators = [mark for mark in "\t;," if _is_header(cell.strip().strip('"') for cell in line.split(mark))]
        if not separators:
            continue
        lines.seek(start)
        reader = csv.reader(lines, delimiter=separators[0], skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield skipped + reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{path}, row {skipped + reader.line_num}: {error}. Look for a stray quote.") from None
        return
    raise _no_header(path)


def _sheet_rows(path: Path) -> _Rows:
    """The rows of the one sheet that has a header, from the header on."""
    from openpyxl import load_workbook  # slow to import

    check_size(path, MAX_XLSX_MEGABYTES)
    tables = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones
                rows = enumerate((list(map(_sheet_text, row)) for row in sheet.values), start=1)
                if header := next((row for row in islice(rows, _HEADER_WITHIN) if _is_header(row[1])), None):
                    tables[sheet.title] = [header, *rows]
    except Exception:  # zip, XML and openpyxl each raise their own
        raise InputError(f"{path} is not a readable xlsx workbook. Save it again as xlsx or CSV.") from None
    if len(tables) > 1:
        raise InputError(f"{path} has a table on each of the sheets {listed(tables)}. Save the one you mean alone.")
    if not tables:
        raise _no_header(path)
    table = tables.popitem()[1]
    width = len(table[0][1])
    return ((number, (cells + [""] * width)[:width]) for number, cells in table)


def _sheet_text(value: object) -> str:
    return value if isinstance(value, str) else as_text(value)


def _unescaped(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(cell: object) -> str:
    if not isinstance(cell, str):
        return as_text(cell)
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Floats keep every digit and NaN is empty. Text that a spreadsheet would run gets an apostrophe in front."""
    with replacing(path) as scratch:
        if path.suffix.lower() == ".xlsx":
            _write_sheet(scratch, columns, rows)
            return
        with scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            writer.writerow(map(_escaped, columns))
            writer.writerows(map(_escaped, row) for row in rows)


def _write_sheet(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    def stored(cell: object) -> object:
        return ILLEGAL_CHARACTERS_RE.sub(" ", _escaped(cell)) if isinstance(cell, str) or cell != cell else cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append([stored(name) for name in columns])
    for row in rows:
        sheet.append([stored(cell) for cell in row])
    book.save(path)
