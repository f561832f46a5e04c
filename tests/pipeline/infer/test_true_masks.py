"""`infer` with a segmentation, whose network marks what is denser than -500 HU."""

import warnings

import nibabel
import numpy as np
import pytest
from pydicom import uid

from monai_conformal.dicom.volumes import read_volume
from monai_conformal.errors import InputError
from monai_conformal.pipeline.infer.pseudonyms import Sharing
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.infer.scorer import Dropout, Parallelism
from tests.archives import KEY, rows_of
from tests.dicom.test_masks import nifti, seg
from tests.images import radiograph, save
from tests.mask_bundles import LOAD, WINDOW, make_mask_bundle, step
from tests.volumes import ct_series, phantom, saved

AFFINE = np.diag([1.0, 2, 2.5, 1])
BODY = (phantom().T > -500).astype(np.uint8)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    steps = [*LOAD, step("Orientationd", axcodes="SAL", labels=None), WINDOW]
    return make_mask_bundle(tmp_path_factory.mktemp("bundle"), steps, names=("background", "body"))


@pytest.fixture
def infer(tmp_path, bundle):
    """Each image has its mask under the same name, within the image folder."""
    (tmp_path / "in/masks").mkdir(parents=True)
    for name in ("Ann", "Bob"):
        nifti(tmp_path / f"in/{name}.nii", phantom().T.astype(np.int16), AFFINE)
        nifti(tmp_path / f"in/masks/{name}.nii", BODY, AFFINE)

    def run(table="id,Mask\nAnn,in\\masks\\Ann.nii\nBob,./in/masks/Bob.nii\n", policy=None, **options):
        (tmp_path / "labels.csv").write_text(table)
        (tmp_path / "policy.yaml").write_text(f"task: segmentation\nalpha: 0.1\n{policy}")
        files = (tmp_path / "out.csv", tmp_path / "labels.csv", policy and tmp_path / "policy.yaml")
        tally = infer_folder(tmp_path / "in", bundle, *files, **options)
        return rows_of(tmp_path / "out.csv"), tally

    return run


def test_a_row_has_the_evidence_and_the_label(tmp_path, infer):
    half = BODY * (np.arange(6) < 3).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(half, AFFINE).slicer[::-1], tmp_path / "in/masks/Bob.nii")
    with warnings.catch_warnings(action="error", category=UserWarning):
        (ann, bob), tally = infer()
    assert not tally.skipped
    assert float(ann["voxel_ml"]) == pytest.approx(0.005)
    assert (float(ann["voxels_body"]), float(ann["dice_body"]), int(ann["true_voxels_body"])) == (
        BODY.sum(),
        1,
        BODY.sum(),
    )
    assert float(bob["dice_body"]) == pytest.approx(2 * half.sum() / (half.sum() + BODY.sum()))
    assert bob["mask"] == str(tmp_path / "in/masks/Bob.nii")


def test_a_series_takes_a_seg_from_among_its_slices_or_a_nifti(tmp_path, infer):
    first, second = (ct_series(series=f"1.2.{n}", FrameOfReferenceUID="1.2", SliceThickness=2.5) for n in (1, 2))
    saved([*first, seg(first, BODY, ["Body"])], tmp_path / "in/a")[-1].rename(tmp_path / "in/a/seg")
    nifti(tmp_path / "b.nii", BODY, read_volume(saved(second, tmp_path / "in/b")).affine)
    rows, _ = infer("id,mask\n1.2.1,in/a/seg\n1.2.2,b.nii\n")
    assert [float(row["dice_body"]) for row in rows] == [1, 1]
    with pytest.raises(InputError, match=r"row 2: the id '1.2.3' names both"):
        infer("id,mask\n1.2.3,b.nii\n")


def test_rows_without_a_mask_are_scored(infer):
    rows, _ = infer("id,sex\nmasks/Ann.nii,F\n")
    assert "dice_body" not in rows[0]
    table = "id,mask,label_body\nAnn,in/masks/Ann.nii,\nmasks/Bob.nii,,no\n"
    rows, _ = infer(table, "findings: {body: {miss_rate: 0.1}}")
    assert [(row["dice_body"], row["label_body"]) for row in rows] == [("1", ""), ("", "no")]
    with pytest.warns(UserWarning, match="the mask is empty for 1 of the images"):
        infer("id,mask\nAnn,in/masks/Ann.nii\nmasks/Bob.nii,\n")


def test_all_faulty_masks_are_named_before_anything_is_scored(tmp_path, infer):
    save(radiograph(SOPClassUID=uid.RTStructureSetStorage), tmp_path / "in/masks/Ann.nii").rename(tmp_path / "rs")
    nifti(tmp_path / "in/masks/Bob.nii", 3 * BODY, AFFINE)
    stages = []
    with pytest.raises(InputError, match=r"2 of the 2 masks.*\n.*rs: is an RTSTRUCT.*\n.*Bob.nii holds 3"):
        infer("id,mask\nAnn,rs\nBob,in/masks/Bob.nii\n", progress=lambda items, stage, _: stages.append(stage) or items)
    assert "Scoring" not in stages
    assert not list(tmp_path.glob("out.csv*"))
    with pytest.raises(InputError, match="a segmentation's ground truth is a mask"):
        infer("id,label\nAnn,rs\n")
    with pytest.raises(InputError, match="For a segmentation, leave out --dropout"):
        infer(dropout=Dropout(5))


def test_a_resumed_run_scores_again_where_the_mask_has_changed(tmp_path, infer):
    def interrupted(items, stage, _):
        yield from items
        if stage == "Scoring":
            raise KeyboardInterrupt

    (ann, bob), _ = infer()
    with pytest.raises(KeyboardInterrupt):
        infer(progress=interrupted)
    assert "Ann" not in (tmp_path / "out.csv.unfinished").read_text()
    nifti(tmp_path / "in/masks/Bob.nii", 0 * BODY, AFFINE)
    rows, tally = infer(resume=True)
    assert (tally.resumed, rows[0], bob["dice_body"], rows[1]["dice_body"]) == (1, ann, "1", "0")


def test_workers_give_the_same_table(infer):
    assert infer(parallelism=Parallelism(workers=2))[0] == infer()[0]


def test_a_shared_table_and_its_messages_name_no_mask(tmp_path, infer):
    (tmp_path / "key").write_text(KEY)
    sharing = Sharing(tmp_path / "key", lookup=tmp_path / "lookup.csv")
    rows, _ = infer(sharing=sharing)
    assert rows[0]["dice_body"] == "1"
    assert "Ann" not in (tmp_path / "out.csv").read_text()
    (tmp_path / "lookup.csv").unlink()
    nifti(tmp_path / "in/masks/Ann.nii", BODY, 2 * AFFINE - np.diag([0, 0, 0, 1]))
    (tmp_path / "in/masks/Bob.nii").unlink()
    with pytest.raises(InputError, match="2 of the 2 masks") as caught:
        infer(sharing=sharing)
    assert "Ann" not in str(caught.value)
    assert "Bob" not in str(caught.value)
    assert "in\\masks\\Ann.nii" in [row["original"] for row in rows_of(tmp_path / "lookup.csv")]
    with pytest.raises(InputError, match="--keep-column names mask"):
        infer(sharing=Sharing(tmp_path / "key", ["Mask"]))
