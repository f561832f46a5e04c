"""What docs/tables.md states is what is refused."""

from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from openpyxl import Workbook

from monai_conformal import Draft, InputError, calibrate, calibrate_gate, settings, stored
from monai_conformal.calibration.api import calibrate_table
from monai_conformal.gate import drafts
from monai_conformal.tables import groups
from monai_conformal.tables import rows as table_rows
from monai_conformal.tables import table as tables
from monai_conformal.tasks import as_policy, class_policy
from tests.scores import save_rows


def test_the_page_states_each_limit():
    page = (Path(__file__).parents[1] / "docs/tables.md").read_text(encoding="utf-8")
    for module in (settings, stored, drafts, groups, class_policy, table_rows, tables):
        for name in filter(lambda name: name.startswith("MAX_"), vars(module)):
            assert f" {getattr(module, name):,} " in page, name


@pytest.mark.parametrize(
    ("name", "megabytes", "read"),
    [("t.csv", 1000, tables.read_table), ("t.xlsx", 100, tables.read_table), ("p.yaml", 1, as_policy)],
)
def test_a_large_file_is_refused_unread(name, megabytes, read, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * 10**6 + 1)
    with pytest.raises(InputError, match=f"{name} is larger than the limit of {megabytes} MB"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\n" + "a\n" * 11, "past the limit of 10 rows.*Split it"),
        ("id,a,b,c\n" + "1,2,3,4\n" * 6, "20 cells.*Split it"),
        ("id\n" + "\n" * 12, "Remove its empty rows"),
        ("id" + "," * tables.MAX_COLUMNS, "limit of 16,384 columns"),
        ("id\n" + "," * table_rows.MAX_LINE_CHARACTERS + "\n", "line past the limit"),
        ("id\n" + "a" * 131_073, r"row 2: field larger than field limit \(131072\)"),
    ],
    ids=["rows", "cells", "empty rows", "columns", "line", "cell"],
)
def test_a_table_past_a_limit(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 10)
    monkeypatch.setattr(tables, "MAX_CELLS", 20)
    (tmp_path / "t.csv").write_text("id,a\n" + "1,2\n\n" * 10)
    assert len(tables.read_table(tmp_path / "t.csv")) == 10
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        tables.read_table(tmp_path / "t.csv")


def test_a_workbook_that_inflates(tmp_path):
    with ZipFile(tmp_path / "t.xlsx", "w", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 11 * 10**6)
    with pytest.raises(InputError, match=r"t\.xlsx unpacks to 11 MB"):
        tables.read_table(tmp_path / "t.xlsx")


def test_a_small_workbook_that_spans_a_whole_sheet(tmp_path, monkeypatch):
    book = Workbook()
    book.active["A1"], book.active["XFD1"], book.active["A1048576"] = "id", "last", "a"
    book.save(tmp_path / "t.xlsx")
    monkeypatch.setattr(tables, "MAX_CELLS", 10**5)
    with pytest.raises(InputError, match="Remove its empty rows"):
        tables.read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(("classes", "sites", "message"), [(2001, 1, "2,001 classes"), (2, 1001, "1,001 groups")])
def test_too_many_classes_or_groups(classes, sites, message, tmp_path):
    header = ["id", "label", "site", *(f"logit_{n}" for n in range(classes))]
    path = save_rows([header, *([n, 0, n, *[-1] * classes] for n in range(sites))], tmp_path / "t.csv")
    with pytest.raises(InputError, match=f"t.csv.*{message}.*limit"):
        calibrate_table(path, as_policy({"alpha": 0.1, "groups": "site", "one_per_patient": False}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alpha: " + "[" * 20 + "]" * 20, "limit of 20 levels"),
        ("alpha: &a [*a]", "limit of 50,000 values"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "50,000 values"),
        (f"alpha: &a {'x' * 10_000}\nclasses: [{'*a, ' * 500}]", "50,000 values"),
        (f"alpha: 0.1\nclasses: {list(range(2001))}", "classes: has 2001 entries, and the limit is 2,000"),
    ],
    ids=["levels", "endless", "doubling", "long text", "classes"],
)
def test_yaml_past_a_limit(text, message, tmp_path):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=f"p.yaml.*{message}"):
        as_policy(tmp_path / "p.yaml")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": "a" * 20_001}, "limit of 20,000 characters"),
        ({"samples": ("a" * 20_001,)}, "limit of 20,000 characters"),
        ({"reference": "a" * 20_001}, "limit of 20,000 characters"),
        ({"samples": ("a",) * 51}, "at most 50"),
    ],
    ids=["draft", "sample", "reference", "samples"],
)
def test_a_draft_past_a_limit(fields, message):
    with pytest.raises(InputError, match=f"'d1'.*{message}"):
        calibrate_gate({"fdr": 0.1}, [Draft("d1", **{"text": "a", "reference": "a", "score": 1} | fields)])


def test_a_gates_groups_are_counted_before_the_references_are_read():
    unreferenced = [Draft(str(n), "a", score=1, attributes={"site": n}) for n in range(1001)]
    with pytest.raises(InputError, match="1,001 groups; the limit"):
        calibrate_gate({"fdr": 0.1, "groups": "site"}, unreferenced)


def test_a_calibration_that_could_not_be_read_again_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MAX_MEGABYTES", 0)
    with pytest.raises(InputError, match="would be past the limit"):
        calibrate({"alpha": 0.5}, logits=[[2, 0], [0, 2]], labels=[0, 1]).save(tmp_path / "c.json")
    assert not list(tmp_path.iterdir())
