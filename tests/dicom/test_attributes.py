import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid

from monai_conformal.dicom.attributes import read_attribute, read_attributes
from monai_conformal.dicom.header import read_header
from monai_conformal.errors import InputError
from tests.images import radiograph, save


@pytest.fixture
def stored(tmp_path):
    """A header as it comes back from a file."""
    return lambda dataset=None, **tags: read_header(save(dataset or radiograph(**tags), tmp_path / "image"))


def coded(meaning, value="1"):
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "SCT", meaning
    return [item]


@pytest.mark.parametrize(
    ("age", "born", "seen", "expected"),
    [
        ("045Y", "", "20200101", "45"),
        ("018M", "", "20200101", "1.5"),
        ("42", "", "20200101", "42"),
        ("22Y", "", "20200101", "22"),
        ("052W", "", "20200101", "0.997"),
        (None, "19700102", "20200101", "49"),
        (None, "19700101", "20200101", "50"),
        ("", "1970.01.01", "20200101", "50"),
        (None, "20190701", "20200101", "0.504"),
        ("412Y", "19700101", "20200101", "50"),
        (None, "00010101", "00010101", ""),
        (None, "00000000", "20200101", ""),
        (None, "19000101", "20200101", ""),
        (None, "20200101", "20200101", ""),
        (None, "20210101", "20200101", ""),
        (None, "19700101", "", ""),
        ("412Y", "", "20200101", ""),
        ("000Y", "", "20200101", ""),
        ("old", "", "20200101", ""),
    ],
)
def test_age(stored, age, born, seen, expected):
    header = stored(PatientAge=age, PatientBirthDate=born, StudyDate=seen)
    assert read_attribute(header, "age") == read_attribute(header, "PatientAge") == expected


@given(st.text("0123456789YMWD .-e", max_size=6), st.text("0129.", max_size=10))
def test_an_age_is_plausible_or_unknown(age, born):
    text = read_attribute(radiograph(PatientAge=age, PatientBirthDate=born), "age")
    assert text == "" or 0 < float(text) <= 120


@pytest.mark.parametrize(
    ("sex", "expected"), [("U", ""), ("Female", "F"), ("", ""), (None, ""), ("m", "M"), ("O", "O"), ("F\\M", "")]
)
def test_sex(stored, sex, expected):
    assert read_attribute(stored(PatientSex=sex), "sex") == expected


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("tag", "vr", "value"),
    [(0x00102160, "SH", "Māori"), (0x00102161, "SQ", coded("Māori")), (0x00102162, "UC", "Māori")],
)
def test_ethnicity_from_each_of_its_places(stored, syntax, tag, vr, value):
    dataset = radiograph(SpecificCharacterSet="ISO_IR 192")
    dataset.add_new(tag, vr, value)
    dataset.file_meta.TransferSyntaxUID = syntax
    assert read_attribute(stored(dataset), "ethnicity") == "Māori"


@pytest.mark.parametrize("name", ["Manufacturer", "manufacturer", "0008,0070", "(0008, 0070)", "00080070"])
def test_any_keyword_or_tag_is_keyed_as_written(stored, name):
    assert read_attributes(stored(Manufacturer="Acme "), [name])[name] == "Acme"


def test_several_values_file_meta_and_absent_tags(stored):
    told = read_attributes(stored(), ["PatientOrientation", "TransferSyntaxUID", "0009,1001"])
    assert list(told.values())[-3:] == ["L\\F", uid.ExplicitVRLittleEndian, ""]


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'Manufacturer'"):
        read_attribute(Dataset(), "Manufactuer")


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, "PA"),
        ({"ViewPosition": "LL"}, "LL"),
        ({"ViewPosition": None}, ""),
        ({"ViewPosition": "", "SeriesDescription": "Thorax a.p."}, "AP"),
        ({"ViewPosition": "", "SeriesDescription": "Chest PA and lateral"}, ""),
        ({"ViewPosition": "", "ViewCodeSequence": coded("postéro-antérieure", "272479007")}, "PA"),
        ({"SeriesDescription": "Chest PA and lateral"}, "PA"),
        ({"SeriesDescription": "CHEST_LAT"}, "LATERAL"),
        ({"ViewCodeSequence": coded("left lateral")}, "LATERAL"),
        ({"PatientOrientation": ["A", "F"]}, "LATERAL"),
        ({"Modality": "MG", "ViewPosition": "MLO", "PatientOrientation": ["A", "FR"]}, "MLO"),
    ],
)
def test_view(stored, tags, expected):
    assert read_attribute(stored(**tags), "view") == expected
