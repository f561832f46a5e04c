"""Segmentation in a pipeline of MONAI's own parts, and in the overlays, against the commands."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import CacheDataset, MetaTensor
from PIL import Image

from monai_conformal import InputError, calibrate, predict
from monai_conformal.calibration.api import calibrate_table
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.volumes import read_volume
from monai_conformal.handlers import CalibrationSaver, GroupCoverage, GroupDisparity, GroupMaskRate, ReportSaver
from monai_conformal.metrics import GroupMaskRateMetric
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.preprocessing import innermost
from monai_conformal.pipeline.drafts import StudyDrafter
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.tasks import as_policy
from monai_conformal.transforms import (
    ConformalDecision,
    ConformalDecisiond,
    LoadDicomVolumed,
    ReadDemographicsd,
    TrackedCompose,
)
from tests.evaluators import MASK_POLICY, PLANE, run, simulated_masks
from tests.foreign_bundles import run_stock
from tests.mask_bundles import CT, RESAMPLE, SPLEEN, WINDOW, after, make_mask_bundle, mask_model, step
from tests.reports.examples import said_in
from tests.volumes import ct_series, phantom, saved

pytestmark = pytest.mark.usefixtures("own_imports")
CALIBRATE, PREDICT, FOLDER = (
    shipped_folder("configs") / f"{name}.yaml" for name in ("calibrate", "predict", "dicom_folder")
)
VOLUME = phantom((10, 24, 32))
VOLUME[:2] = VOLUME[:, :, :7] = -1000  # so that any flip shows
TRUTH = np.digitize(VOLUME.T, [-500, 400]).astype(np.uint8)


def arrays(cases):
    return {"logits": [case["image"] for case in cases], "attributes": {"sex": [case["sex"] for case in cases]}}


@pytest.fixture(scope="module")
def fitted():
    cases = simulated_masks(21)
    return calibrate(MASK_POLICY | {"activation": "softmax"}, labels=[case["label"] for case in cases], **arrays(cases))


@pytest.mark.parametrize("decollate", [True, False])
def test_arrays_are_calibrated_decided_and_measured_as_by_the_functions(tmp_path, fitted, decollate):
    saver = CalibrationSaver(fitted.policy, tmp_path / "calibration.json")
    run(simulated_masks(21), val_handlers=[saver], decollate=decollate, batch_size=3)
    assert saver.calibration.id == fitted.id
    cases = simulated_masks(6)
    expected = predict(fitted, ids=[case["id"] for case in cases], **arrays(cases))
    metrics = {
        "missed": GroupMaskRate("missed_voxels", "spot"),
        "accepted": GroupMaskRate("accepted"),
        "coverage": GroupCoverage(),
        "disparity": GroupDisparity("missed_voxels"),
    }
    decide = ConformalDecisiond(calibration=fitted)
    state = run(cases, postprocessing=decide, key_val_metric=metrics, decollate=decollate)
    last, spot = (
        {key: state.output[-1][key] if decollate else state.output[key][-1] for key in ("decision", "possible")},
        PLANE == 2,
    )
    assert json.loads(last["decision"])["structures"] == expected[-1].structures
    assert np.array_equal(last["possible"], list(expected[-1].possible.values()))
    missed = [1 - one.possible["spot"][spot].mean() for one in expected[::2]]
    assert state.metrics["missed/sex=F"] == pytest.approx(np.mean(missed), abs=0.005)
    parts = [(one, (n == PLANE).sum()) for each in expected for n, one in enumerate(each.structures.values(), 1)]
    assert state.metrics["accepted"] == np.mean([one["accepted"] for one, _ in parts]) > 0
    assert state.metrics["coverage"] == np.mean(
        [one["interval"][0] <= size <= one["interval"][1] for one, size in parts]
    )
    assert state.metrics["disparity"] >= 0


def test_the_array_transform_takes_a_case_or_a_batch_and_probabilities(fitted):
    cases = simulated_masks(3)
    batch, told = torch.stack([case["image"] for case in cases]), [{"sex": case["sex"]} for case in cases]
    expected = predict(fitted, **arrays(cases))
    assert [one.structures for one in ConformalDecision(fitted)(batch, told)] == [one.structures for one in expected]
    one = ConformalDecision(fitted, scores="probabilities")(batch[0].softmax(0), told[0])
    assert np.array_equal(one.masks["spot"], expected[0].masks["spot"])


def test_without_grounds_everything_remains_possible(fitted):
    [case] = simulated_masks(1)
    for change in ({"is_blank": True}, {"sex": "O"}):
        data = ConformalDecisiond("image", calibration=fitted)(case | change)
        assert data["possible"].all()
        assert json.loads(data["decision"])["confidence"] == "non_diagnostic"


def test_mistakes_are_refused(tmp_path, fitted):
    [case], decide = simulated_masks(1), ConformalDecisiond("image", calibration=fitted)
    flipped = transforms.Flip(0)(MetaTensor(case["image"]))
    for attempt, message in (
        (lambda: decide(case | {"image": flipped}), "after Flip.*TrackedCompose"),
        (lambda: decide(case | {"image": case["image"].softmax(0)}), "before Invertd, Activationsd"),
        (lambda: decide(case | {"label": "mask.nii"}), "the mask and the image must be known"),
        (lambda: GroupMaskRateMetric()(decide(case | {"label": None})), "needs each case's ground-truth mask"),
        (lambda: GroupMaskRateMetric(structure="liver")(decide(case)), "one of body"),
        (lambda: ConformalDecision(fitted, classes=["spot", "body"]), "calibration's order"),
        (lambda: CalibrationSaver(MASK_POLICY, tmp_path / "c.json", model=lambda: "f"), "overlays"),
        (lambda: StudyDrafter("top_class", None, fitted, ()), "can't be drafted for a segmentation"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Noisy CT series with their masks, and what the commands make of them with a bundle like the zoo's spleen."""
    folder = tmp_path_factory.mktemp("site")
    normalise = step("NormalizeIntensityd", subtrahend=0.0, divisor=1.0)  # its record lies among the spatial ones
    root, rows, cases = make_mask_bundle(folder / "bundle", [*CT, normalise]), ["id,mask"], []
    for n in range(6):
        noise = np.random.default_rng(n).integers(250, size=VOLUME.shape).astype(VOLUME.dtype)
        tags = {"StudyInstanceUID": f"1.{n}", "PatientID": f"p{n}", "PatientSex": "FM"[n % 2]}
        series = ct_series(VOLUME + noise, f"1.{n}.1", **tags)
        files, mask = saved(series, folder / f"dicom/{n}"), folder / f"{n}.nii"
        nibabel.save(nibabel.Nifti1Image(TRUTH, read_volume(files).affine), mask)
        rows.append(f"1.{n},{mask.name}")
        cases.append({"image": list(map(str, files)), "label": str(mask)})
    (folder / "labels.csv").write_text("\n".join(rows))
    (policy := folder / "policy.yaml").write_text(json.dumps(MASK_POLICY))
    tally = infer_folder(folder / "dicom", root, folder / "scores.csv", labels=folder / "labels.csv", policy=policy)
    assert (tally.scored, tally.unreadable) == (6, [])
    calibration = calibrate_table(folder / "scores.csv", as_policy(policy))
    saved(ct_series(0 * VOLUME, "1.6.1", StudyInstanceUID="1.6", PatientID="blank"), folder / "dicom/6")
    saved(ct_series(VOLUME, "1.7.1", StudyInstanceUID="1.7", PatientID="other", PatientSex="O"), folder / "dicom/7")
    report_folder(folder / "dicom", root, folder / "command", calibration)
    return folder, calibration, cases


