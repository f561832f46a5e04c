"""`report` with a segmentation bundle, on DICOM, NIfTI and pictures."""

import json
import shutil
import stat

import highdicom
import nibabel
import numpy as np
import pytest
from PIL import ExifTags, Image

from monai_conformal import InputError, calibrate
from monai_conformal.pipeline.folder import report_folder
from tests.images import cut
from tests.mask_bundles import ARGMAX, LOAD, make_mask_bundle, mask_model, saved_mask, saver, step
from tests.volumes import ct_series, phantom, saved

NAMES = ("body", "spot")
AFFINE = np.array([[0, -0.5, 0, 10], [0.75, 0, 0, -20], [0, 0, -2.5, 30], [0, 0, 0, 1]])


def fitted(root, rank, files=(), **policy):
    """On made-up women and people of unknown sex, of whose voxels a fifth score lower than the model's own mask."""
    labels = np.resize([0, 1, 2], (20, *(6, 5, 1)[:rank]))
    logits = np.moveaxis(8 * np.eye(3)[labels], -1, 1)
    logits[:, 0, :, 0] += 10
    model = mask_model(root, **policy)
    return calibrate(
        {"task": "segmentation", "alpha": 0.1, "classes": NAMES} | policy,
        logits=logits,
        labels=labels,
        attributes={"sex": ["F", ""] * 10},
        model=model.preparation.fingerprint_on(files, model.fingerprint),
    )


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_mask_bundle(tmp_path_factory.mktemp("bundle"))


