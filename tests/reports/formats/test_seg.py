"""The SEG and the SR that cites it, read back by highdicom and checked by dciodvfy and DCMTK."""

import json
from dataclasses import replace

import highdicom
import numpy as np
import pytest
from pydicom import dcmread, uid
from scipy.spatial.transform import Rotation

from monai_conformal import InputError, read_sr
from monai_conformal.calibration.decision import suspended
from monai_conformal.reports.formats import case_key, case_number, codes, file_suffix, format_name, write_report
from monai_conformal.reports.formats.sr_forms import sr_form
from monai_conformal.reports.formats.sr_reader import cited_instances
from monai_conformal.reports.report import Source
from monai_conformal.reports.revisions import reissued, stored_images, withdrawal
from tests.images import radiograph
from tests.reports.examples import assert_valid, run, stored_report
from tests.reports.masks import MODEL, OWN, POSSIBLE, case, report, segmenting, speckles
from tests.volumes import ct_series, enhanced, multiframe, phantom

SHAPE = (6, 24, 32)
FRAME = {"FrameOfReferenceUID": "1.2.3.9"}
OBLIQUE = Rotation.from_euler("xyz", [20, 35, 50], degrees=True).as_matrix()
LABELS = ["spleen", "cyst", "spleen (possible)", "cyst (possible)"]


def expected(logits):
    return np.moveaxis(np.concatenate([logits == OWN, logits >= POSSIBLE]), 0, -1)


def by_source(path, datasets):
    uids = [one.SOPInstanceUID for one in datasets]
    return highdicom.seg.segread(path).get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)


def written(built, folder, but=None):
    paths = write_report(built, folder / "out")
    assert_valid(paths, but)
    return paths


def series(folder, number=1, logits=None, **more):
    datasets = ct_series(series=f"1.2.3.{number}", **FRAME)
    return case(datasets, speckles(SHAPE, number) if logits is None else logits, folder, **more)


