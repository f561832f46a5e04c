"""A table of the accession numbers to fetch."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from monai_conformal.errors import InputError
from monai_conformal.files import read_text
from monai_conformal.tables.rows import MAX_MEGABYTES
from monai_conformal.tables.table import Table, read_table

_NAME = r"accession(?:[ _.-]?(?:number|no\.?|num|nr\.?|id|#))?"
_HEADER_CELL = r"(?im)(^|[,;\t])( *\"? *)(?:{})(?= *\"? *(?:[,;\t\r]|$))"
_LONGEST = 64  # DICOM allows 16 characters, and archives hold more


def read_accessions(path: Path) -> tuple[str, ...]:
    """The column `accession`, or else `id`, or else the only one."""
    table = _read(path)
    cells = table.column(next((name for name in table.columns if re.fullmatch(_NAME, name, re.I)), "id"))
    for row, cell in enumerate(cells):
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", cell):
            raise InputError(
                f"{path}, {table.where(row)}: the accession number is {cell}, so a spreadsheet has rounded its digits "
                "away. Take the column from its source again, formatted as text."
            )
        if re.search(r"[*?\\]", cell) or not cell.isprintable() or len(cell) > _LONGEST:
            raise InputError(f"{path}, {table.where(row)}: {cell!r:.40} is not an accession number. Correct it.")
    if not (numbers := set(cells) - {""}):
        raise InputError(f"{path} has no accession numbers. Give one in each row, under the header 'accession'.")
    return tuple(sorted(numbers))


def _read(path: Path) -> Table:
    """`read_table` finds the header by its cell `id`, so a text without one is read from a copy that has it."""
    if path.suffix.lower().startswith((".xls", ".ods", ".numbers")):
        return read_table(path)
    text = read_text(path, MAX_MEGABYTES)
    if re.search(_HEADER_CELL.format("id"), text):
        return read_table(path)
    text, is_named = re.subn(_HEADER_CELL.format(_NAME), r"\1\2id", text, count=1)
    if not is_named:
        if re.search("[,;\t]", text):
            raise InputError(f"{path} has no column 'accession' or 'id'. Call the column of accession numbers so.")
        first = re.match(r"\s*([^\r\n]*)", text)
        is_header = first and not re.search(r"\d", first[1])
        text = text.replace(first[1], "id", 1) if first and is_header and first[1] else f"id\n{text}"
    with TemporaryDirectory() as folder:
        copy = Path(folder, "accessions.csv")
        copy.write_text(text, encoding="utf-8", newline="")
        try:
            return read_table(copy)
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(path))) from None
