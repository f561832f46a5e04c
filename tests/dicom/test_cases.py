import pytest
from pydicom import uid

from monai_conformal.dicom.cases import COPY, NOT_DICOM, FileTally, gather_cases
from monai_conformal.dicom.header import find_files
from monai_conformal.dicom.history import HISTORY_FILE, PLAN_FILE, STUDIES_FILE
from monai_conformal.dicom.selection import Input, Selection
from tests.images import cut, radiograph, save

FRONTAL = Selection(view=["PA", "AP"])


def found(*files):
    tally = FileTally()
    return *gather_cases(files, FRONTAL, Input(), ["Modality"], tally), tally


def test_each_file_is_a_case_skipped_or_named(tmp_path):
    (text := tmp_path / "notes.txt").write_text("hello")
    good, broken = save(radiograph(), tmp_path / "good"), cut(save(radiograph(), tmp_path / "broken"))
    lateral = save(radiograph(ViewPosition="LL"), tmp_path / "lateral")
    (case,), unusable, tally = found(broken, text, lateral, good)
    assert (case.files, case.attributes["Modality"], unusable) == ((good,), "CR", [broken])
    assert tally.skipped == {NOT_DICOM: 1, "view is not PA or AP": 1}
    assert [str(error).split(":")[0] for error in tally.unreadable] == [str(broken)]


def test_a_damaged_file_counts_only_if_it_may_be_for_the_model(tmp_path):
    lateral = cut(save(radiograph(ViewPosition="LL"), tmp_path / "lateral"))
    view_lost = cut(save(radiograph(), tmp_path / "early"), 500)
    _, unusable, tally = found(lateral, view_lost)
    assert (unusable, len(tally.unreadable)) == ([view_lost], 2)


def test_copies_in_any_lossless_syntax_are_one_case(tmp_path):
    dataset = radiograph()
    files = [save(dataset, tmp_path / name) for name in "ab"]
    dataset.compress(uid.RLELossless, generate_instance_uid=False)
    files.append(save(dataset, tmp_path / "c"))
    (case,), unusable, tally = found(*files)
    assert ([*case.files, *case.copies], unusable, tally) == (files, [], FileTally(skipped={COPY: 2}))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_sound_copy_stands_in_for_a_damaged_one(tmp_path, order, is_cut):
    dataset = radiograph()
    good = save(dataset, tmp_path / "good")
    dataset.PixelData = dataset.PixelData[:1000]
    bad = save(dataset, tmp_path / "bad")
    (case,), unusable, tally = found(*[good, cut(bad) if is_cut else bad][::order])
    assert (case.files, unusable) == ((good,), [])
    assert [str(error).split(":")[0] for error in tally.unreadable] == [str(bad)]


@pytest.mark.parametrize("change", [{"seed": 1}, {"PatientSex": "M"}])
def test_different_images_under_one_uid_are_named(tmp_path, change):
    same = {"SOPInstanceUID": "1.2.3", "StudyInstanceUID": "1.2", "PatientID": "P"}
    one, other = save(radiograph(**same), tmp_path / "one"), save(radiograph(**same, **change), tmp_path / "other")
    cases, unusable, tally = found(one, other)
    assert (len(cases), unusable) == (1, [other])
    assert f"{other}: differs from {one}" in str(tally.unreadable[0])


def test_the_records_of_a_fetch_are_not_counted_as_skipped(tmp_path):
    save(radiograph(), tmp_path / "fetched/study/a.dcm")
    for name in (f"fetched/{HISTORY_FILE}", f"fetched/{PLAN_FILE}", f"fetched/{STUDIES_FILE}", STUDIES_FILE):
        (tmp_path / name).write_text("[]")
    tally = FileTally()
    cases, _ = gather_cases(find_files(tmp_path), Selection(), Input(), (), tally)
    assert (len(cases), tally.skipped, tally.not_dicom) == (1, {NOT_DICOM: 1}, [tmp_path / STUDIES_FILE])
