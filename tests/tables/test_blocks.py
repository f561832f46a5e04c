"""A table is read a block at a time, and nothing shows where one ends."""

import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from monai_conformal import InputError
from monai_conformal.tables import groups, rows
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
@pytest.mark.parametrize("odd", [[], ["-0"], ["-0.0", "-inf"], [".5", "007"], ["9007199254740993", "1" + "0" * 400]])
def test_numbers_keep_every_bit(form, odd, tmp_path):
    values = np.random.default_rng(0).normal(size=2000) * 10.0 ** np.linspace(-320, 300, 2000)
    cells = [*map(form.format, values.tolist()), *odd]
    table = read_table(save_rows([["id", "x"], *enumerate(cells)], tmp_path / "t.csv"))
    assert table.numbers("x").tobytes() == np.array([*map(float, cells)]).tobytes()


@pytest.mark.parametrize("cell", ["true", "[1]", '"1"', "1]", "1 2", "1_.5"])
def test_what_only_json_would_read_is_no_number(cell, tmp_path):
    table = read_table(save_rows([["id", "x"], ["a", "1.5"], ["b", cell]], tmp_path / "t.csv"))
    with pytest.raises(InputError, match="row 3: x is"):
        table.numbers("x")


@pytest.mark.parametrize("cells", [[""], ["1", ""], ["", "1"], ["null", "1"]])
def test_an_empty_cell_keeps_its_place(cells, tmp_path):
    table = read_table(save_rows([["id", "x"], *enumerate(cells)], tmp_path / "t.csv"))
    assert np.isnan(table.numbers("x")).tolist() == [cell != "1" for cell in cells]


def test_ids_with_one_hash_still_differ(monkeypatch):
    monkeypatch.setattr(groups, "hash", len, raising=False)
    assert groups.all_differ(["a", "b"])
    assert not groups.all_differ(["a", "b", "a"])
