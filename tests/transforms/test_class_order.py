"""A score or a label taken for another class's would rule findings out on no grounds."""

import json

import numpy as np
import pytest
import torch

import monai_conformal as mc
from monai_conformal.metrics import GroupCoverageMetric
from monai_conformal.transforms import ConformalDecision, ConformalDecisiond

LABELS = np.arange(300) % 3
LOGITS = np.random.default_rng(0).normal(size=(300, 3)) + 4 * np.eye(3)[LABELS]
SICK = LABELS == 0
POLICY = {"alpha": 0.1, "findings": {"sick": {"classes": ["sick"], "miss_rate": 0.1, "false_alarm_rate": 0.1}}}


def test_the_policys_order_is_not_taken_for_the_networks():
    outputs = ["sick", "other", "well"]
    calibration = mc.calibrate(POLICY | {"classes": outputs[::-1]}, logits=LOGITS, labels=LABELS, classes=outputs)
    with pytest.raises(mc.InputError, match="order of your scores as `classes`"):
        ConformalDecision(calibration)
    assert ConformalDecision(calibration, classes=outputs)(torch.tensor([6.0, 0, -1])).findings["sick"] == "ruled_in"


@pytest.mark.parametrize("order", [["sick", "well"], ["well", "sick"]])
def test_a_single_output_keeps_its_class(order):
    calibration = mc.calibrate(POLICY | {"classes": order}, logits=LOGITS[:, 0] - 2, labels=SICK, classes=["sick"])
    case = ConformalDecisiond(calibration=calibration)({"pred": torch.tensor([5.0]), "label": 1})
    assert json.loads(case["decision"])["findings"] == {"sick": "ruled_in"}
    assert mc.predict(calibration, logits=[5.0])[0].findings == {"sick": "ruled_in"}
    coverage = GroupCoverageMetric()
    coverage(case)
    assert coverage.aggregate().value == 1
