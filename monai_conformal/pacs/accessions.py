"""A table of the accession numbers to fetch."""

import re
from pathlib import Path

from monai_conformal.errors import InputError
from monai_conformal.files import read_text
from monai_conformal.tables.rows import MAX_MEGABYTES, NoHeaderError, is_workbook
from monai_conformal.tables.table import ACCESSION, read_table

_LONGEST = 64  # DICOM allows 16 characters, and archives hold more


def read_accessions(path: Path) -> tuple[str, ...]:
    """The column `accession`, or else `id`, or else the only one."""
    cells = _cells(path)
    for where, cell in cells.items():
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", cell):
            raise InputError(
                f"{path}, {where}: the accession number is {cell}, so a spreadsheet has rounded its digits "
                "away. Take the column from its source again, formatted as text."
            )
        if re.search(r"[*?\\]", cell) or not cell.isprintable() or len(cell) > _LONGEST:
            raise InputError(f"{path}, {where}: {cell!r:.40} is not an accession number. Correct it.")
    if not (numbers := set(cells.values()) - {""}):
        raise InputError(f"{path} has no accession numbers. Give one in each row, under the header 'accession'.")
    return tuple(sorted(numbers))


def _cells(path: Path) -> dict[str, str]:
    """By the name of their row."""
    try:
        table = read_table(path, ("id", *ACCESSION))
    except NoHeaderError:
        if is_workbook(path) or re.search("[,;\t]", text := read_text(path, MAX_MEGABYTES)):
            raise InputError(
                f"{path} has no column 'accession' or 'id'. Give the accession numbers one of these headers."
            ) from None
        lines = [(f"row {row}", line.strip(' "')) for row, line in enumerate(text.splitlines(), 1) if line.strip()]
        has_header = bool(lines) and not re.search(r"\d", lines[0][1])
        return dict(lines[has_header:])
    return {table.where(row): cell for row, cell in enumerate(table.column(table.named(ACCESSION) or "id"))}
