"""A table is read a block at a time, and nothing shows where one ends."""

import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from monai_conformal.tables import rows
from monai_conformal.tables.table import read_table
from tests.scores import save_rows

CELLS = st.text("ab1 é\x0b\u2028", max_size=3) | st.text('a,"\n\r ', max_size=3)


@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150, deadline=None, derandomize=True
)
@given(
    body=st.lists(st.lists(CELLS, min_size=2, max_size=2) | st.just([]), max_size=8),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    size=st.integers(1, 30),
)
def test_cells_and_row_numbers_are_those_of_the_csv_module(body, ending, size, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_CHARACTERS_AT_ONCE", size)
    path = save_rows([["id", "x"], *body], tmp_path / "t.csv")
    path.write_bytes(path.read_bytes().replace(b"\r\n", ending.encode()))
    parsed = list(enumerate(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")), start=1))
    expected = [(f"row {n}", *map(str.strip, cells)) for n, cells in parsed[1:] if "".join(cells).strip()]
    table = read_table(path)
    assert [*zip(map(table.where, range(len(table))), table.column("id"), table.column("x"), strict=True)] == expected


@pytest.mark.parametrize("form", ["{!r}", "{:.5f}", "{:+.25e}", " {:.3E} "])
def test_numbers_keep_every_bit(form, tmp_path):
    values = np.random.default_rng(0).normal(size=2000) * 10.0 ** np.linspace(-320, 300, 2000)
    cells = [*map(form.format, values.tolist()), "-0", "-inf"]
    table = read_table(save_rows([["id", "x"], *enumerate(cells)], tmp_path / "t.csv"))
    assert table.numbers("x").tobytes() == np.array([*map(float, cells)]).tobytes()
