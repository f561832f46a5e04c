import json

import pytest
import torch
from PIL import Image

from monai_conformal.calibration.api import calibrate, predict
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.dicom.selection import Selection
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.model import Model
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.study import open_model
from tests.foreign_bundles import CLASSES, dicom_of, make_foreign, picture, run_stock
from tests.reports.examples import said_in

pytestmark = pytest.mark.usefixtures("own_imports")
CALIBRATE, PREDICT, FOLDER = (
    shipped_folder("configs") / f"{name}.yaml" for name in ("calibrate", "predict", "dicom_folder")
)


@pytest.fixture(autouse=True)
def policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("alpha: 0.4\nmethod: lac\nfindings: {d: {classes: D, miss_rate: 0.4}}")


def pictures(folder, mode):
    for seed in range(13):
        Image.fromarray(picture(seed)).convert(mode).save(folder / f"{seed}.png")
    return [{"image": str(folder / f"{seed}.png"), "label": seed % 4, "patient_id": str(seed)} for seed in range(13)]


def decided(folder):
    return [json.loads(line) for line in (folder / "conformal/decisions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("quirk", "mode"), [("jpeg_sigmoids_no_run", "RGB"), ("val_handlers_one_hot", "L"), ("loader_in_initialize", "RGB")]
)
def test_the_overlays_calibrate_and_decide_on_raw_logits(tmp_path, quirk, mode):
    root, data = make_foreign(tmp_path / "bundle", quirk), pictures(tmp_path, mode)
    for overlay in (CALIBRATE, PREDICT):
        run_stock(root, overlay, **{"dataset::data": data}).run()
    model, made = open_model(root, "calibration.json", select=Selection(modality="CR"))
    logits = torch.stack(model.score(case["image"] for case in data))
    expected = calibrate("policy.yaml", logits=logits, labels=[case["label"] for case in data], classes=CLASSES)
    assert made.pooled.set.log_remaining == pytest.approx(expected.pooled.set.log_remaining, abs=1e-4)
    sets = [list(one.set) for one in predict(expected, logits=logits, classes=CLASSES)]
    differing = sum(one["set"] != other for one, other in zip(decided(tmp_path), sets, strict=True))
    assert differing <= 1  # the case that is the threshold may fall either way in a batch


@pytest.mark.parametrize(
    ("listed", "names"),
    [("", ["no_ill", "ill"]), ("classes: [ill]", ["no_ill", "ill"]), ("classes: [well, ill]", ["well", "ill"])],
)
def test_a_network_with_one_output_is_calibrated_as_a_binary_task(tmp_path, listed, names):
    root = make_foreign(tmp_path / "bundle", "jpeg_sigmoids_no_run", classes=["ill"], outputs=1)
    (tmp_path / "policy.yaml").write_text(f"alpha: 0.4\n{listed}")
    data = pictures(tmp_path, "RGB")
    labels = [int(logit > 0) for logit in Model(root).score(case["image"] for case in data)]
    assert set(labels) == {0, 1}
    data = [case | {"label": label} for case, label in zip(data, labels, strict=True)]
    for overlay in (CALIBRATE, PREDICT):
        run_stock(root, overlay, **{"dataset::data": data}).run()
    assert [one["set"] for one in decided(tmp_path)] == [[names[label]] for label in labels]
    assert open_model(root, "calibration.json", select=Selection(modality="CR"))[1].classes == tuple(names)


def test_a_dicom_folder_gets_reports(tmp_path):
    root = make_foreign(tmp_path / "bundle", "jpeg_sigmoids_no_run")
    for seed in range(5):
        dicom_of(seed, tmp_path / f"dicom/{seed}.dcm")
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{n}.dcm,{'abcd'[n % 4]}\n" for n in range(5)))
    run_stock(root, CALIBRATE, FOLDER, labels_table="labels.csv").run()
    run_stock(root, PREDICT, FOLDER).run()
    assert Calibration.load("calibration.json").model == Model(root).fingerprint
    assert len(decided(tmp_path)) == len(list(tmp_path.glob("conformal/*.sr.dcm"))) == 5


def test_the_overlay_writes_the_reports_of_the_command(tmp_path):
    root = make_foreign(tmp_path / "bundle", "jpeg_sigmoids_no_run")
    for seed in range(5):
        dicom_of(seed, tmp_path / f"dicom/{seed}.dcm", StudyInstanceUID=f"1.{seed}")
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{n}.dcm,{'abcd'[n % 4]}\n" for n in range(5)))
    (tmp_path / "policy.yaml").write_text("alpha: 0.4\nmodel: {selection: {view: PA}}")
    run_stock(root, CALIBRATE, FOLDER, labels_table="labels.csv").run()
    for seed, view in enumerate(["LL", None]):
        dicom_of(seed, tmp_path / f"dicom/other{seed}.dcm", StudyInstanceUID=f"1.{seed}", ViewPosition=view)
    with pytest.warns(UserWarning, match="Files skipped"):
        run_stock(root, PREDICT, FOLDER, **{"dataloader::batch_size": 1}).run()
    report_folder(tmp_path / "dicom", root, tmp_path / "command", tmp_path / "calibration.json")
    said = said_in(tmp_path / "conformal")
    assert said == said_in(tmp_path / "command")
    assert "Not assessed: 1 other image of this study (view is not PA)." in said["1.0"]["text"]["notes"]
    assert said["1.1"]["confidence"] == "non_diagnostic"


@pytest.mark.parametrize(
    ("override", "message"),
    [({"checkpoint": "absent.pt"}, "weights are not those"), ({"transforms::2::a_max": 99}, "preprocessing differs")],
)
def test_an_override_that_changes_the_logits_is_refused(tmp_path, override, message):
    root = make_foreign(tmp_path / "bundle", "val_handlers_one_hot")
    with pytest.raises(RuntimeError) as raised:
        run_stock(root, CALIBRATE, **{"dataset::data": pictures(tmp_path, "L")}, **override).run()
    assert message in str(raised.value.__cause__)
    assert not (tmp_path / "calibration.json").exists()
