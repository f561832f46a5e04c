"""A table of labelled or reported images as the data of a MONAI dataset."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_conformal.errors import InputError, listed
from monai_conformal.tables.table import header_key, read_table


def labelled_cases(table: str | Path, classes: Sequence[str]) -> list[dict[str, str | int]]:
    """Read a table of images and their labels as the data of a MONAI dataset.

    Args:
        table: a CSV, TSV or xlsx file with the columns `id`, `image` and `label`. The images' paths are relative to the
            table's folder.
        classes: the class names that `label` may hold.

    Returns:
        A dictionary per row. Its keys are the column names, in lower case with underscores. `label` is an index into
        `classes`, and all other values are text.

    Raises:
        InputError: the table can't be read or lacks a column, an image is missing, or a label is not in `classes`.
    """
    cases: list[dict[str, str | int]] = []
    for where, label, case in _rows(table, "label"):
        if label not in classes:
            raise InputError(f"{where}: the label is {label!r}. Give one of {listed(classes, 20)}.")
        cases.append({**case, "label": classes.index(label)})
    return cases


def reported_cases(table: str | Path) -> list[dict[str, str]]:
    """Read a table of images and their reference reports as the data of a MONAI dataset.

    Args:
        table: a CSV, TSV or xlsx file with the columns `id`, `image` and `reference`. The images' paths are relative to
            the table's folder.

    Returns:
        A dictionary of texts per row. Its keys are the column names, in lower case with underscores.

    Raises:
        InputError: the table can't be read or lacks a column, an image is missing, or a reference is empty.
    """
    cases = []
    for where, report, case in _rows(table, "reference"):
        if not report.strip():
            raise InputError(f"{where}: the reference is empty. Give the image's report, or leave the row out.")
        cases.append(case)
    return cases


def _rows(table: str | Path, truth: str) -> Iterator[tuple[str, str, dict[str, str]]]:
    rows = read_table(Path(table))
    if not len(rows):
        raise InputError(f"{table} has no rows. Add one per image.")
    columns = {header_key(name): rows.column(name) for name in rows.columns}
    for row, (image, value) in enumerate(zip(rows.column("image"), rows.column(truth), strict=True)):
        where, file = f"{table}, {rows.where(row)}", Path(table).parent / image
        if not file.is_file():
            raise InputError(f"{where}: there is no file {file}. Give a path relative to the table's folder.")
        yield where, value, {name: values[row] for name, values in columns.items()} | {"image": str(file)}