def reports_in(folder):
    """All that the reports say, and their masks."""
    said = said_in(folder)
    for case in (case for record in said.values() for case in record["cases"]):
        case["seg"] = "seg" in case
    return said, {file.name: pydicom.dcmread(file).PixelData for file in folder.glob("*.seg.dcm")}


@pytest.mark.filterwarnings("ignore:.*has no row for")
def test_the_overlays_give_the_calibration_and_the_reports_of_the_commands(tmp_path, monkeypatch, site):
    folder, calibration, _ = site
    monkeypatch.chdir(tmp_path)
    root, paths = folder / "bundle", {"dicom_dir": str(folder / "dicom"), "policy": str(folder / "policy.yaml")}
    run_stock(root, CALIBRATE, FOLDER, labels_table=str(folder / "labels.csv"), **paths).run()
    assert Calibration.load("calibration.json") == calibration
    run_stock(root, PREDICT, FOLDER, output_dir="own", **paths, **{"dataloader::batch_size": 2}).run()
    said, masks = reports_in(tmp_path / "conformal")
    assert (said, masks) == reports_in(folder / "command")
    assert len(masks) >= 6
    assert said["1.6"]["confidence"] == said["1.7"]["confidence"] == "non_diagnostic"
    assert {nibabel.load(file).shape for file in Path("own").iterdir()} == {TRUTH.shape}
    assert all(json.loads(line)["structures"] for line in Path("conformal/decisions.jsonl").read_text().splitlines())


def test_an_overlay_leaves_a_networks_several_outputs_to_its_postprocessing(tmp_path, monkeypatch, site):
    monkeypatch.chdir(tmp_path)
    pair = "$lambda x, network: (-network(x), network(x))"
    root = make_mask_bundle(tmp_path / "pair", post=[after("Lambdad", func="$lambda x: x[1]"), *SPLEEN], inferer=pair)
    data = {"dataset::data": site[2], "policy": str(site[0] / "policy.yaml")}
    run_stock(root, CALIBRATE, **data).run()
    assert Calibration.load("calibration.json").groups[0].structures["spot"].margin < 0.5
    assert (nibabel.load(next((root / "saved").iterdir())).get_fdata() == TRUTH).mean() > 0.9


