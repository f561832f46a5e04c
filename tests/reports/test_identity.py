import pytest

from monai_conformal.reports.identity import patient_and_study, source_warnings
from monai_conformal.reports.valid import is_uid
from tests.images import radiograph


@pytest.mark.parametrize(
    ("keyword", "given", "written"),
    [
        *[("PatientAge", age, age) for age in ("045Y", "001Y", "018M", "001M", "007M", "005D", "030D")],
        ("PatientAge", "42", "042Y"),
        ("PatientAge", "22Y", "022Y"),
        ("PatientAge", "412Y", None),
        ("PatientSex", "Female", "F"),
        ("PatientSex", "U", ""),
        ("PatientSex", None, ""),
        ("PatientBirthDate", "1970-02-03", "19700203"),
        ("PatientBirthDate", "00000000", ""),
        ("PatientBirthDate", "19700231", ""),
        ("PatientBirthDate", None, ""),
        ("StudyDate", "2020.01.02", "20200102"),
        ("StudyTime", "12:30:05", "123005"),
        ("StudyTime", "256100", ""),
        ("StudyID", None, ""),
        ("AccessionNumber", None, ""),
        ("AccessionNumber", "A" * 16, "A" * 16),
        ("AccessionNumber", "A" * 17, ""),
        ("PatientID", "one\\two", ""),
        ("PatientName", "a^b^c^d^e^f", "a^b^c^d^e"),
        ("PatientName", "x" * 80, "x" * 64),
        ("PatientName", "Hasegawa^Shinnosuke=長谷川^慎之介=はせがわ^しんのすけ", "Hasegawa^Shinnosuke=長谷川^慎之介"),
        ("PatientName", "Константинопольский^Александр^Владимирович", "Константинопольский^Александр"),
        ("StudyDescription", "Chest\tPA", "Chest PA"),
        ("StudyDescription", "x" * 80, "x" * 61 + "..."),
    ],
)
def test_a_value_is_kept_corrected_or_left_out(keyword, given, written):
    assert patient_and_study(radiograph(**{keyword: given})).get(keyword) == written


@pytest.mark.parametrize("invalid", ["1.2.03", "../x", "1." + "2" * 70, "1..2", "9.1"])
def test_an_invalid_study_uid_always_gives_the_same_valid_one_and_a_note(invalid):
    one, other = (patient_and_study(radiograph(StudyInstanceUID=invalid)).StudyInstanceUID for _ in range(2))
    assert one == other
    assert is_uid(one)
    [note] = source_warnings(radiograph(StudyInstanceUID=invalid))
    assert "study UID is not valid" in note


def test_values_that_are_merely_absent_need_no_note():
    assert source_warnings(radiograph(PatientID=None, AccessionNumber=None)) == []
