import csv
import math

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from monai_conformal import InputError
from monai_conformal.calibration.policy import as_policy
from monai_conformal.calibration.score_tables import calibrate_table, predict_table
from monai_conformal.calibration.tables import read_table, write_table
from tests.scores import MALIGNANT, save_rows, score_rows

ROWS = score_rows()
POLICY = as_policy({"alpha": 0.1, "groups": ["sex", "site", {"attribute": "age", "bins": [50]}], "findings": MALIGNANT})


def decisions(path):
    return [decision.record() for decision in predict_table(path, calibrate_table(path, POLICY))]


def edited(column, edit, rows=ROWS):
    at = rows[0].index(column)
    return [rows[0], *([*row[:at], edit(n, row[at]), *row[at + 1 :]] for n, row in enumerate(rows[1:]))]


def workbook(path):
    book = Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [["Scores"], [], ROWS[0], *([*row[:4], int(row[4]), row[5], *map(float, row[6:])] for row in ROWS[1:])]:
        sheet.append(row)
    book.save(path.with_suffix(".xlsx"))
    return path.with_suffix(".xlsx")


def with_index(path):
    pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_csv(path)
    return path


FORMS = {
    "semicolons and decimal commas": lambda path: save_rows(
        [[cell.replace(".", ",") for cell in row] for row in ROWS], path, "cp1252", delimiter=";"
    ),
    "tabs in UTF-16": lambda path: save_rows(ROWS, path, "utf-16", delimiter="\t"),
    "a mark and quotes": lambda path: save_rows(ROWS, path, "utf-8-sig", quoting=csv.QUOTE_ALL),
    "old Mac line ends": lambda path: save_rows(ROWS, path, lineterminator="\r"),
    "a title and empty rows": lambda path: save_rows(
        [["Scores; March"], [], *ROWS[:9], [""] * 10, *ROWS[9:], []], path
    ),
    "padding": lambda path: save_rows([["", *(f" {cell} " for cell in row), ""] for row in ROWS], path),
    "other headers": lambda path: save_rows(
        [["ID", "Patient ID", "Label", "SEX", "Age", *ROWS[0][5:]], *ROWS[1:]], path
    ),
    "capitals": lambda path: save_rows([[name.upper() for name in ROWS[0]], *ROWS[1:]], path),
    "other labels": lambda path: save_rows(edited("label", lambda n, cell: cell.upper()), path),
    "ages with units": lambda path: save_rows(edited("age", lambda n, cell: [f"{cell} y", f"0{cell}Y"][n % 2]), path),
    "xlsx": workbook,
    "a pandas index": with_index,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_gives_the_clean_tables_decisions(form, tmp_path):
    clean = decisions(save_rows(ROWS, tmp_path / "clean.csv"))
    assert (clean[7]["id"], clean[0]["group"]["site"]) == ("007", "Zürich")
    assert decisions(FORMS[form](tmp_path / "saved.csv")) == clean


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (edited("logit_nv", lambda n, cell: "" if n == 3 else cell), "row 5: a score is empty"),
        (edited("logit_nv", lambda n, cell: "high" if n == 3 else cell), "row 5: logit_nv is 'high'"),
        (edited("label", lambda n, cell: "wart" if n < 2 else cell), "row 2, row 3: the label is 'wart'"),
        (edited("label", lambda n, cell: "mel|nv" if n == 0 else cell), "task: multilabel"),
        (edited("id", lambda n, cell: "000" if n == 5 else cell), "row 7: the id '000' is also that of row 2"),
        (edited("id", lambda n, cell: "" if n == 5 else cell), "row 7: the id is empty"),
        (edited("age", lambda n, cell: "old" if n == 1 else cell), "row 3: age is 'old'"),
        (edited("patient_id", lambda n, cell: "ANON"), "same patient_id"),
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
@pytest.mark.parametrize("word", ["Zürich", "É", "São Paulo", "Øre", "Weiß", "naïve – “x”", "µ°", "Ñandú"])
def test_accents_survive_in_a_tiny_table(word, encoding, tmp_path):
    assert read_table(save_rows([["id"], [word]], tmp_path / "t.csv", encoding)).column("id") == [word]


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(text=st.text("='+-@ a1,;\"é日\n").map(str.strip), number=st.floats(width=32, allow_infinity=False))
def test_what_is_written_reads_back_and_starts_no_formula(ending, text, number, tmp_path):
    path = tmp_path / f"t.{ending}"
    write_table(path, ["id", "text", "number"], [["007", text, number], ["2", "=1+1", 0.1]])
    table = read_table(path)
    assert (table.column("id"), table.column("text")) == (["007", "2"], [text, "=1+1"])
    cell = table.column("number")[0]
    assert cell == "" if math.isnan(number) else float(cell) == pytest.approx(number, rel=1e-15, abs=0)
    raw = pd.read_excel(path) if ending == "xlsx" else pd.read_csv(path, sep="\t" if ending == "tsv" else ",")
    assert raw["text"][1] == "'=1+1"


def test_an_emptied_patient_id_column_is_warned_of(tmp_path):
    write_table(tmp_path / "scores.csv", ROWS[0], edited("patient_id", lambda n, cell: "")[1:])
    with pytest.warns(UserWarning, match="each row counts as another patient"):
        calibrate_table(tmp_path / "scores.csv", POLICY)
