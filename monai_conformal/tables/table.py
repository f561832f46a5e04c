"""Tables as people save them, and as the package writes them: CSV, TSV or xlsx."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from struct import pack_into

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from monai_conformal.errors import InputError, listed
from monai_conformal.files import replacing
from monai_conformal.tables.groups import all_differ
from monai_conformal.tables.names import as_text
from monai_conformal.tables.rows import Block, Rows, is_workbook, open_rows

MAX_ROWS = 2_000_000
MAX_COLUMNS = 16_384  # a spreadsheet's
MAX_CELLS = 100_000_000
# What exports call the column of accession numbers.
ACCESSION = (
    "accession",
    *(
        f"accession{gap}{end}"
        for gap in ("", *" _.-")
        for end in ("number", "no", "no.", "num", "nr", "nr.", "id", "#")
    ),
)
STUDY_KEYS = ("id", *ACCESSION)

_TELLING_CELLS = 64
BETWEEN = "\0"  # in no text or workbook that is read
_FORMULA = re.compile(r"'*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2},\d{3}")
_ROUNDED = re.compile(r"[1-9]([.,]\d+[eE]\+\d\d|E\+\d\d)")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
IDENTIFIERS = {"id", "patient_id", *("_".join(name.split()) for name in ACCESSION)}
_NUMBERS = TypeAdapter(list[float])
_NO_NUMBER = {"", "na", "n/a", "#n/a", "null", "none"}


def refuse_thousands(cells: Iterable[str]) -> None:
    """Refuse measurements if every comma in them may as well mark thousands."""
    commas = (cell for cell in cells if "," in cell)
    if (first := next(commas, None)) and _THOUSANDS.fullmatch(first) and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f"The comma in {first} may mark thousands. Write numbers with a decimal point and without a thousands "
            f"separator."
        )


def header_key(name: str) -> str:
    """`Patient ID` is `patient_id`."""
    return "_".join(name.casefold().split())


@dataclass(frozen=True)
class Table:
    """Every cell as text, without the spaces around it. A column is found by its name in any letter case."""

    path: Path
    columns: list[str]
    _runs: dict[str, list[str]]  # cells joined by BETWEEN: a string for each would take eight times the memory
    _row_numbers: NDArray[np.int64]
    _cells: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._row_numbers)

    def has(self, name: str) -> bool:
        return header_key(name) in self._runs

    def named(self, names: Sequence[str]) -> str | None:
        """The first of these names that a column has."""
        return next(filter(self.has, names), None)

    @property
    def study_key(self) -> str:
        """The column that says which study a row is for."""
        return self.named(STUDY_KEYS) or "id"

    def column(self, name: str) -> list[str]:
        if (key := header_key(name)) not in self._cells:
            cells = list(chain.from_iterable(map(_cells_of, self._runs_of(name))))
            if self._may_be_rounded(key):
                self._check_digits(name, cells)
            self._cells[key] = cells
        return self._cells[key]

    def texts(self, names: Sequence[str]) -> Mapping[str, list[str]]:
        """These columns, each split into cells once it is asked for. Rounded identifiers are refused at once."""
        for name in names:
            if self._may_be_rounded(header_key(name)):
                self.column(name)
        return _Texts(self, names)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column with decimal points or commas. An empty cell is NaN."""
        runs, values, start = self._runs_of(name), np.empty(len(self)), 0
        for run in runs:
            numbers = _plain_numbers(run) or [
                self._number(name, row, cell) for row, cell in enumerate(_cells_of(run), start)
            ]
            pack_into(f"{len(numbers)}d", values.data, start * values.itemsize, *numbers)  # twice as fast as NumPy
            start += len(numbers)
        if all(any(mark in run for run in runs) for mark in ".,"):
            point, comma = (next(row for row, cell in enumerate(self.column(name)) if mark in cell) for mark in ".,")
            raise InputError(
                f"{self.where(comma)}: {name} has a comma here and a point in {self.where(point)}, so one of them may "
                f"mark thousands. Use the same decimal mark in every row, and no thousands separator."
            )
        return values

    def with_commas(self, names: Iterable[str]) -> Iterator[str]:
        """The cells of these columns that hold a comma."""
        runs = (run for name in names for run in self._runs_of(name) if "," in run)
        return (cell for run in runs for cell in _cells_of(run) if "," in cell)

    def where(self, index: int) -> str:
        """The row as a spreadsheet numbers it."""
        return f"row {self._row_numbers[index]}"

    def _runs_of(self, name: str) -> list[str]:
        if not self.has(name):
            raise InputError(f"{self.path} has no column {name!r}. Add it. The table has {listed(self.columns, 12)}.")
        return self._runs[header_key(name)]

    def _number(self, name: str, row: int, cell: str) -> float:
        try:
            return np.nan if cell.lower() in _NO_NUMBER else float(cell.replace(",", ".").replace("−", "-"))
        except ValueError:
            raise InputError(f"{self.where(row)}: {name} is {cell!r:.40}. Give a number.") from None

    def _may_be_rounded(self, key: str) -> bool:
        return key in IDENTIFIERS and any("+" in run for run in self._runs[key])

    def _check_digits(self, name: str, cells: list[str]) -> None:
        for row, cell in enumerate(cells):
            if _ROUNDED.fullmatch(cell):
                raise InputError(
                    f"{self.path}, {self.where(row)}: the {name} is {cell}, so a spreadsheet has rounded its digits "
                    "away. Export the column from its source again, formatted as text."
                )


