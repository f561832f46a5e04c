import numpy as np
import pytest

import monai_conformal as mc
from tests.scores import CLASSES, MALIGNANT, simulated

POLICY = {"alpha": 0.1, "findings": MALIGNANT, "outlier_rate": 0.05}


def calibrated(outlier_scores, count=99, policy=POLICY):
    logits, labels = simulated(count)
    return mc.calibrate(policy, logits=logits, labels=labels, classes=CLASSES, outlier_scores=outlier_scores)


def test_an_outlier_gets_every_class_and_flagged_rows_still_calibrate():
    calibration = calibrated(np.arange(99))
    assert calibration.outlier_above == 94  # the 5th largest
    assert calibration.groups == calibrated(None, policy=POLICY | {"outlier_rate": None}).groups
    usual, unusual, unknown = mc.predict(calibration, logits=[[0, 9, 0, 0]] * 3, outlier_scores=[94, 94.01, np.nan])
    assert (usual.set, usual.findings) == (("nv",), {"malignant": "ruled_out"})
    for one in (unusual, unknown):
        assert (len(one.set), one.findings, one.confidence) == (4, {"malignant": "undetermined"}, "non_diagnostic")
        assert "unlike" in one.notes[0]
    assert "No outlier score" in mc.predict(calibration, logits=[[0, 9, 0, 0]])[0].notes[0]


def test_ordinary_cases_are_flagged_at_the_rate():
    rng = np.random.default_rng(0)
    assert np.mean([1 - calibrated(rng.random(99)).outlier_above for _ in range(200)]) == pytest.approx(0.05, abs=0.005)


def test_a_test_that_cannot_run_is_never_silent():
    with pytest.raises(mc.InputError, match="no outlier_score"):
        calibrated(None)
    with pytest.raises(mc.InputError, match="case 0: the outlier_score is empty"):
        calibrated([np.nan, *range(98)])
    with pytest.warns(UserWarning, match="needs 19 cases"):
        assert calibrated(range(18), 18).outlier_above is None
