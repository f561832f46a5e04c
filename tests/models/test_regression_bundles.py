import json

import pytest
import torch

from monai_conformal.errors import InputError
from monai_conformal.models.fingerprint import BundleFingerprint
from monai_conformal.models.model import Model
from monai_conformal.pipeline.study import open_model, report_study
from monai_conformal.tasks import as_policy
from tests.images import radiograph
from tests.tiny_bundle import REGRESSION_POLICY, make_bundle, make_regression_bundle


def policy(*outputs):
    return as_policy(REGRESSION_POLICY | {"outputs": outputs})


@pytest.mark.parametrize("outputs", [("pred",), ("sigma", "pred"), ("lower", "pred", "upper")])
def test_outputs_are_taken_as_they_are_and_in_the_networks_order(tmp_path, outputs):
    model, calibration = open_model(make_regression_bundle(tmp_path / "bundle", outputs))
    radiograph(seed=1).save_as(file := tmp_path / "one.dcm")
    [values] = model.score([file])
    assert model.classes == outputs
    assert torch.equal(values, model.network(model.prepare([file])[None])[0])
    decision = report_study(model, calibration, [file]).report.decision
    assert decision.estimate == values[outputs.index("pred")].item()
    assert decision.interval == pytest.approx((decision.estimate - 13, decision.estimate + 13), abs=1.5)


def test_the_fingerprint_tells_names_and_order_apart(tmp_path):
    root = make_regression_bundle(tmp_path, ("pred", "sigma"))
    orders = [("pred",), ("pred", "sigma"), ("sigma", "pred"), ("pred", "lower", "upper"), ("lower", "pred", "upper")]
    models = [Model(root, "cpu", policy(*order)) for order in orders]
    assert len({model.fingerprint for model in models}) == len(orders)
    assert BundleFingerprint(root, models[0].network, models[0].preprocessing)() == models[0].fingerprint
    with pytest.raises(InputError, match=r"taken for pred\. List them"):
        models[0].run(torch.rand(1, 1, 16, 16))


def test_a_postprocessing_that_changes_the_values_is_applied_or_refused_by_name(tmp_path):
    root = make_regression_bundle(tmp_path / "bundle")
    radiograph(seed=1).save_as(file := tmp_path / "one.dcm")
    config = json.loads((root / "configs/inference.json").read_text())

    def model_with(*steps):
        postprocessing = {"_target_": "Compose", "transforms": [{"keys": ["pred", "label"]} | one for one in steps]}
        (root / "configs/inference.json").write_text(json.dumps(config | {"postprocessing": postprocessing}))
        return Model(root, "cpu", policy("pred"))

    plain, months = Model(root, "cpu", policy("pred")), model_with({"_target_": "Lambdad", "func": "$lambda x: 12 * x"})
    assert torch.equal(months.score([file])[0], 12 * plain.score([file])[0])
    assert months.fingerprint != plain.fingerprint
    assert model_with({"_target_": "EnsureTyped"}, {"_target_": "SaveClassificationd"}).fingerprint == plain.fingerprint
    with pytest.raises(InputError, match="step Lambdad in the postprocessing"):
        model_with({"_target_": "Lambdad", "func": "$lambda x: f'{x} months'"})


def test_a_bundle_may_name_its_outputs(tmp_path):
    root = make_regression_bundle(tmp_path, ("sigma", "pred"))
    metadata = json.loads((file := root / "configs/metadata.json").read_text())
    metadata["network_data_format"]["outputs"]["pred"]["channel_def"] = {"0": "sigma", "1": "pred"}
    file.write_text(json.dumps(metadata))
    model = Model(root, "cpu", policy("sigma", "pred"), ("pred", "sigma"))
    assert model.classes == ("sigma", "pred")
    assert BundleFingerprint(root, model.network, model.preprocessing)() == model.fingerprint
    for other in (policy("pred", "sigma"), policy()):
        with pytest.raises(InputError, match="in its order"):
            Model(root, "cpu", other)


def test_a_policy_for_the_other_task_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"looks like a regression bundle.*task: regression"):
        Model(make_regression_bundle(tmp_path / "age"), "cpu", as_policy({"alpha": 0.1, "classes": ["a", "b"]}))
    with pytest.raises(InputError, match=r"looks like a classification bundle.*policy is for a regression"):
        Model(make_bundle(tmp_path / "chest"), "cpu", policy())
