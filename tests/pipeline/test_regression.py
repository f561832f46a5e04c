"""A regression bundle through `init`, `infer`, the overlays, and MONAI's transforms and handlers."""

import json

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from monai_conformal.app.init import write_starting_files
from monai_conformal.calibration.api import calibrate, predict
from monai_conformal.calibration.calibration import Calibration
from monai_conformal.errors import InputError
from monai_conformal.handlers import CalibrationSaver, GroupCoverage, GroupSetSize
from monai_conformal.models.bundle import shipped_folder
from monai_conformal.models.model import Model
from monai_conformal.pipeline.draft_table import draft_folder
from monai_conformal.pipeline.folder import report_folder
from monai_conformal.pipeline.infer.run import infer_folder
from monai_conformal.pipeline.infer.scorer import Dropout
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy
from monai_conformal.transforms import ConformalDecisiond
from monai_conformal.transforms.decision import read_decisions
from tests.foreign_bundles import dicom_of, make_foreign, run_stock
from tests.images import radiograph, save
from tests.reports.examples import said_in
from tests.tiny_bundle import make_regression_bundle


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return make_regression_bundle(tmp_path_factory.mktemp("age"), ("sigma", "pred"))


@pytest.fixture
def folder(tmp_path):
    for seed in range(3):
        save(radiograph(seed=seed), tmp_path / f"dicom/{seed}.dcm")
    return tmp_path / "dicom"


def test_infer_writes_outputs_and_numbers(tmp_path, bundle, folder):
    labels, out, policy = tmp_path / "labels.csv", tmp_path / "scores.csv", bundle / "policy.yaml"
    labels.write_text("id;label;Lower\n0;120,5;1\n1;-3;1\n2;99;1\n")
    with pytest.warns(UserWarning, match="left out the columns Lower"):
        infer_folder(folder, bundle, out, labels, policy)
    table = read_table(out)
    assert not table.has("lower")
    assert table.numbers("label").tolist() == [120.5, -3, 99]
    expected = torch.stack(Model(bundle, "cpu", policy).score(sorted(folder.iterdir())))
    assert np.stack([table.numbers("sigma"), table.numbers("pred")], 1).tolist() == expected.tolist()
    labels.write_text("id,label\n0,12\n1,ten years\n")
    with pytest.raises(InputError, match=r"labels\.csv: row 3: label is 'ten years'"):
        infer_folder(folder, bundle, out, labels, policy)


def test_drafters_and_dropout_refuse_it(tmp_path, bundle, folder):
    for drafter in ("top_class", "chest_report"):
        with pytest.raises(InputError, match="can't be drafted for a regression"):
            draft_folder(folder, bundle, drafter, tmp_path / "drafts.csv")
    with pytest.raises(InputError, match="For a regression, leave out --dropout"):
        infer_folder(folder, bundle, tmp_path / "scores.csv", None, bundle / "policy.yaml", dropout=Dropout(5))


def test_init_makes_the_user_state_the_unit(tmp_path):
    root = make_foreign(tmp_path / "bundle", classes=["age"], outputs=1, metadata={"task": "Age regression"})
    write_starting_files(str(root), tmp_path)
    with pytest.raises(InputError, match="unit is missing"):
        as_policy(file := tmp_path / "policy.yaml")
    file.write_text(file.read_text().replace("# unit:", "unit:"))
    assert Model(root, "cpu", file).classes == ("pred",)


@pytest.mark.parametrize("outputs", [("pred",), ("sigma", "pred"), ("lower", "pred", "upper")])
def test_handlers_calibrate_decide_and_measure_values_that_look_like_probabilities(tmp_path, outputs):
    pred, noise = torch.rand(2, 200, generator=torch.Generator().manual_seed(0))
    columns = {"pred": pred, "sigma": 1 - pred, "lower": 0.9 * pred, "upper": 0.9 * pred + 0.1}
    values, labels = torch.stack([columns[name] for name in outputs], dim=1), pred + (noise - 0.5) / 4
    policy = {"task": "regression", "unit": "1", "alpha": 0.1, "one_per_patient": False}
    policy |= {"outputs": outputs} if len(outputs) > 1 else {}
    engine, batch = Engine(lambda _, batch: batch), {"pred": values, "label": labels}
    CalibrationSaver(policy, file := tmp_path / "calibration.json").attach(engine)
    engine.run([batch])

    decide = ConformalDecisiond(calibration=file)
    decided = [one.decision.measurement for one in read_decisions(decide(batch), "decision")[0]]
    expected = predict(calibrate(policy, logits=values, labels=labels), logits=values)
    assert decided == [one.measurement for one in expected]
    assert json.loads(decide({"pred": values[0]})["decision"])["interval"] == list(expected[0].interval)
    with pytest.raises(InputError, match="each of the policy's outputs"):
        decide({"pred": torch.zeros(5, 4)})

    engine = Engine(lambda _, batch: decide(batch))
    GroupCoverage().attach(engine, "coverage")
    GroupSetSize().attach(engine, "width")
    metrics = engine.run([batch]).metrics
    assert metrics["coverage"] == pytest.approx(181 / 200)
    assert metrics["width"] == pytest.approx(expected.intervals.diff().mean().item())


@pytest.mark.usefixtures("own_imports")
@pytest.mark.parametrize("outputs", [["pred"], ["upper", "pred", "lower"]])
def test_the_overlays_write_the_reports_of_the_command(tmp_path, monkeypatch, outputs):
    monkeypatch.chdir(tmp_path)
    root = make_foreign(tmp_path / "bundle", "jpeg_sigmoids_no_run", classes=[], outputs=len(outputs))
    for seed in range(5):
        dicom_of(seed, tmp_path / f"dicom/{seed}.dcm", StudyInstanceUID=f"1.{seed}")
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{n}.dcm,{n}.5\n" for n in range(5)))
    (tmp_path / "policy.yaml").write_text(f"task: regression\nunit: mm\nalpha: 0.4\noutputs: {outputs}")
    calibrating, predicting, of_folder = (
        shipped_folder("configs") / f"{name}.yaml" for name in ("calibrate", "predict", "dicom_folder")
    )
    run_stock(root, calibrating, of_folder, labels_table="labels.csv").run()
    run_stock(root, predicting, of_folder, **{"dataloader::batch_size": 1}).run()
    model = Model(root, "cpu", "policy.yaml")
    assert Calibration.load("calibration.json").model == model.fingerprint
    decided = list(map(json.loads, (tmp_path / "conformal/decisions.jsonl").read_text().splitlines()))
    estimates = [row[outputs.index("pred")].item() for row in model.score(sorted(tmp_path.glob("dicom/*")))]
    assert [one["estimate"] for one in decided] == pytest.approx(estimates)
    assert sum(one["interval"][0] <= n + 0.5 <= one["interval"][1] for n, one in enumerate(decided)) >= 3
    report_folder(tmp_path / "dicom", root, tmp_path / "command", tmp_path / "calibration.json")
    assert len(said := said_in(tmp_path / "conformal")) == 5
    assert said == said_in(tmp_path / "command")
