"""The bundle's configs and policy, and the script that measures it, on constructed volumes."""

import csv
import shutil

import nibabel
import numpy as np
import pytest
from monai.bundle import run
from monai.utils import set_determinism

from monai_conformal.calibration.api import calibrate_table
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError
from monai_conformal.models.model import Model
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.study import open_model
from monai_conformal.tasks import as_policy
from scripts.measure_segmentation import logits_of, measure, read_tables
from tests.tiny_bundle import CHEST

HIPPOCAMPUS = CHEST.with_name("hippocampus")
SPLITS = {"train": range(4), "calibration": range(100, 120), "test": range(200, 204)}
AFFINE = np.diag([-1.0, 1.0, 1.5, 1.0])  # so that the preprocessing has to turn and resample it


def volume(number):
    """A bright box before a dark one."""
    rng, mask = np.random.default_rng(number), np.zeros((14, 16, 10), np.uint8)
    left = rng.integers(1, 5)
    mask[left : left + 7, 8:14, 2:8], mask[left : left + 7, 2:8, 2:8] = 1, 2
    return (np.array([300, 500, 100])[mask] + rng.normal(0, 40, mask.shape)).astype(np.float32), mask


def run_config(root, name, **overrides):
    run(config_file=str(root / f"configs/{name}.yaml"), bundle_root=str(root), logging_file=False, **overrides)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hippocampus") / "bundle"
    shutil.copytree(HIPPOCAMPUS, root, ignore=shutil.ignore_patterns("models", "eval", "data"))
    config = root / "configs/inference.yaml"
    config.write_text(config.read_text().replace("[32, 48, 32]", "[12, 16, 16]").replace("[16, 32, 64]", "[8, 8, 8]"))
    for folder, part in (("images", 0), ("masks", 1)):
        (root / "data" / folder).mkdir(parents=True)
        for n in (n for numbers in SPLITS.values() for n in numbers):
            nibabel.save(nibabel.Nifti1Image(volume(n)[part], AFFINE), root / f"data/{folder}/{n}.nii")
    for split, numbers in SPLITS.items():
        rows = [f"{n}.nii,images/{n}.nii,masks/{n}.nii,p{n}" for n in numbers]
        (root / f"data/{split}.csv").write_text("\n".join(["id,image,mask,patient_id", *rows]), "utf-8-sig")
    run_config(root, "train", epochs=30, learning_rate=0.03)
    set_determinism(None)
    run_config(root, "calibrate")
    return root


def test_without_weights_it_is_refused(root, tmp_path):
    untrained = shutil.copytree(root, tmp_path / "bundle", ignore=shutil.ignore_patterns("models", "data"))
    with pytest.raises(InputError, match=r"models/model\.pt is missing.*configs/train\.yaml"):
        Model(untrained, policy=root / "policy.yaml")
    with pytest.raises(InputError, match=r"has no calibration yet.*docs/README\.md"):
        open_model(untrained)


def test_inference_saves_the_masks_that_the_model_gives(root, tmp_path):
    image = root / "data/images/200.nii"
    run_config(root, "inference", datalist=[{"image": str(image)}], output_dir=str(tmp_path))
    saved, maps = (
        nibabel.load(tmp_path / "200_mask.nii.gz"),
        Model(root, policy=root / "policy.yaml").score_maps([image]),
    )
    assert np.array_equal(saved.affine, AFFINE)
    assert (saved.get_fdata() == volume(200)[1]).mean() > 0.9
    for place in range(2):
        assert np.array_equal(saved.get_fdata() == place + 1, maps.structure(place)[1])


def test_the_config_calibrates_as_the_commands_do(root, tmp_path):
    policy = root / "policy.yaml"
    infer_folder(root / "data/images", root, tmp_path / "scores.csv", root / "data/calibration.csv", policy)
    calibration = Calibration.load(root / "models/calibration.json")
    assert calibration.policy.unit == "mL"
    assert calibration.id == calibrate_table(tmp_path / "scores.csv", as_policy(policy)).id


def test_evaluate_finds_the_promise_kept_on_the_calibration_cases(root):
    run_config(root, "evaluate", table=str(root / "data/calibration.csv"))
    with (root / "eval/metrics.csv").open(newline="") as file:
        metrics = dict(csv.reader(file))
    for name in ("anterior", "posterior"):
        assert 0 < float(metrics[f"missed_voxels/{name}"]) <= 0.1 * 21 / 20 - 1 / 20
        assert float(metrics[f"size_coverage/{name}"]) >= 0.95


def test_the_measurement_has_the_models_scores_and_counts_voxels_as_predict_does(root):
    table, policy = read_tables([root / "data/calibration.csv"]), as_policy(root / "policy.yaml")
    logits = logits_of(root, table.image)
    odds = logits[0][1] - logits[0][[0, 2]].logsumexp(0)
    scores = Model(root, policy=policy).score_maps([table.image[0]]).structure(0)[0]
    assert np.corrcoef(odds.flatten(), scores.flatten())[0, 1] > 0.99
    assert float(odds.max()) == pytest.approx(scores.max(), abs=0.5)
    mean, _ = measure(policy, table, logits, [volume(n)[1] for n in SPLITS["calibration"]], splits=2)
    assert (mean["missed, per group"] <= mean["missed, own mask"]).all()
    assert (mean["growth"] >= 1).all()
