import json
import shutil

import nibabel
import numpy as np
import pytest
from monai.transforms import LoadImage
from PIL import Image

from monai_conformal.dicom.cases import NO_LABEL
from monai_conformal.errors import InputError
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.transforms import LoadDicomVolumed
from tests.archives import make_dropout_bundle, rows_of
from tests.images import cut, radiograph, save
from tests.volumes import ct_series, make_volume_bundle, phantom, saved


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_dropout_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def volume_bundle(tmp_path_factory):
    return make_volume_bundle(tmp_path_factory.mktemp("volumes"))


@pytest.fixture
def infer(tmp_path):
    def run(bundle, table=None):
        (tmp_path / "table.csv").write_text(table or "")
        tally = infer_folder(tmp_path / "in", bundle, tmp_path / "out.csv", tmp_path / "table.csv" if table else None)
        return {row["id"]: row for row in rows_of(tmp_path / "out.csv")}, tally

    (tmp_path / "in").mkdir()
    return run


def picture(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    pixels = radiograph(seed=seed).pixel_array
    Image.fromarray(pixels if path.suffix == ".png" else (pixels // 16).astype(np.uint8)).save(path)
    return path


def logits(row):
    return [float(cell) for name, cell in row.items() if name.startswith("logit_")]


def test_pictures_take_their_id_and_attributes_from_the_table(tmp_path, bundle, infer):
    for name in ("a.png", "deep/b.JPG", "unnamed.png"):
        picture(tmp_path / "in" / name)
    with pytest.warns(UserWarning, match="no row for 1 of the images, which are left out"):
        rows, tally = infer(bundle, "id,Patient ID,Sex,age,fitzpatrick\na,p1,female,50,II\ndeep\\b.JPG,p2,,,V\n")
    cells = [[row[name] for name in ("id", "patient_id", "sex", "age", "fitzpatrick")] for row in rows.values()]
    assert cells == [["a", "p1", "F", "50", "II"], ["deep\\b.JPG", "p2", "", "", "V"]]
    assert tally.skipped == {NO_LABEL: 1}


def test_a_preview_beside_dicom_is_scored_only_if_named_with_its_ending(tmp_path, bundle, infer):
    save(radiograph(SOPInstanceUID="1.2"), tmp_path / "in/a.dcm")
    picture(tmp_path / "in/a.png")
    assert list(infer(bundle)[0]) == list(infer(bundle, "id,label\na,other\n")[0]) == ["1.2"]
    rows, tally = infer(bundle, "id,label\na,other\na.png,other\n")
    assert logits(rows["a.png"]) == logits(rows["1.2"])
    assert not tally.skipped


def test_an_id_that_lacks_the_ending_beside_dicom_gets_a_hint(tmp_path, bundle, infer, recwarn):
    save(radiograph(SOPInstanceUID="1.2"), tmp_path / "in/a.dcm")
    picture(tmp_path / "in/a.png")
    picture(tmp_path / "in/b.png")
    assert list(infer(bundle, "id\na\nb\n")[0]) == ["1.2"]
    assert f"to score {tmp_path}/in/b.png, include the file extension" in str(recwarn.pop(UserWarning).message)


def test_the_preview_of_a_skipped_image_is_not_scored(tmp_path, bundle, infer):
    save(radiograph(ViewPosition="LL"), tmp_path / "in/a.dcm")
    picture(tmp_path / "in/a.png")
    with pytest.warns(UserWarning, match="name no image"):
        assert infer(bundle, "id,label\na,other\n")[0] == {}


def test_pictures_need_a_table_and_ids_that_tell_them_apart(tmp_path, bundle, infer):
    picture(tmp_path / "in/a.png")
    picture(tmp_path / "in/a.jpg")
    with pytest.raises(InputError, match=r"holds no DICOM file.*give --labels"):
        infer(bundle)
    with pytest.raises(InputError, match="'a' is ambiguous"):
        infer(bundle, "id\na\n")
    with pytest.raises(InputError, match="is an image and would be overwritten"):
        infer_folder(tmp_path / "in", bundle, tmp_path / "in/a.png")


def test_the_models_rules_apply_to_the_table_and_a_damaged_picture_is_named(tmp_path, bundle, infer):
    for name in "abcd":
        picture(tmp_path / f"in/{name}.jpg")
    cut(tmp_path / "in/d.jpg", 700)
    rows, tally = infer(bundle, "id,view,Modality\na,pa,\nb,lateral,CR\nc,,CT\nd,,\n")
    assert list(rows) == ["a"]
    assert tally.skipped == {"view is not PA or AP or FRONTAL": 1, "modality is not CR or DX": 1}
    assert "in/d.jpg: " in str(*tally.unreadable)


def nifti(path, values=None, affine=None):
    values = phantom().T if values is None else values
    nibabel.save(nibabel.Nifti1Image(values.astype(np.float32), np.eye(4) if affine is None else affine), path)
    return path


@pytest.mark.parametrize("loader", ["ours", "LoadImaged"])
def test_a_nifti_file_in_another_axis_order_scores_as_its_series(tmp_path, volume_bundle, infer, loader):
    if loader != "ours":
        volume_bundle = shutil.copytree(volume_bundle, tmp_path / "bundle")
        config = json.loads((file := volume_bundle / "configs/inference.json").read_text())
        config["preprocessing"]["transforms"][0] |= {"_target_": loader, "ensure_channel_first": True}
        file.write_text(json.dumps(config))
    saved(ct_series(), tmp_path / "in")
    affine = np.array([[-0.75, 0, 0, 10], [0, -0.5, 0, -20], [0, 0, 2.5, 30], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(phantom().T.astype(np.int16), affine)
    nibabel.save(image.as_reoriented([[2, 1], [0, -1], [1, 1]]), tmp_path / "in/a.nii.gz")
    rows, _ = infer(volume_bundle, "id,sex\n1.2.3.1,F\na.nii.gz,M\n")
    assert logits(rows["a.nii.gz"]) == pytest.approx(logits(rows["1.2.3.1"]), abs=1e-5)
    assert rows["a.nii.gz"]["sex"] == "M"


def test_our_loader_reads_a_sheared_nifti_file_as_monai_does(tmp_path):
    file = nifti(tmp_path / "a.nii", affine=np.array([[1, 0, 0, 5], [0, -2, 0.5, 6], [0, 0, 3, 7], [0, 0, 0, 1]]))
    ours, theirs = LoadDicomVolumed("image")({"image": file})["image"], LoadImage(ensure_channel_first=True)(file)
    assert np.array_equal(ours, theirs)
    assert np.allclose(ours.affine, theirs.affine)


def test_nifti_files_that_hold_no_whole_volume_are_named(tmp_path, volume_bundle, infer):
    folder, values = tmp_path / "in", phantom().T
    nifti(folder / "sound.nii.gz", values[..., None])
    nifti(folder / "blank.nii", np.zeros((8, 8, 8)))
    nifti(folder / "series.nii", np.stack([values, values], axis=-1))
    nifti(folder / "thin.nii", values[..., :2])
    nifti(folder / "holes.nii", np.where(values > 500, np.nan, values))
    cut(nifti(folder / "short.nii.gz"))
    (folder / "text.nii").write_text("not an image")
    nibabel.save(nibabel.Nifti1Image(values.astype(np.int16), None), folder / "unoriented.nii")
    faults = {"series": "not one", "thin": "2 slices", "holes": "finite", "short": "damaged", "text": "damaged"}
    faults["unoriented"] = "orientation"
    with pytest.warns(UserWarning, match="Blank.*blank.nii"):
        rows, tally = infer(volume_bundle, "\n".join(["id", "sound", "blank", *faults]))
    assert {name: bool(row["logit_other"]) for name, row in rows.items()} == {"sound": True, "blank": False}
    for name, fault in faults.items():
        assert any(f"{name}.nii" in str(error) and fault in str(error) for error in tally.unreadable), name