class _Texts(Mapping[str, list[str]]):
    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self._table, self._names = table, dict.fromkeys(names)

    def __getitem__(self, name: str) -> list[str]:
        if name not in self._names:
            raise KeyError(name)
        return self._table.column(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _plain_numbers(run: str) -> list[float] | None:
    """pydantic gives the same numbers as `float`, several times as fast, and faster still from JSON."""
    run = run.replace(",", ".")
    with suppress(ValidationError):
        if "-0," not in (cells := run.replace(BETWEEN, ",") + ","):  # in JSON that has no sign
            return _NUMBERS.validate_json(f"[{cells[:-1]}]", strict=True)
    with suppress(ValidationError):
        return None if "_" in run else _NUMBERS.validate_python(run.split(BETWEEN))  # it would take 1_.5
    return None


def _cells_of(run: str) -> Iterable[str]:
    """Equal cells are one string, unless the first few all differ."""
    cells = run.split(BETWEEN)
    if "'" not in run and len(set(cells[:_TELLING_CELLS])) == _TELLING_CELLS:
        return map(str.strip, cells)
    return map({cell: _unescaped(cell.strip()) for cell in set(cells)}.__getitem__, cells)


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put a table's path before the messages about its rows."""
    try:
        yield
    except InputError as error:
        if not isinstance(source, Path | str) or str(error).startswith((f"{Path(source)}, ", f"{Path(source)} has ")):
            raise
        raise InputError(f"{source}{',' if str(error).startswith('row ') else ':'} {error}") from None


def read_table(path: Path | str, marks: Sequence[str] = ("id",)) -> Table:
    """The header is the first row with one of the `marks`, which are in lower case. An error names the first two."""
    path = Path(path)
    with open_rows(path, marks) as rows:
        header = next(rows).cells
        names = column_names(header, path)
        runs: dict[int, list[str]] = {position: [] for position in names}
        row_numbers = [np.empty(0, np.int64)]
        for numbers, cells in _batches(rows, len(header), max(names) + 1, path):
            row_numbers.append(numbers)
            for position, own in runs.items():
                own.append(BETWEEN.join(cells[position :: len(header)]))
    by_key = {header_key(name): runs[position] for position, name in names.items()}
    return Table(path, list(names.values()), by_key, np.concatenate(row_numbers))


def column_names(header: list[str], path: Path) -> dict[int, str]:
    """By position. A column without a name is an index that pandas or R wrote, or a spreadsheet's padding."""
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns. Keep those that are needed.")
    cleaned = (_unescaped(cell.strip()) for cell in header)
    names = {position: name for position, name in enumerate(cleaned) if not re.fullmatch(r"(Unnamed: \d+)?", name)}
    if "patient_id" not in map(header_key, names.values()):  # else each row would pass for another patient
        names = {position: re.sub(r"(?i)^patient[-.]?id$", "patient_id", name) for position, name in names.items()}
    if twice := [key for key, count in Counter(map(header_key, names.values())).items() if count > 1]:
        raise InputError(f"{path} has two columns named {listed(twice)}. Remove or rename one.")
    return names


def _batches(rows: Rows, width: int, named_width: int, path: Path) -> Iterator[tuple[NDArray[np.int64], list[str]]]:
    """The numbers of the rows that are not empty, and their cells, `width` for each."""
    most, kept, seen = min(MAX_ROWS, MAX_CELLS // width), 0, 0
    for block in rows:
        count, cells = len(block.widths), block.cells
        numbers = np.arange(block.first, block.first + count)
        if block.widths.count(width) < count or not all(map(str.strip, cells[::width])):
            filled = dict(islice(_filled_rows(block, width, named_width, path), most - kept + 1))
            numbers, cells = np.array(list(filled), np.int64), list(chain.from_iterable(filled.values()))
        kept, seen = kept + len(numbers), seen + count
        if kept > most or seen - kept > most:
            raise InputError(
                f"{path} is past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. "
                + ("Split it, or keep fewer columns." if kept > most else "Remove its empty rows.")
            )
        if cells:
            yield numbers, cells


def _filled_rows(block: Block, width: int, named_width: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    end = 0
    for number, count in enumerate(block.widths, block.first):
        cells = block.cells[end : (end := end + count)]
        if "".join(cells).strip():
            if count != width and (count < named_width or "".join(cells[width:]).strip()):
                raise InputError(
                    f"{path}, row {number}: the header has {width} cells and this row {count}. Look for a missing "
                    "separator, a note under the table, or a comma in a number or text that is not in quotes."
                )
            yield number, cells[:width] + [""] * (width - count)


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | np.number) and not isinstance(cell, bool) and isfinite(cell)


def _escaped(cell: object) -> str:
    if _is_number(cell):
        return as_text(cell)
    text = (cell if isinstance(cell, str) else as_text(cell)).replace("\0", " ").strip()
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Floats keep every digit and NaN is empty. Text that a spreadsheet would run gets an apostrophe in front."""
    with replacing(path) as scratch:
        if is_workbook(path):
            _write_sheet(scratch, columns, rows)
            return
        with scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            writer.writerow(map(_escaped, columns))
            writer.writerows(map(_escaped, row) for row in rows)


def _write_sheet(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def stored(value: object) -> object:
        if not _is_number(value):
            return _escaped(_NOT_IN_XML.sub(" ", value if isinstance(value, str) else as_text(value)))
        cell = WriteOnlyCell(sheet, as_text(value))  # openpyxl would round a float to 16 digits
        cell.data_type = "n"
        return cell

    sheet.append([stored(name) for name in columns])
    for row in rows:
        sheet.append([stored(cell) for cell in row])
    book.save(path)


def distinct_ids(table: Table) -> list[str]:
    ids = table.column("id")
    if all(ids) and all_differ(ids):
        return ids
    first_rows: dict[str, int] = {}
    for row, case in enumerate(ids):
        if not case:
            raise InputError(f"{table.where(row)}: the id is empty. Fill it in, or remove the row.")
        if first_rows.setdefault(case, row) != row:
            raise InputError(
                f"{table.where(row)}: the id {case!r} is also used in {table.where(first_rows[case])}. "
                "Remove one, or give each case its own id."
            )
    return ids
