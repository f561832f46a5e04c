"""A workbook reads the same with calamine as with openpyxl."""

from datetime import date, datetime, time, timedelta
from zipfile import ZipFile

import pytest
from openpyxl import Workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

from monai_conformal import InputError, calibrate
from monai_conformal.tables import workbooks
from monai_conformal.tables.table import read_table, write_table

VALUES = [
    *(7, -0.1, 1e-7, 1e22, 123456789012345, True, None, " é & <b> ", "two\nlines", "007", "#N/A", "#DIV/0!", "=1+1"),
    *(date(2024, 2, 29), datetime(1961, 3, 4, 5, 6, 7), time(8, 30), timedelta(hours=30)),
]


def saved(path, values, edit=(b"", b""), epoch=CALENDAR_WINDOWS_1900, formats=()):
    book = Workbook()
    book.epoch, sheet = epoch, book.create_sheet()
    for row in [[], [None, "March"], [None, "id", "x"], *([None, n, value] for n, value in enumerate(values))]:
        sheet.append(row)
    for row, number_format in enumerate(formats, start=4):
        sheet.cell(row, 3).number_format = number_format
    book.save(path.with_suffix(".zip"))
    with ZipFile(path.with_suffix(".zip")) as source, ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(*edit))
    return path


def content(path):
    table = read_table(path)
    return table.columns, table.column("x"), [*map(table.where, range(len(table)))]


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
def test_both_readers_give_the_same_cells(epoch, tmp_path, monkeypatch):
    formats = ["0", "0.00%", '0 "days"', "#,##0", "@", r"0\y", "dd.mm.yyyy", "[Red]0.0"]
    path = saved(tmp_path / "t.xlsx", [45000] * len(formats) + VALUES, epoch=epoch, formats=formats)
    with path.open("rb") as file:
        assert workbooks._suits_calamine(file)
    quick = content(path)
    monkeypatch.setattr(workbooks, "_suits_calamine", lambda _: False)
    assert quick == content(path)
    assert {"#N/A", "2024-02-29 00:00:00"} < set(quick[1])


@pytest.mark.parametrize(
    ("value", "options", "text"),
    [
        (7, {"formats": ["00000"]}, "00007"),
        (77, {"edit": (b">77<", b">9007199254740993<")}, "9007199254740993"),
        ("a_x0000_b", {}, "a_x0000_b"),
        (77, {"edit": (b"</sheetData>", b'<row r="99"><c r="XFD99"><v>1</v></c></row></sheetData>')}, "77"),
        ("abc", {"edit": (b"<t>abc</t>", b"<r><t>no </t></r><r><t>effusion</t></r>")}, "no effusion"),
    ],
    ids=["zeros in front", "many digits", "an escape", "a cell far away", "a space between formats"],
)
def test_what_calamine_would_change_is_kept(value, options, text, tmp_path):
    path = saved(tmp_path / "t.xlsx", [value], **options)
    with path.open("rb") as file:
        assert not workbooks._suits_calamine(file)
    assert read_table(path).column("x") == [text]


@pytest.mark.parametrize("edit", [(b"</row></sheetData>", b"<"), (b">77<", b">many<"), (b'r="C4"', b'r="4C"')])
def test_a_damaged_sheet_is_refused(edit, tmp_path):
    with pytest.raises(InputError, match="not a readable xlsx"):
        read_table(saved(tmp_path / "t.xlsx", [77], edit))


@pytest.mark.parametrize(
    ("value", "options"), [("#DIV/0!", {}), (-1, {"formats": ["dd.mm.yyyy"]}), (45, {"formats": ["dd.mm.yyyy"]})]
)
def test_an_error_or_a_date_is_no_number(value, options, tmp_path):
    with pytest.raises(InputError, match=r"row 4: x is .* Give a number"):
        read_table(saved(tmp_path / "t.xlsx", [value], **options)).numbers("x")


def test_a_stored_nan_is_an_empty_cell(tmp_path):
    assert read_table(saved(tmp_path / "t.xlsx", [77], (b">77<", b">NaN<"))).column("x") == [""]


@pytest.mark.parametrize(
    "labels", [(1, 0, "#N/A"), (1, 0, -1), ("yes", "no", "unknown"), ("mel", "mel", "#N/A"), (1, 1, "#DIV/0!")]
)
def test_a_gap_in_the_labels_is_not_the_second_class(labels, tmp_path):
    rows = [(n, n, labels[n % 3], n / 60) for n in range(60)]
    write_table(path := tmp_path / "t.xlsx", ["id", "patient_id", "label", "prob_mel"], rows)
    with pytest.raises(InputError, match=f"row 4, .*the label is '{labels[2]}'"):
        calibrate({"alpha": 0.1}, path)


def test_the_labels_1_and_2_need_a_column_that_is_named_after_one_of_them(tmp_path):
    rows = [(n, n, 1 + n % 2, n / 60) for n in range(60)]
    write_table(path := tmp_path / "t.xlsx", ["id", "patient_id", "label", "prob_mel"], rows)
    with pytest.raises(InputError, match="The labels are 1 and 2, and either could mean mel"):
        calibrate({"alpha": 0.1}, path)
    write_table(path, ["id", "patient_id", "label", "prob_2"], rows)
    assert calibrate({"alpha": 0.1}, path).classes == ("1", "2")
