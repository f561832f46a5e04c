import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image

from monai_conformal.calibration.api import calibrate
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.errors import InputError
from monai_conformal.models.config import read_inference_config
from monai_conformal.models.fingerprint import BundleFingerprint
from monai_conformal.models.scoring import score_cases
from monai_conformal.pipeline.study import open_model, report_study
from monai_conformal.tasks.voxels import LOWEST, reduced
from monai_conformal.transforms.score_maps import score_maps
from tests.images import radiograph, save
from tests.mask_bundles import (
    ARGMAX,
    CT,
    LOAD,
    RESAMPLE,
    SIGMOID,
    SOFTMAX,
    SPLEEN,
    THRESHOLD,
    WINDOW,
    after,
    invert,
    make_mask_bundle,
    mask_model,
    own_masks,
    saved_mask,
    saver,
    step,
)
from tests.volumes import ct_series, enhanced, multiframe, phantom, saved

VOLUME = phantom((10, 24, 32))
VOLUME[:2] = VOLUME[:, :, :7] = -1000  # so that any flip shows
TRUTH = np.digitize(VOLUME.T, [-500, 400])
TURN = (0.8, 0.6, 0, -0.6, 0.8, 0)
SERIES = {
    "axial": {},
    "flipped": {"orientation": (-1, 0, 0, 0, 1, 0)},
    "sagittal": {"orientation": (0, 1, 0, 0, 0, -1), "step": (2.5, 0, 0)},
    "oblique": {"orientation": TURN},
    "tilted": {"step": (0, 0.4, 2.5)},
}
CROP = step("CropForegroundd", source_key="image", select_fn="$lambda x: x > 0.6")
POSTS = {
    "whole body": [SOFTMAX, ARGMAX, invert(nearest=True), saver()],
    "logits": [invert(), ARGMAX, saver()],
    "interpolated labels": [ARGMAX, invert(), saver(output_dtype="uint8")],
    "saver resamples": [SOFTMAX, ARGMAX, saver(resample=True)],
    "edited": [*SPLEEN[:3], after("Lambdad", func="$lambda x: x * (x != 1)"), saver()],
}


def nifti(path, values=VOLUME.T, affine=None):
    nibabel.save(
        nibabel.Nifti1Image(values.astype(np.float32), np.diag([-0.75, 0.5, 2.5, 1]) if affine is None else affine),
        path,
    )
    return [path]


def labels_of(maps):
    return np.tensordot([1, 2], own_masks(maps), 1)


def assert_scores_follow(maps, truth):
    found = maps.structure(maps.count - 1)[0] > 0
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.75


@pytest.fixture(scope="module")
def spleen(tmp_path_factory):
    root = make_mask_bundle(tmp_path_factory.mktemp("spleen"))
    return root, mask_model(root)


@pytest.mark.parametrize("kind", SERIES)
def test_a_series_gets_the_mask_that_the_bundle_saves_for_its_nifti_file(tmp_path, spleen, kind):
    root, model = spleen
    files = saved(ct_series(VOLUME, **SERIES[kind]), tmp_path)
    affine = read_volume(files).affine
    maps = model.score_maps(files[::-1])
    is_reversed = kind in ("flipped", "sagittal")  # slices ascend along the normal
    values, truth = (each[..., ::-1] if is_reversed else each for each in (VOLUME.T, TRUTH))
    assert model.classes == ("body", "spot")
    assert np.array_equal(labels_of(maps), saved_mask(root, nifti(tmp_path / "ct.nii", values, affine)))
    assert_scores_follow(maps, truth == 2)
    assert np.allclose(maps.affine, affine)
    assert np.prod(maps.spacing) == pytest.approx(0.75 * 0.5 * 2.5)


@pytest.mark.parametrize("name", POSTS)
def test_the_own_mask_follows_the_postprocessing(tmp_path, name):
    root, files = make_mask_bundle(tmp_path / "bundle", post=POSTS[name]), nifti(tmp_path / "ct.nii")
    maps = mask_model(root).score_maps(files)
    assert not (root / "saved").exists()
    assert np.array_equal(labels_of(maps), saved_mask(root, files))


@pytest.mark.parametrize(
    "affine",
    [
        np.diag([-0.75, 0.5, 2.5, 1]),
        [[0.75, 0.1, 0, 0], [0, 0.5, 0.4, 0], [0, 0, 2.5, 0], [0, 0, 0, 1]],
        [[0, 0, 5, 0], [-0.75, 0, 0, 0], [0, 0.5, 0, 0], [0, 0, 0, 1]],
        [[0.6, -0.3, 0, 0], [0.45, 0.4, 0, 0], [0, 0, 7, 0], [0, 0, 0, 1]],
    ],
)
def test_scores_come_back_as_monais_own_inverse_would_bring_them(tmp_path, affine):
    root = make_mask_bundle(tmp_path / "bundle", post=[invert(), saver()], names=("body",))
    files = nifti(tmp_path / "ct.nii", affine=np.array(affine))
    scores, own = mask_model(root).score_maps(files).structure(0)
    logits = saved_mask(root, files)
    assert np.allclose(scores, logits, atol=1e-3)
    assert np.array_equal(own, logits > 0)