@pytest.mark.parametrize(
    ("geometry", "order"),
    [
        ({}, "F"),
        ({"orientation": (-1, 0, 0, 0, 1, 0), "step": (0, 0, -2.5)}, "C"),
        ({"orientation": OBLIQUE[:2].ravel(), "step": 2.5 * OBLIQUE[2]}, "C"),
        ({"step": (0, 0.9, 2.5)}, "F"),
    ],
    ids=["axial", "flipped", "oblique", "tilted"],
)
def test_each_voxel_of_a_series_is_on_its_image_and_at_its_place(tmp_path, geometry, order):
    datasets, logits = ct_series(**geometry, **FRAME), speckles(SHAPE)
    paths = written(report(case(datasets[::-1], logits, tmp_path, order=order)), tmp_path)
    np.testing.assert_array_equal(by_source(paths["seg"], datasets), expected(logits))
    seg, sources = dcmread(paths["seg"]), {one.SOPInstanceUID: one for one in datasets}
    assert [one.SegmentLabel for one in seg.SegmentSequence] == LABELS
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID, seg.NumberOfFrames) == ("1.2.3", "1.2.3.9", 20)
    for frame in seg.PerFrameFunctionalGroupsSequence:
        source = sources[frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert frame.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
    shared = seg.SharedFunctionalGroupsSequence[0]
    assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == datasets[0].ImageOrientationPatient
    indices = [one.FrameContentSequence[0].DimensionIndexValues for one in seg.PerFrameFunctionalGroupsSequence]
    assert indices == [[segment, place] for segment in range(1, 5) for place in range(1, 6)]
    assert shared.PixelMeasuresSequence[0].PixelSpacing == [0.5, 0.75]
    assert shared.PixelMeasuresSequence[0].SliceThickness == pytest.approx(2.5, abs=1e-3)


@pytest.mark.parametrize("is_placed", [True, False])
def test_a_multi_frame_source_is_cited_by_frame(tmp_path, is_placed):
    logits = speckles(SHAPE)
    source = enhanced(ct_series()[::-1]) if is_placed else multiframe(phantom() + 1024)
    seg = highdicom.seg.segread(written(report(case([source], logits, tmp_path)), tmp_path)["seg"])
    numbers = range(6, 0, -1) if is_placed else range(1, 7)
    read = seg.get_pixels_by_source_frame(source.SOPInstanceUID, list(numbers), assert_missing_frames_are_empty=True)
    np.testing.assert_array_equal(read, expected(logits))
    assert ("FrameOfReferenceUID" in seg) == is_placed


def photograph():
    dataset = radiograph(SOPClassUID=uid.VLPhotographicImageStorage, Modality="XC", LossyImageCompression="01")
    pixels = np.random.default_rng(0).integers(0, 255, (13, 21, 3), np.uint8)
    dataset.set_pixel_data(pixels, "RGB", 8, generate_instance_uid=False)
    return dataset


@pytest.mark.parametrize(
    "source",
    [
        radiograph(np.ones((15, 9)), ImagerPixelSpacing=[0.2, 0.1]),
        photograph(),
        ct_series(SliceThickness=2, **FRAME)[0],
    ],
    ids=["radiograph", "photograph", "slice"],
)
def test_an_image_has_a_frame_for_each_segment_even_if_empty_or_not_of_whole_bytes(tmp_path, source):
    logits = speckles((source.Rows, source.Columns))
    logits[0] = -9
    paths = written(report(case([source], logits, tmp_path, order="C")), tmp_path)
    np.testing.assert_array_equal(by_source(paths["seg"], [source])[0], expected(logits))
    frames = dcmread(paths["seg"]).pixel_array
    for place, group in enumerate(highdicom.sr.srread(paths["sr"]).content.get_volumetric_roi_measurement_groups()):
        [number] = group.referenced_segment.referenced_segment_numbers
        np.testing.assert_array_equal(frames[number - 1], logits[place] == OWN)
        assert group.get_measurements()[0].name == codes.AREA
    assert read_sr(dcmread(paths["sr"]))["structures"]["cyst"]["unit"] == "mm2"


def test_empty_masks_are_valid_and_read_as_empty(tmp_path):
    one = series(tmp_path, logits=np.full((2, *SHAPE), -9.0))
    read = by_source(written(report(one), tmp_path)["seg"], one.headers)
    assert (read.shape, read.any()) == ((*SHAPE, 4), False)


def test_the_sr_gives_each_volume_with_its_bounds_and_cites_its_segment(tmp_path):
    built = report(one := series(tmp_path))
    paths = written(built, tmp_path)
    seg, record = dcmread(paths["seg"]), json.loads(paths["json"].read_text())
    groups = highdicom.sr.srread(paths["sr"]).content.get_volumetric_roi_measurement_groups()
    said = read_sr(dcmread(paths["sr"]))
    assert (list(record["instances"]), said["estimate"]) == (["seg", "sr", "picture"], None)
    assert [one.sop_instance_uid for one in cited_instances(dcmread(paths["sr"]))] == said["images"]
    for number, (group, name) in enumerate(zip(groups, LABELS[:2], strict=True), 1):
        size, low, high = group.get_measurements()
        exact, read = record["structures"][name], said["structures"][name]
        assert exact["size"] == pytest.approx(one.decision.masks[name].sum() * 0.75 * 0.5 * 2.5 / 1000)
        assert (size.name, size.unit.value, size.value) == (codes.VOLUME, "mL", pytest.approx(exact["size"], abs=0.05))
        assert low.value <= exact["interval"][0] < exact["interval"][1] <= high.value
        assert read == {
            "size": size.value,
            "interval": [low.value, high.value],
            "unit": "mL",
            "accepted": exact["accepted"],
            "seg": seg.SOPInstanceUID,
            "segment": number,
        }
        assert group.referenced_segment.referenced_sop_instance_uid == seg.SOPInstanceUID
        assert group.tracking_uid == seg.SegmentSequence[number - 1].TrackingUID
    assert groups[0].finding_type.value == "78961009"
    for older in (uid.EnhancedSRStorage, uid.ComprehensiveSRStorage):
        assert [line for line in run("dciodvfy", sr_form(paths["sr"], older))[1] if "Error" in line] == []


@pytest.mark.parametrize("why", ["small group", "drift"])
def test_without_grounds_there_are_only_the_own_masks(tmp_path, why):
    one = series(tmp_path, sex="M" if why == "small group" else "F")
    one = replace(one, decision=suspended(segmenting(), one.decision)) if why == "drift" else one
    paths = written(report(one), tmp_path)
    assert [one.SegmentLabel for one in dcmread(paths["seg"]).SegmentSequence] == LABELS[:2]
    spleen = read_sr(dcmread(paths["sr"]))["structures"]["spleen"]
    assert (spleen["size"], spleen["interval"], spleen["accepted"]) == (None, None, False)


def test_writing_again_gives_the_same_bytes(tmp_path):
    built = report(series(tmp_path))
    first, again = write_report(built, tmp_path / "a"), write_report(replace(built), tmp_path / "b")
    assert [file.read_bytes() for file in first.values()] == [file.read_bytes() for file in again.values()]


def test_a_dirty_header_and_long_foreign_names_are_no_obstacle(tmp_path):
    dirt = {"PatientSex": "Female", "PatientName": "Müller", "StudyDate": "00000000", "StudyID": None}
    fitted = segmenting(names=("肝臓" * 40, "a\\b"))
    datasets = ct_series(series="1.2.03", SpecificCharacterSet="ISO_IR 100", **dirt)
    paths = write_report(report(case(datasets, speckles(SHAPE), tmp_path, fitted), fitted=fitted), tmp_path / "out")
    assert_valid(paths, but="UI")
    seg = dcmread(paths["seg"])
    assert (seg.PatientName, seg.PatientSex, seg.StudyDate) == ("Müller", "F", "")
    assert seg.SegmentSequence[2].SegmentLabel.endswith("肝臓... (possible)")


def test_each_scored_case_has_its_own_seg_and_those_of_a_replaced_report_go(tmp_path):
    cases = [series(tmp_path, 1, np.full((2, *SHAPE), np.nan)), series(tmp_path, 2), series(tmp_path, 3)]
    paths = written(first := report(*cases), tmp_path)
    assert list(paths) == ["json", "seg-2", "seg-3", "sr", "picture"]
    np.testing.assert_array_equal(by_source(paths["seg-3"], cases[2].headers), expected(speckles(SHAPE, 3)))
    said = read_sr(dcmread(paths["sr"]))
    assert list(said["structures_by_seg"]) == [dcmread(paths[key]).SOPInstanceUID for key in ("seg-2", "seg-3")]
    assert said["structures"] == first.record()["structures"] == {}
    assert [line.split(":")[0] for line in first.wording.set_lines] == [f"Series {n}" for n in (1, 2, 2, 3, 3)]
    second = report(cases[1], replaces=first.record())
    paths = written(second, tmp_path)
    assert set((tmp_path / "out").iterdir()) == set(paths.values())
    assert second.wording.replacement.code == "replaces_and_masks"
    cited = {one.ReferencedSOPInstanceUID for one in dcmread(paths["seg"]).ReferencedInstanceSequence}
    assert cited == {first.instances[key].sop_instance_uid for key in ("seg-2", "seg-3", "sr")}


@pytest.mark.parametrize("how", ["kept", "findings withdrawn", "withdrawn"])
def test_a_report_without_masks_cites_the_earlier_seg_only_while_that_holds(tmp_path, how):
    first = report(one := series(tmp_path))
    paths = write_report(first, tmp_path / "out")
    record, seg = json.loads(paths["json"].read_text()), paths["seg"].read_bytes()
    if how == "withdrawn":
        second = withdrawal(segmenting(), MODEL, record, paths["sr"], "An image is damaged.")
    else:
        cases = stored_images(record, dcmread(paths["sr"]), lambda name: one.file.with_name(f"{name}.dcm"))
        second = reissued(segmenting(), record, cases, keep_findings=how == "kept")
    before = read_sr(dcmread(paths["sr"]))["structures"]
    assert list(written(second, tmp_path)) == ["json", "sr", "picture"]
    now = read_sr(dcmread(paths["sr"]))["structures"]
    if how == "kept":
        assert (now, paths["seg"].read_bytes(), second.wording.replacement.code) == (before, seg, "replaces")
    else:
        assert (now, paths["seg"].exists(), second.wording.replacement.code) == ({}, False, "replaces_and_masks")
        assert first.instances["seg"].sop_instance_uid.encode() not in paths["sr"].read_bytes()
        for said in (second.record(), *second.record()["decisions"]):
            assert {(one["size"], one["accepted"]) for one in said["structures"].values()} == {(None, False)}


def test_a_stored_report_gives_the_same_json_and_sr(tmp_path):
    built = report(one := series(tmp_path))
    paths = write_report(built, tmp_path / "out")
    before = {key: paths[key].read_bytes() for key in ("json", "sr", "seg")}
    sources = {source.header.SOPInstanceUID: Source(source.header, source.file) for source in one.sources}
    again = stored_report(segmenting(), json.loads(before["json"]), lambda cited: sources[cited.sop_instance_uid])
    write_report(again, tmp_path / "out")
    assert {key: paths[key].read_bytes() for key in before} == before


def test_masks_that_do_not_fit_their_images_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(InputError, match=r"masks have the shape \(24, 32, 6\)"):
        write_report(report(series(tmp_path, logits=speckles((6, 32, 24)))), tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


def test_a_key_tells_its_format_its_case_and_its_file():
    keys = [case_key("seg", 1), case_key("seg", 12), "sr"]
    assert [(format_name(key), case_number(key), file_suffix(key)) for key in keys] == [
        ("seg", 1, ".seg.dcm"),
        ("seg", 12, "+12.seg.dcm"),
        ("sr", 1, ".sr.dcm"),
    ]
