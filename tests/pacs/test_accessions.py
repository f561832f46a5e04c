import pytest

from monai_conformal.errors import InputError
from monai_conformal.pacs.accessions import read_accessions
from monai_conformal.tables.table import write_table


@pytest.mark.parametrize(
    "text",
    [
        "007\r\nA2\r\n",
        "exam\n007\n\nA2\n007\n",
        'Export\n\nreport;"Accession No."\n"a, b";007\nc;A2\n',
        "id,AccessionNumber\n1,007\n2,A2\n",
        "report\tID\nx\t007\ny\tA2\n",
    ],
)
def test_the_numbers_are_read_as_text(tmp_path, text):
    (tmp_path / "list.csv").write_text(text, newline="")
    assert read_accessions(tmp_path / "list.csv") == ("007", "A2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exam,report\n1,x\n", "no column 'accession' or 'id'"),
        ("accession\nA1\nA*\n", r"list.csv, row 3: 'A\*' is not an accession number"),
        ("accession\n1.23E+15\n", "rounded its digits"),
        ("accession,report\nA1\n", "list.csv, row 2"),
        ("accession\n", "has no accession numbers"),
    ],
)
def test_a_table_that_would_fetch_other_studies_is_refused(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_accessions(tmp_path / "list.csv")


def test_a_workbook_needs_no_column_id(tmp_path):
    write_table(tmp_path / "list.xlsx", ["report", "Accession Number"], [("x", "007"), ("y", "A2")])
    assert read_accessions(tmp_path / "list.xlsx") == ("007", "A2")
