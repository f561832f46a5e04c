"""A table of labelled images as the data of a MONAI dataset."""

from collections.abc import Sequence
from pathlib import Path

from monai_conformal.calibration.tables import header_key, read_table
from monai_conformal.errors import InputError, listed


def labelled_cases(table: str | Path, classes: Sequence[str]) -> list[dict[str, str | int]]:
    """One dictionary per row, keyed by the columns' names in lower case with underscores.

    Args:
        table: a CSV, TSV or xlsx file with the columns `id`, `image` (a path from the table's folder) and `label`.
        classes: the names that `label` may hold. It becomes an index into them; other columns stay text.
    """
    rows = read_table(Path(table))
    if not len(rows):
        raise InputError(f"{table} has no rows. Add one per image.")
    columns = {header_key(name): rows.column(name) for name in rows.columns}
    cases: list[dict[str, str | int]] = []
    for row, (image, label) in enumerate(zip(rows.column("image"), rows.column("label"), strict=True)):
        file = Path(table).parent / image
        if not file.is_file():
            raise InputError(
                f"{table}, {rows.where(row)}: there is no file {file}. Give a path from the table's folder."
            )
        if label not in classes:
            raise InputError(f"{table}, {rows.where(row)}: the label is {label!r}. Give one of {listed(classes, 20)}.")
        case = {name: values[row] for name, values in columns.items()}
        cases.append({**case, "image": str(file), "label": classes.index(label)})
    return cases