def nifti(path):
    image = nibabel.Nifti1Image(phantom().T.astype(np.int16), AFFINE)
    image.header["descrip"] = "Doe^Jane"
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def names(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def test_a_series_gets_a_seg_which_goes_when_its_report_is_withdrawn(tmp_path, bundle):
    root = shutil.copytree(bundle, tmp_path / "bundle")
    metadata = json.loads((root / "configs/metadata.json").read_text())
    metadata["conformal"] = {"selection": {"modality": "CT"}}
    (root / "configs/metadata.json").write_text(json.dumps(metadata))
    folder, out, calibration = tmp_path / "in", tmp_path / "out", fitted(root, 3)
    slices, others = ct_series(), saved(ct_series(series="1.2.3.2"), folder)
    files = saved(slices, folder)
    report_folder(folder, root, out, calibration)
    assert [name for name in names(out) if "seg" in name] == ["1.2.3_masks+2.seg.dcm", "1.2.3_masks.seg.dcm"]
    for file in others:
        file.unlink()
    report_folder(folder, root, out, calibration)
    assert names(out) == [f"1.2.3_masks.{ending}" for ending in ("json", "picture.dcm", "seg.dcm", "sr.dcm")]
    read = highdicom.seg.segread(out / "1.2.3_masks.seg.dcm").get_pixels_by_source_instance(
        [one.SOPInstanceUID for one in slices], [1, 2], combine_segments=True, assert_missing_frames_are_empty=True
    )
    assert (read == np.digitize(phantom(), [-500, 400])).mean() > 0.9
    saved(ct_series(Modality="MR"), folder)
    assert len(files) == report_folder(folder, root, out, calibration).skipped.total()
    assert names(out) == [f"1.2.3_masks.{ending}" for ending in ("json", "picture.dcm", "sr.dcm")]


def test_a_nifti_file_gets_the_bundles_own_mask_on_its_affine_and_a_json(tmp_path, bundle):
    source, out = nifti(tmp_path / "in/a/scan.nii.gz"), tmp_path / "in/out"
    for _ in range(2):  # the first run's masks are not taken for images
        assert report_folder(tmp_path / "in", bundle, out, fitted(bundle, 3)).scored == 1
    record, own = json.loads((out / "a/scan_masks.json").read_text()), saved_mask(bundle, [source])
    assert (record["file"], record["basis"], len(names(out))) == ("a/scan.nii.gz", "group", 5)
    for value, name in enumerate(NAMES, 1):
        mask, possible = (nibabel.load(out / "a" / file) for file in record["masks"][name].values())
        np.testing.assert_array_equal(mask.get_fdata(), own == value)
        np.testing.assert_array_equal(possible.affine, AFFINE)
        assert (possible.get_fdata() >= mask.get_fdata()).all()
        assert (record["structures"][name]["size"], mask.header["descrip"]) == ((own == value).sum(), b"")
    assert {stat.S_IMODE(file.stat().st_mode) for file in out.rglob("*")} == {0o600, 0o700}


def test_only_a_table_of_attributes_gives_files_their_groups_promise(tmp_path, bundle):
    nifti(tmp_path / "in/one.nii")
    nifti(tmp_path / "in/one.nii.gz")
    calibration, table = fitted(bundle, 3, groups=["sex"]), tmp_path / "told.csv"
    with pytest.warns(UserWarning, match="groups by sex, which these files do not state"):
        report_folder(tmp_path / "in", bundle, tmp_path / "out", calibration)
    record = json.loads((tmp_path / "out/one.nii_masks.json").read_text())
    assert record["text"]["promises"] == ["Group: sex unknown. No error rate is promised for this case."]
    table.write_text("id,Sex\none.nii,female\none.nii.gz,M\n")
    report_folder(tmp_path / "in", bundle, tmp_path / "out", calibration, attributes=table)
    woman, man = (json.loads((tmp_path / f"out/{name}_masks.json").read_text()) for name in ("one.nii", "one.nii.gz"))
    assert (woman["basis"], man["basis"], man["masks"]["spot"]["possible"]) == ("group", "none", None)
    assert len(names(tmp_path / "out")) == 5 + 3


def test_the_masks_of_a_file_that_is_now_damaged_are_withdrawn_and_no_other_file_is_replaced(tmp_path, bundle):
    folder, out, calibration = tmp_path / "in", tmp_path / "out", fitted(bundle, 3)
    first, _ = nifti(folder / "a.nii.gz"), nifti(folder / "b.nii.gz")
    report_folder(folder, bundle, out, calibration)
    cut(first)
    assert len(report_folder(folder, bundle, out, calibration).unreadable) == 1
    record = json.loads((out / "a_masks.json").read_text())
    assert [name for name in names(out) if name.startswith("a_")] == ["a_masks.json"]
    assert (record["confidence"], record["wording"]["notes"][0]["code"]) == ("non_diagnostic", "withdrawn")
    (out / "a_masks.spot.mask.nii.gz").write_text("theirs")
    nifti(first)
    with pytest.raises(InputError, match=r"a_masks\.spot\.mask\.nii\.gz is in the way"):
        report_folder(folder, bundle, out, calibration)


@pytest.mark.filterwarnings("ignore:.*loader")
def test_a_picture_gets_png_masks_that_lie_as_it_does(tmp_path):
    before = [*LOAD, step("ScaleIntensityRanged", a_min=0, a_max=255, b_min=0, b_max=1)]
    root = make_mask_bundle(tmp_path / "bundle", before, [ARGMAX, saver(output_ext=".png")], rank=2)
    pixels = ((phantom()[3] + 1000) / 2000 * 255).astype(np.uint8)
    (tmp_path / "in").mkdir()
    Image.fromarray(pixels).save(source := tmp_path / "in/lesion.png")
    report_folder(tmp_path / "in", root, tmp_path / "out", fitted(root, 2, [source]))
    mask = np.asarray(Image.open(tmp_path / "out/lesion_masks.spot.mask.png"))
    np.testing.assert_array_equal(mask, 255 * (pixels > 0.7 * 255))
    assert mask.any()
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / "in/turned.jpg", exif=turned)
    [error] = report_folder(tmp_path / "in", root, tmp_path / "out", fitted(root, 2, [source])).unreadable
    assert "EXIF orientation" in str(error)


def test_a_folder_without_images_is_refused(tmp_path, bundle):
    (tmp_path / "notes.txt").write_text("nothing")
    with pytest.raises(InputError, match="holds no DICOM file, and no NIfTI file"):
        report_folder(tmp_path, bundle, tmp_path / "out", fitted(bundle, 3))
    assert not (tmp_path / "out").exists()