def test_a_normalisation_is_not_undone_on_the_labels(tmp_path):
    normalise = step("NormalizeIntensityd", subtrahend=-1000, divisor=2000)
    root = make_mask_bundle(tmp_path / "bundle", [*LOAD, RESAMPLE[0], normalise], POSTS["whole body"])
    assert np.array_equal(labels_of(mask_model(root).score_maps(nifti(tmp_path / "ct.nii"))), TRUTH)


def test_overlapping_regions_of_several_sequences_are_read_from_a_relabelled_map(tmp_path):
    merge = after("Lambdad", func="$lambda x: torch.where(x[[1]] > 0, 4, torch.where(x[[0]] > 0, 2, 0))")
    post = [SIGMOID, invert(), THRESHOLD, merge, saver()]
    root = make_mask_bundle(tmp_path / "bundle", [step("LoadImaged"), WINDOW], post, ("whole", "core"), inputs=2)
    files = nifti(tmp_path / "t1.nii") + nifti(tmp_path / "t2.nii")
    model = mask_model(root, classes=[{"name": "whole", "values": [2, 4]}, {"name": "core", "values": 4}])
    labels = saved_mask(root, files)
    assert np.array_equal(own_masks(model.score_maps(files)), [labels > 0, labels == 4])
    plain = mask_model(root)
    assert plain.fingerprint != model.fingerprint
    with pytest.raises(InputError, match="label values under `values`"):
        plain.score_maps(files)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_voxels_that_were_cropped_score_lowest_even_where_padding_took_their_place(tmp_path, is_lazy):
    before = [*LOAD, WINDOW, CROP, step("SpatialPadd", spatial_size=[40, 40, 12])]
    preprocessing = {"_target_": "Compose", "transforms": before, "lazy": is_lazy}
    maps = mask_model(make_mask_bundle(tmp_path / "bundle", preprocessing=preprocessing)).score_maps(
        nifti(tmp_path / "ct.nii")
    )
    seen, spot = np.zeros(TRUTH.shape, bool), np.argwhere(VOLUME.T > 200)
    seen[tuple(map(slice, spot.min(axis=0), spot.max(axis=0) + 1))] = True
    assert np.array_equal(maps.structure(0)[0] > LOWEST, seen)
    assert np.array_equal(maps.structure(1)[0] > 0, TRUTH == 2)


@pytest.mark.parametrize(
    "function",
    [
        "x.flip(1)",
        "x.flip(3)",
        "x[:, 2:]",
        "x.roll(1, 2)",
        "x.copy_(x.flip(2))",
        "torch.nn.functional.pad(x[:, 3:], (0, 0, 0, 0, 0, 3))",
    ],
)
def test_a_step_that_moves_voxels_untold_is_refused_by_name(tmp_path, function):
    root = make_mask_bundle(tmp_path / "bundle", [*CT, step("Lambdad", func=f"$lambda x: {function}")])
    with pytest.raises(InputError, match="preprocessing's step Lambdad moves voxels"):
        mask_model(root).score_maps(nifti(tmp_path / "ct.nii"))


def test_a_step_that_flips_only_some_cases_and_a_postprocessing_that_flips_are_refused(tmp_path):
    flip = step("Lambdad", func="$lambda x: x.flip(1) if x[:, :16].mean() > x[:, 16:].mean() else x")
    model = mask_model(make_mask_bundle(tmp_path / "some", [*LOAD, WINDOW, flip]))
    files = nifti(tmp_path / "ct.nii")
    assert np.array_equal(labels_of(model.score_maps(files)), TRUTH)
    [flipped] = score_cases(model, [nifti(tmp_path / "other.nii", VOLUME.T[::-1])])
    assert "Lambdad moves voxels" in str(flipped)
    root = make_mask_bundle(tmp_path / "post", post=[*SPLEEN[:3], after("Lambdad", func="$lambda x: x.flip(1)")])
    with pytest.raises(InputError, match="postprocessing's step Lambdad moves voxels"):
        mask_model(root).score_maps(files)