def own_pipeline(site, kind=TrackedCompose):
    steps = ConfigParser({"steps": [*RESAMPLE, WINDOW]}).get_parsed_content("steps")
    told = ReadDemographicsd(input="volume", selection={"modality": "CT"})
    preprocessing = kind([told, LoadDicomVolumed("image"), *steps])
    own = [
        transforms.Activationsd("pred", softmax=True),
        transforms.Invertd("pred", preprocessing, "image", nearest_interp=False),
    ]
    parts = {"network": mask_model(site[0] / "bundle").network, "preprocessing": preprocessing, "batch_size": 2}
    return parts, transforms.Compose([*own, transforms.AsDiscreted("pred", argmax=True)])


def test_a_pipeline_of_ones_own_gives_the_commands_masks_on_the_sources_grid(tmp_path, site):
    (_, calibration, cases), (parts, own) = site, own_pipeline(site)
    saver = CalibrationSaver(MASK_POLICY, tmp_path / "calibration.json", postprocessing=own)
    run(cases, val_handlers=[saver], postprocessing=own, **parts)
    for made, expected in zip(saver.calibration.groups, calibration.groups, strict=True):
        assert vars(made.structures["spot"]) == pytest.approx(vars(expected.structures["spot"]), abs=1e-3)
    decide = ConformalDecisiond(calibration=calibration, model=calibration.model, postprocessing=own)
    save = transforms.SaveImaged("masks", output_dir=tmp_path / "masks", separate_folder=False, print_log=False)
    handlers = [ReportSaver(tmp_path / "reports", calibration, "masks", "1")]
    state = run(cases[:1], postprocessing=transforms.Compose([decide, own, save]), val_handlers=handlers, **parts)
    written, labels = nibabel.load(next((tmp_path / "masks").iterdir())), state.output[0]["pred"][0].numpy()
    assert np.allclose(written.affine, nibabel.load(cases[0]["label"]).affine)
    assert np.array_equal(written.get_fdata(), np.stack([labels == 1, labels == 2], axis=-1))
    [seg] = (tmp_path / "reports").glob("*.seg.dcm")
    assert len(pydicom.dcmread(seg).SegmentSequence) == 4


def test_scores_that_cant_be_placed_are_refused(tmp_path, site):
    _, calibration, cases = site
    decide = ConformalDecisiond(calibration=calibration, model=calibration.model)
    (tracked, own), (plain, _) = own_pipeline(site), own_pipeline(site, transforms.Compose)
    partly = TrackedCompose([LoadDicomVolumed("image"), lambda data: data])
    for attempt, message in (
        (lambda: run(cases[:1], postprocessing=decide, **plain), "after Orientation"),
        (lambda: run(cases[:1], postprocessing=transforms.Compose([own.transforms[1], decide]), **tracked), "inverted"),
        (lambda: CacheDataset(cases[:1], partly, progress=False), "must run as a whole"),
    ):
        with pytest.raises((RuntimeError, InputError)) as raised:
            attempt()
        assert message in str(innermost(raised.value))


def test_a_true_mask_is_compared_before_it_is_resampled_and_a_picture_is_saved_upright(tmp_path):
    truth, cases = (TRUTH[..., 5] == 2).astype(np.uint8), []
    for n in range(3):
        cases.append({name: str(tmp_path / f"{name}{n}.png") for name in ("image", "label")})
        for file in cases[-1].values():
            Image.fromarray(255 * truth.T).save(file)
    both = ["image", "label"]
    load = transforms.LoadImaged(both, ensure_channel_first=True)
    parts = {"preprocessing": TrackedCompose([load, transforms.Flipd(both, 0), transforms.Resized(both, (64, 48))])}
    parts["inferer"] = lambda images, _: images / 10 - 12
    policy = {"task": "segmentation", "alpha": 0.4, "classes": "spot", "one_per_patient": False}
    saver = CalibrationSaver(policy, tmp_path / "calibration.json")
    run(cases, val_handlers=[saver], **parts)
    assert saver.calibration.pooled.structures["spot"].margin == 0
    save = transforms.SaveImaged("possible", output_dir=tmp_path, output_ext=".png", output_dtype=np.uint8)
    run(
        cases[:1], postprocessing=transforms.Compose([ConformalDecisiond(calibration=saver.calibration), save]), **parts
    )
    assert np.array_equal(np.asarray(Image.open(tmp_path / "image0/image0_trans.png")), truth.T)
