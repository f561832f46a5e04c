import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import config, dcmread, uid

from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.selection import Selection
from monai_conformal.reports.formats import picture, write_report
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.reports.report import ModelInfo
from tests.reports.examples import (
    MODEL,
    POLICY,
    RATES,
    SICK,
    TASKS,
    UNCLEAR,
    UNSCORED,
    assert_valid,
    calibrated,
    calibration,
    image,
    report,
    run,
    uids,
)

JAPANESE = "Yamada^Tarou=山田^太郎=やまだ^たろう"


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("logits", [SICK, UNSCORED])
def test_every_kind_is_valid(tmp_path, task, logits):
    fitted = calibration(task)
    built = report(image(logits, fitted, tmp_path), fitted=fitted)
    paths = write_report(built, tmp_path / "out")
    assert_valid(paths)
    assert json.loads(paths["json"].read_text("utf-8")) == built.record()
    assert {kind: dcmread(paths[kind]).SOPInstanceUID for kind in ("sr", "picture")} == uids(built)


def test_a_replacement_of_several_images_is_valid_and_agrees_with_its_sources(tmp_path):
    images = [image(SICK, folder=tmp_path), image(UNCLEAR, folder=tmp_path)]
    write_report(first := report(images[0]), tmp_path / "out")
    paths = write_report(report(*images, replaces=first.record()), tmp_path / "out")
    assert_valid(paths)
    assert set((tmp_path / "out").iterdir()) == set(paths.values())
    assert dcmread(paths["picture"]).ReferencedImageSequence[0].ReferencedSOPInstanceUID == uids(first)["picture"]
    status, lines = run("dcentvfy", paths["sr"], paths["picture"], *(each.file for each in images))
    assert (status, [line for line in lines if "Error" in line]) == (0, [])


@pytest.mark.parametrize(
    "tags",
    [
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "LossyImageCompression": "01", "BurnedInAnnotation": "YES"},
        {"SOPClassUID": uid.DermoscopicPhotographyImageStorage},
        {"SOPClassUID": "1.2.392.200036.9125.1.1.2"},
        dict.fromkeys(["StudyID", "AccessionNumber", "PatientBirthDate", "PatientSex", "PatientName", "PatientID"]),
        {"PatientAge": "42", "PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "00010101"},
    ],
)
def test_unusual_sources_give_valid_reports_that_are_never_scored_again(tmp_path, tags):
    source = image(folder=tmp_path, **tags)
    paths = write_report(report(source), tmp_path)
    assert_valid(paths)
    reasons = [Selection().reason_to_skip(read_header(path)) for path in (source.file, paths["sr"], paths["picture"])]
    assert reasons == [None, "not an image", "written by monai-conformal"]


@pytest.mark.parametrize(
    ("character_set", "name"),
    [(["", "ISO 2022 IR 87"], JAPANESE), ("ISO_IR 100", "Müller^Zoë"), ("ISO_IR 144", "Иванов^Иван")],
)
def test_names_and_signs_arrive_intact(tmp_path, character_set, name):
    source = image(folder=tmp_path, SpecificCharacterSet=character_set, PatientName=name)
    model = replace(MODEL, notice="For patients ≥ 18 years.")
    paths = write_report(report(replace(source, header=read_header(source.file)), model=model), tmp_path)
    assert_valid(paths)
    for kind in ("sr", "picture"):
        assert (dcmread(paths[kind]).SpecificCharacterSet, dcmread(paths[kind]).PatientName) == ("ISO_IR 192", name)
    assert model.notice.encode() in paths["sr"].read_bytes()


def test_long_and_non_latin_names_of_classes_and_models_are_valid_and_read_back(tmp_path):
    classes = ["気胸", "a class with a name far longer than a code value " * 2 + "end", "back\\slash", "größer"]
    findings = {name: {"classes": [name], **RATES} for name in classes}
    fitted = calibrated({"alpha": 0.1, "findings": findings}, classes)
    built = report(image(UNSCORED, fitted), fitted=fitted, model=ModelInfo("胸部/" * 30, "", "f" * 64))
    paths = write_report(built, tmp_path)
    assert_valid(paths)
    read = read_sr(dcmread(paths["sr"]))
    assert (read["set"], list(read["findings"]), read["group"]) == (list(built.decision.set), classes, {})


def test_a_policy_without_findings_gives_a_valid_report(tmp_path):
    fitted = calibrated({key: value for key, value in POLICY.items() if key != "findings"})
    built = report(fitted=fitted)
    assert built.wording.summary[0] == "Differential: Pneumothorax."
    assert_valid(write_report(built, tmp_path))


JUNK = st.text(max_size=90) | st.text("0123456789.:-^=\\ \t\0YM山é", max_size=90)
UIDS = st.sampled_from(["../../x", "1.2\\1.3", "1.2 3", ".1", "1.2.3"])
MESSY = st.fixed_dictionaries(
    {
        **dict.fromkeys(["PatientName", "ReferringPhysicianName", "PatientID", "IssuerOfPatientID"], st.none() | JUNK),
        **dict.fromkeys(["StudyID", "AccessionNumber", "StudyDescription", "PatientSex"], st.none() | JUNK),
        **dict.fromkeys(["StudyDate", "PatientBirthDate"], st.none() | JUNK | st.dates().map(str)),
        **dict.fromkeys(["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"], UIDS),
        "StudyTime": st.none() | JUNK | st.times().map(str),
        "PatientAge": st.none() | JUNK | st.from_regex(r"[0-9]{1,3}[DWMY]?", fullmatch=True),
    }
)


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@settings(max_examples=30)
@given(tags=MESSY)
def test_any_header_gives_valid_objects_inside_the_folder(tmp_path_factory, tags):
    folder = tmp_path_factory.getbasetemp() / "messy"
    paths = write_report(report(image(**tags)), folder)
    # dciodvfy counts a value's bytes. The standard and pydicom count characters, and those of each script of a name.
    assert_valid(paths, but="Length invalid for this VR")
    with config.strict_reading():
        assert all(element.VM <= 2 for element in dcmread(paths["sr"]).iterall())
    for path in paths.values():
        assert path.resolve().parent == folder.resolve()
        path.unlink()


def test_writing_a_report_again_gives_the_same_bytes(tmp_path):
    built = report(image(folder=tmp_path))
    one, other = (write_report(built, tmp_path / name) for name in "ab")
    assert all(one[kind].read_bytes() == other[kind].read_bytes() for kind in one)


def test_a_failed_write_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in write_report(report(), tmp_path).values()}

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(picture, "secondary_capture", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_report(report(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