@pytest.mark.parametrize(
    "steps",
    [
        [step("Lambdad", func="$lambda x: (x - x.min()) / (x.max() - x.min()) * 0.9")],
        [step("Lambdad", func="$lambda x: x * ((x > 0.2) & (x < 0.99))")],
        [step("Transposed", indices=[0, 3, 1, 2]), step("Flipd", spatial_axis=1), step("Rotate90d")],
        [step("Zoomd", zoom=2, keep_size=False, mode="nearest")],
    ],
)
@pytest.mark.parametrize("post", [SPLEEN, [ARGMAX], []], ids=["inverted", "not inverted", "none"])
def test_steps_that_keep_voxels_or_tell_their_moves_pass(tmp_path, steps, post):
    maps = mask_model(make_mask_bundle(tmp_path / "bundle", [*LOAD, WINDOW, *steps], post)).score_maps(
        nifti(tmp_path / "ct.nii")
    )
    assert np.array_equal(labels_of(maps), TRUTH)
    assert np.array_equal(maps.structure(1)[0] > 0, TRUTH == 2)


PLANE = np.choose(TRUTH[..., 5].T, [10, 130, 250]).astype(np.uint8)
GREY = step("ScaleIntensityRanged", a_min=0, a_max=255, b_min=0, b_max=1)
READERS = {
    "default": ([*LOAD, GREY], "own"),
    "as picture": ([*LOAD, GREY], "grey"),
    "rows first": ([step("LoadImaged", reader="PILReader", reverse_indexing=False), LOAD[1], GREY], None),
    "ours": ([step("monai_conformal.transforms.LoadDicomd", size=[48, 48])], None),
    "our reader": ([step("LoadImaged", reader="monai_conformal.transforms.DicomReader")], None),
}


def plane_file(path, **tags):
    dataset = radiograph(**tags)
    dataset.set_pixel_data(PLANE, "MONOCHROME2", 8, generate_instance_uid=False)
    return [save(dataset, path)]


@pytest.mark.filterwarnings("ignore:PydicomReader")
@pytest.mark.parametrize("name", READERS)
def test_a_plane_comes_back_by_column_and_row_whoever_reads_it(tmp_path, name):
    before, loader = READERS[name]
    model = mask_model(make_mask_bundle(tmp_path / "bundle", before, rank=2), model={"loader": loader})
    Image.fromarray(PLANE).save(tmp_path / "one.png")
    dicom = plane_file(tmp_path / "one.dcm", PixelSpacing=[0.5, 0.25])
    for files, spacing in (([tmp_path / "one.png"], None), (dicom, (0.25, 0.5))):
        maps = model.score_maps(files)
        assert (maps.shape, maps.spacing) == ((32, 24), spacing)
        assert (labels_of(maps) == TRUTH[..., 5]).mean() > (0.95 if name == "ours" else 0.9999)
        assert_scores_follow(maps, TRUTH[..., 5] == 2)


def test_a_colour_picture_gets_the_one_hot_mask_that_the_bundle_saves(tmp_path):
    before = [
        LOAD[0],
        step("EnsureChannelFirstd", channel_dim=-1),
        step("Resized", spatial_size=[20, 20], mode="bilinear"),
        GREY,
    ]
    one_hot = [after("AsDiscreted", argmax=True, to_onehot=2), after("Lambdad", func="$lambda x: x[1:]")]
    post = [invert(), *one_hot, saver(output_ext=".png", scale=255)]
    root = make_mask_bundle(tmp_path / "bundle", before, post, ("background", "tool"), rank=2, inputs=3)
    Image.fromarray(PLANE).convert("RGB").save(file := tmp_path / "one.png")
    model = mask_model(root)
    assert np.array_equal(own_masks(model.score_maps([file]))[0], saved_mask(root, [file]) > 0)
    (exif := Image.Exif())[274] = 3
    Image.open(file).save(turned := tmp_path / "turned.jpg", exif=exif)
    with pytest.raises(InputError, match="EXIF"):
        model.score_maps([turned])


def test_a_spacing_is_given_only_where_the_header_gives_it(tmp_path, spleen):
    model = mask_model(make_mask_bundle(tmp_path / "bundle", READERS["ours"][0], rank=2))
    detector = {"ImagerPixelSpacing": [0.2, 0.2]}
    for tags, spacing in (
        (detector, None),
        (detector | {"PixelSpacing": [0.2, 0.2]}, None),
        (detector | {"PixelSpacing": [0.1, 0.1]}, (0.1, 0.1)),
    ):
        assert model.score_maps(plane_file(tmp_path / "one.dcm", **tags)).spacing == spacing
    assert spleen[1].score_maps([save(multiframe(VOLUME + 1024), tmp_path / "plain.dcm")]).spacing is None
    maps = spleen[1].score_maps([save(enhanced(ct_series(VOLUME)), tmp_path / "enhanced.dcm")])
    assert maps.spacing == pytest.approx((0.75, 0.5, 2.5))
    assert_scores_follow(maps, TRUTH == 2)


