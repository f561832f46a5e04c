"""DataFrames in and out. pandas is imported only when one is made."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monai_conformal.errors import InputError
from monai_conformal.tables.names import as_text
from monai_conformal.tables.table import BETWEEN, Table, column_names, header_key, read_table

if TYPE_CHECKING:
    from pandas import DataFrame

TableSource: TypeAlias = "DataFrame | Path | str"


def is_table(given: object) -> bool:
    return isinstance(given, Path | str) or hasattr(given, "iloc")


def index_of(given: object) -> Any:
    """A DataFrame's or a Series's index, and None for anything else."""
    return getattr(given, "index", None) if hasattr(given, "iloc") else None


def is_only_numbered(given: Any) -> bool:
    """Whether it is a DataFrame whose rows would be named 0, 1 and so on, as those of any other."""
    if (index := index_of(given)) is None or "id" in (header_key(str(name)) for name in (*given.columns, *index.names)):
        return False
    return not (index.is_unique and index.nlevels == 1) or index.tolist() == list(range(len(index)))


def as_table(source: TableSource) -> Table:
    if isinstance(source, Path | str):
        return read_table(source)
    if not hasattr(source, "iloc") or source.ndim != 2:
        raise InputError(f"The table is a {type(source).__name__}. Give a pandas DataFrame, or a table's path.")
    return _of_frame(source)


@dataclass(frozen=True)
class _FrameTable(Table):
    """Columns of numbers stay numbers, and become text only if they are asked for as text."""

    _arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    def column(self, name: str) -> list[str]:
        if (key := header_key(name)) in self._arrays and key not in self._cells:
            values = self._arrays[key]
            if values.dtype.kind == "f":  # told apart by their bits, as 0 and -0 must be
                bits, index = np.unique(self.numbers(name).view(np.int64), return_inverse=True)
                texts = [*map(as_text, bits.view(np.float64).tolist())]
            else:
                whole, index = np.unique(values, return_inverse=True)
                texts = [*map(str, whole.tolist())]
            self._cells[key] = np.array(texts, object)[index].tolist()
        return super().column(name)

    def numbers(self, name: str) -> NDArray[np.float64]:
        if (values := self._arrays.get(header_key(name))) is None:
            return super().numbers(name)
        # A label or an age of 0.7 in single precision must not fall under a cut-off of 0.7.
        is_short = (
            values.dtype.kind == "f" and values.itemsize < 8 and not header_key(name).startswith(("logit", "prob"))
        )
        return (values.astype(str) if is_short else values).astype(np.float64)


def _of_frame(frame: "DataFrame") -> Table:
    """The levels of a named index count as columns. Without an `id`, a row is named by its index or its position."""
    path, known = Path("the DataFrame"), {header_key(str(name)) for name in frame.columns}
    levels = [name for name in frame.index.names if name is not None and header_key(str(name)) not in known]
    series: list[Any] = [
        *(frame.index.get_level_values(str(name)) for name in levels),
        *(cells for _, cells in frame.items()),
    ]
    header = [*map(str, (*levels, *frame.columns))]
    if "id" not in map(header_key, header):
        is_named = frame.index.is_unique and frame.index.nlevels == 1
        header, series = ["id", *header], [frame.index if is_named else frame.reset_index(drop=True).index, *series]
    names, arrays = column_names(header, path), {}
    runs: dict[str, list[str]] = {}
    for position, name in names.items():
        cells, key = series[position], header_key(name)
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "iuf":
            runs[key], arrays[key] = [], cells.to_numpy()
        else:
            runs[key] = [_run(cells.tolist())] * bool(len(frame))
    return _FrameTable(path, list(names.values()), runs, np.arange(len(frame)), _arrays=arrays)


def _run(cells: list[Any]) -> str:
    with suppress(TypeError):  # most columns hold nothing but text
        if (run := BETWEEN.join(cells)).count(BETWEEN) < len(cells):
            return run
    return BETWEEN.join(map(_text, cells))


def _text(cell: object) -> str:
    if isinstance(cell, list | tuple | set | np.ndarray):  # the labels of a multi-label case
        return "|".join(map(_text, cell))
    return cell.replace(BETWEEN, " ") if isinstance(cell, str) else as_text(cell)


def to_frame(columns: Mapping[str, Sequence[Any]], index: Any = None) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(dict(columns), index=index)
