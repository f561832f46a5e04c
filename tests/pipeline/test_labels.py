import pytest

from monai_conformal.dicom.cases import FileTally, gather_cases
from monai_conformal.dicom.selection import Input, Selection
from monai_conformal.errors import InputError
from monai_conformal.pipeline.labels import LabelTable
from tests.images import radiograph, save

pytestmark = pytest.mark.filterwarnings("ignore:.*has no row for")

IMAGES = {  # SOP, series and study UID, accession number, patient
    "a/IM1.dcm": ("1.1.1.1", "1.1.1", "1.1", "007", 0),
    "a/second.dcm": ("1.1.2.1", "1.1.2", "1.1", "007", 0),
    "b/IM1.dcm": ("1.2.1.1", "1.2.1", "1.2", "shared", 1),
    "1.1.9": ("1.3.1.1", "1.3.1", "1.3", "shared", 2),
    "c/8.dcm": ("1.4.1.1", "1.4.1", "1.4", "", 3),
    "c/9.dcm": ("1.5.1.1", "1.5.1", "1.5", "8", 3),
}


@pytest.fixture
def join(tmp_path):
    keywords = ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "AccessionNumber", "seed")
    files = [save(radiograph(**dict(zip(keywords, row, strict=True))), tmp_path / name) for name, row in IMAGES.items()]

    def joined(text):
        (tmp_path / "labels.csv").write_text(text)
        cases, _ = gather_cases(files, Selection(), Input(), (), FileTally())
        kept = LabelTable(tmp_path / "labels.csv").attach(cases, tmp_path)
        return {case.files[0].relative_to(tmp_path).as_posix(): case.attributes for case in kept}

    return joined


@pytest.mark.parametrize(
    ("name", "files"),
    [
        *[(name, ["a/second.dcm"]) for name in ("second.dcm", "second", "a\\second.dcm", "1.1.2.1", "1.1.2")],
        *[(name, ["a/IM1.dcm", "a/second.dcm"]) for name in ("1.1", "007")],
        ("b/IM1", ["b/IM1.dcm"]),
        ("1.1.9", ["1.1.9"]),
    ],
)
def test_every_kind_of_id(join, name, files):
    cases = join(f"ID,Label,site\n{name},other,east\n")
    assert {file: (told["label"], told["site"]) for file, told in cases.items()} == dict.fromkeys(
        files, ("other", "east")
    )


@pytest.mark.parametrize("name", ["IM1", "shared", "8"])
def test_ambiguous_ids_are_refused(join, name):
    with pytest.raises(InputError, match=f"row 2: the id '{name}' is ambiguous"):
        join(f"id,label\n{name},other\n")


def test_an_accession_number_does_not_join_the_studies_of_unnamed_patients(tmp_path):
    files = [save(radiograph(PatientID="", AccessionNumber="A1"), tmp_path / name) for name in "ab"]
    (tmp_path / "labels.csv").write_text("id,label\nA1,other\n")
    with pytest.raises(InputError, match="'A1' is ambiguous"):
        LabelTable(tmp_path / "labels.csv").attach(
            gather_cases(files, Selection(), Input(), (), FileTally())[0], tmp_path
        )


def test_rows_for_one_image_must_agree(join):
    with pytest.warns(UserWarning, match="in several rows, and count once: 'second'"):
        assert len(join("id,label\nsecond,a\nsecond,a\n1.1,a\n")) == 2
    with pytest.raises(InputError, match=r"row 2 \('second'\) and row 3 \('1.1'\) both name .*second.dcm"):
        join("id,label\nsecond,a\n1.1,b\n")


def test_what_finds_no_partner_is_named(join):
    with pytest.warns(UserWarning, match="labels.csv") as caught:
        assert list(join("id,label\nsecond,\nlost,b\n,c\n")) == ["a/second.dcm"]
    unmatched, unlabelled, blank = (str(warning.message) for warning in caught)
    assert "'lost' (row 3), '' (row 4)" in unmatched
    assert "5 of the images, which are left out" in unlabelled
    assert "9.dcm" in unlabelled
    assert "the label is empty for 1 of the images" in blank
    assert "second.dcm" in blank


@pytest.mark.parametrize(("typed", "meant"), [("7", "007"), ("Second.DCM", "second.dcm")])
def test_a_near_miss_is_told_and_not_taken(join, typed, meant):
    with pytest.raises(InputError, match=f"Is '{typed}' meant to be '{meant}'"):
        join(f"id,label\n{typed},a\n")


def test_a_file_name_from_macos_is_found(tmp_path):
    cases, _ = gather_cases([save(radiograph(), tmp_path / "Zu\u0308rich.dcm")], Selection(), Input(), (), FileTally())
    (tmp_path / "labels.csv").write_text("id,label\nZürich,None\n", encoding="utf-8")
    assert [case.attributes["label"] for case in LabelTable(tmp_path / "labels.csv").attach(cases, tmp_path)] == [
        "None"
    ]


def test_a_table_without_labels_leaves_no_image_out(join):
    assert len(join("id,site\nsecond,east\n")) == len(IMAGES)


def test_a_table_that_names_no_image_is_refused(join):
    with pytest.raises(InputError, match="no id names an image"):
        join("id,label\nlost,a\n")


def test_columns_that_we_write_too(join):
    with pytest.warns(UserWarning, match="labels.csv") as caught:
        cases = join("id,label,Sex,age,ethnicity,Patient ID,model,logit_a\nsecond,a,female,60,Sámi,true-id,m,1\n")
    told = cases["a/second.dcm"]
    assert [told[key] for key in ("sex", "age", "ethnicity", "patient_id")] == ["F", "45", "Sámi", "true-id"]
    assert not {"Sex", "Patient ID", "model", "logit_a"} & set(told)
    starts = [str(warning.message).split(": ")[1].split()[0] for warning in caught]
    assert starts == ["left", "age", "Patient", "has"]


def test_a_column_of_accession_numbers_names_no_file(join):
    assert list(join("Accession Number,label\n8,other\n")) == ["c/9.dcm"]
    with pytest.raises(InputError, match="in a column id"):
        join("Accession Number,label\n9,other\n")


def test_a_row_number_that_names_another_image_than_the_accession_number_is_refused(join):
    assert list(join("ID,Accession Number,label\n9,8,other\n")) == ["c/9.dcm"]
    assert list(join("ID,Accession Number,label\n9,08,other\n")) == ["c/9.dcm"]
    for accession in ("007", "7", "999"):  # another image's, that one without its zeros, and one of no image
        with pytest.raises(InputError, match="row 2: the id and the accession number name different studies"):
            join(f"ID,Accession Number,label\n9,{accession},other\n")


@pytest.mark.parametrize(
    ("text", "groups", "columns"),
    [
        ("id,Pleural Effusion,Smoker\n1,Yes,No", [], ["Smoker", "label_pleural_effusion"]),
        ("id,Pleural Effusion\n1,Yes", ["pleural_effusion"], ["Pleural Effusion"]),
        ("id,Pleural Effusion\n1,left", [], ["Pleural Effusion"]),
        ("id,Pleural Effusion,label\n1,Yes,normal", [], ["Pleural Effusion", "label"]),
    ],
)
def test_a_column_named_after_a_finding_is_its_label_if_it_can_be_nothing_else(tmp_path, text, groups, columns):
    (tmp_path / "labels.csv").write_text(text)
    table = LabelTable(tmp_path / "labels.csv")
    table.read_findings(["pleural_effusion"], groups)
    assert (list(table.columns), table.is_labelled) == (columns, len(columns) == 2)