def test_outputs_that_are_several_or_activated(tmp_path):
    files, plain = nifti(tmp_path / "ct.nii"), [*LOAD, WINDOW]
    pair = "$lambda x, network: (network(x)[..., ::2], network(x))"
    root = make_mask_bundle(tmp_path / "pair", plain, [after("Lambdad", func="$lambda x: x[1]"), *SPLEEN], inferer=pair)
    expected = mask_model(root).score_maps(files)
    assert np.array_equal(labels_of(expected), TRUTH)
    root = make_mask_bundle(tmp_path / "softmax", plain, [ARGMAX], inferer="$lambda x, network: network(x).softmax(1)")
    with pytest.raises(InputError, match="as after a softmax"):
        mask_model(root).score_maps(files)
    scores = mask_model(root, model={"outputs": "softmax"}).score_maps(files).structure(1)[0]
    assert np.allclose(scores, expected.structure(1)[0], atol=1e-3)


def test_the_fingerprint_has_what_shapes_the_masks_and_not_where_they_are_saved(tmp_path, spleen):
    root, model = spleen
    preprocessing = read_inference_config(root).get_parsed_content("preprocessing")
    assert BundleFingerprint(root, model.network, preprocessing)() == model.fingerprint
    decider = after("monai_conformal.transforms.ConformalDecisiond", calibration="absent.json")
    assert mask_model(make_mask_bundle(tmp_path / "same", post=[decider, *SPLEEN])).fingerprint == model.fingerprint
    others = [mask_model(make_mask_bundle(tmp_path / name, post=post)) for name, post in POSTS.items()]
    others += [model, mask_model(root, activation="sigmoid")]
    assert len({one.fingerprint for one in others}) == len(others)
    assert mask_model(root, activation="softmax", classes=["body", "spot"]).fingerprint == model.fingerprint


def test_what_does_not_suit_masks_is_refused(tmp_path, spleen):
    root, model = spleen
    files = nifti(tmp_path / "ct.nii")
    for attempt, message in (
        (lambda: mask_model(root, outlier_rate=0.01), "outlier test"),
        (lambda: list(score_cases(model, [files], features=True)), "outlier test"),
        (lambda: mask_model(root, classes=["spot", "body"]), "in that order"),
        (lambda: mask_model(root, classes=list("abcd")).score_maps(files), "for 4 structures"),
        (lambda: model.score(files), "score_maps"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
    assert model.score_maps(nifti(tmp_path / "blank.nii", np.zeros((8, 8, 8)))) is None
    assert model.score_maps(saved(ct_series(0 * VOLUME), tmp_path / "blank")) is None


def test_an_output_is_placed_by_running_an_untracked_preprocessing_again(tmp_path, spleen):
    model, [file] = spleen[1], nifti(tmp_path / "ct.nii")
    preprocessing = ConfigParser({"_target_": "Compose", "transforms": CT}).get_parsed_content()
    data = preprocessing({"image": file})
    with torch.no_grad():
        output = model.network(data["image"][None])[0]
    scores = score_maps(output, data, preprocessing, 2).structure(1)[0]
    assert np.allclose(scores, model.score_maps([file]).structure(1)[0], atol=1e-3)
    other = ConfigParser({"_target_": "Compose", "transforms": [*LOAD, *RESAMPLE]}).get_parsed_content()
    with pytest.raises(InputError, match="did not make the network's input"):
        score_maps(output, data, other, 2)


def test_a_study_is_decided_from_its_voxels(tmp_path):
    root = make_mask_bundle(tmp_path / "bundle")
    policy = {
        "task": "segmentation",
        "alpha": 0.2,
        "classes": ["body", "spot"],
        "model": {"selection": {"modality": "CT"}},
    }
    logits = np.random.default_rng(0).normal(size=(20, 3, *TRUTH.shape)) + 3 * np.moveaxis(np.eye(3)[TRUTH], -1, 0)
    fingerprint = mask_model(root, **policy).fingerprint
    fitted = calibrate(policy, logits=logits, labels=[TRUTH] * 20, spacing=(0.75, 0.5, 2.5), model=fingerprint)
    model, calibration = open_model(root, fitted, "cpu")
    files = saved(ct_series(VOLUME), tmp_path / "ct")
    outcome, maps = report_study(model, calibration, files), model.score_maps(files)
    decision = outcome.report.decision
    assert np.array_equal(decision.masks["spot"], own_masks(maps)[1])
    assert decision.structures["spot"]["size"] == pytest.approx(own_masks(maps)[1].sum() * 0.9375e-3, rel=0.01)
    assert outcome.evidence[0].logits.tolist() == reduced(maps).evidence.tolist()
    [blank] = report_study(model, calibration, saved(ct_series(0 * VOLUME), tmp_path / "blank")).evidence
    assert blank.logits.isnan().tolist() == [True] * calibration.task.width
