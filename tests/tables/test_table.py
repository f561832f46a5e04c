import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook

from monai_conformal import InputError
from monai_conformal.calibration.api import calibrate_table
from monai_conformal.tables.table import read_table, write_table
from monai_conformal.tasks import as_policy
from tests.scores import MALIGNANT, save_rows, score_rows

ROWS = score_rows()
POLICY = as_policy({"alpha": 0.1, "groups": ["sex", "site", {"attribute": "age", "bins": [50]}], "findings": MALIGNANT})


def edited(column, edit, rows=ROWS):
    at = rows[0].index(column)
    return [rows[0], *([*row[:at], edit(n, row[at]), *row[at + 1 :]] for n, row in enumerate(rows[1:]))]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (edited("logit_nv", lambda n, cell: "" if n == 3 else cell), "row 5: a score is empty"),
        (edited("logit_nv", lambda n, cell: "high" if n == 3 else cell), "row 5: logit_nv is 'high'"),
        (edited("label", lambda n, cell: "wart" if n < 2 else cell), "row 2, row 3: the label is 'wart'"),
        (edited("label", lambda n, cell: "mel|nv" if n == 0 else cell), "task: multilabel"),
        (edited("id", lambda n, cell: "000" if n == 5 else cell), "row 7: the id '000' is also used in row 2"),
        (edited("id", lambda n, cell: "" if n == 5 else cell), "row 7: the id is empty"),
        (edited("id", lambda n, cell: "1.23457E+15" if n == 5 else cell), "row 7: the id is .* has rounded its digits"),
        (edited("patient_id", lambda n, cell: "1,2E+11" if n else cell), "row 3: the patient_id is .* has rounded"),
        (
            edited("logit_nv", lambda n, cell: "1,234" if n == 3 else cell),
            "row 5: logit_nv has a comma here and a point in row 2",
        ),
        (edited("age", lambda n, cell: "old" if n == 1 else cell), "row 3: age is 'old'"),
        ([*ROWS, ROWS[1][:-1]], "row 122: the header has 10 cells and this row 9"),
        ([["case", *ROWS[0][1:]], *ROWS[1:]], "no column named id"),
        ([[*row, row[3].upper()] for row in ROWS], "two columns named sex"),
        ([row[:6] for row in ROWS], "logit_<class> or prob_<class>"),
        ([[*ROWS[0][:-1], "prob_df"], *ROWS[1:]], "both logit_ and prob_"),
        ([[*ROWS[0], "model"], *([*row, row[3]] for row in ROWS[1:])], "several models"),
        (ROWS[:1], "no cases"),
        ([], "no column named id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_with_the_row(rows, message, tmp_path):
    with pytest.raises(InputError, match=f"scores.csv.*{message}"):
        calibrate_table(save_rows(rows, tmp_path / "scores.csv"), POLICY)


def test_none_and_na_are_labels(tmp_path):
    rows = [
        ["id", "patient_id", "label", "logit_None", "logit_NA"],
        ["1", "1", "None", "1", "0"],
        ["2", "2", "NA", "0", "2"],
    ]
    assert calibrate_table(save_rows(rows, tmp_path / "t.csv"), as_policy({"alpha": 0.5})).classes == ("None", "NA")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["Zürich", "É", "São Paulo", "Øre", "Weiß", "naïve – “x”", "µ°", "Ñandú", "€™†"])
def test_accents_survive_in_a_tiny_table(word, encoding, tmp_path):
    assert read_table(save_rows([["id"], [word]], tmp_path / "t.csv", encoding)).column("id") == [word]


@pytest.mark.parametrize("cell", ["−132.105", "−1.5,−2.25,−3", "≥5", "日本語", "😀😀", "\x1b[31mé\x1b[0m"])
def test_utf_8_is_never_taken_for_windows_1252(cell, tmp_path):
    path = save_rows([["id", "x"], *([n, cell] for n in range(40))], tmp_path / "t.csv")
    assert set(read_table(path).column("x")) == {cell}


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    rows = "".join(f"{n},{n}\n" for n in range(600))
    (tmp_path / "t.csv").write_text(f'Title\nid,x\n"two\nlines",1\n\n{rows}last,high\n')
    with pytest.raises(InputError, match="row 605: x is 'high'"):
        read_table(tmp_path / "t.csv").numbers("x")


def test_a_workbook_keeps_what_it_shows(tmp_path):
    book = Workbook()
    for row in (["id", "patient_id", "draft"], [1234567890123456, 1.2345678901234e19, "a_x000D_\nb"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx")
    assert (table.column("id"), table.column("draft")) == (["1234567890123456"], ["a\r\nb"])
    with pytest.raises(InputError, match=r"row 2: the patient_id .* has rounded"):
        table.column("patient_id")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xls", b"\xd0\xcf\x11\xe0\0", "Save it as xlsx or CSV"),
        ("t.xlsx", b"id\n1\n", "not a readable xlsx"),
        ("t.csv", "id\n1\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("t.csv", b'id,x\n1,a\n2,"b\n3,c\n', "row 3: .*stray quote"),
    ],
)
def test_a_file_that_is_no_table_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30, deadline=None)
@given(text=st.text("='+-@ a1,;\"é日\n\t"), number=st.floats())
def test_what_is_written_reads_back_and_starts_no_formula(ending, text, number, tmp_path):
    path = tmp_path / f"t.{ending}"
    write_table(path, ["id", "@text", "number"], [["007", text, number], ["\t=1\0", Path("=1+1"), -math.inf]])
    table = read_table(path)
    assert (table.column("id"), table.column("@text")) == (["007", "=1"], [text.strip(), "=1+1"])
    assert table.numbers("number").tolist() == pytest.approx([number, -math.inf], rel=0, abs=0, nan_ok=True)
    if ending == "xlsx":
        cells = [str(cell or "") for row in load_workbook(path).active.values for cell in row]
    else:
        cells = pd.read_csv(path, sep="\t" if ending == "tsv" else ",", header=None, na_filter=False).to_numpy().flat
    for cell in cells:
        assert not cell.lstrip().startswith(tuple("=+-@")) or math.isfinite(float(cell))


def test_an_emptied_patient_id_column_is_warned_of(tmp_path):
    write_table(tmp_path / "scores.csv", ROWS[0], edited("patient_id", lambda n, cell: "")[1:])
    with pytest.warns(UserWarning, match="promised per image"):
        calibrate_table(tmp_path / "scores.csv", POLICY)
