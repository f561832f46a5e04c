"""A promise, a confidence word and a drift reference say only what the calibration's cases bear out."""

import numpy as np
import pandas as pd
import pytest
import torch

import monai_conformal as mc
from monai_conformal.calibration.decision import combine
from monai_conformal.calibration.drift import DriftWatch, drift_scores
from monai_conformal.calibration.promises import promises, summary
from tests.scores import CLASSES, MALIGNANT, simulated

POLICY = {"alpha": 0.1, "findings": MALIGNANT}
LOGITS, LABELS = simulated(400)
NAMES = np.array(CLASSES)[LABELS]
CLEAR = [[0.0, 9.0, 0.0, 0.0]]


def calibrated(policy=POLICY, **given):
    return mc.calibrate(policy, **{"logits": LOGITS, "labels": LABELS, "classes": CLASSES} | given)


def wording(calibration):
    return " ".join([summary(calibration), *promises(calibration, mc.predict(calibration, logits=CLEAR)[0])])


@pytest.mark.filterwarnings("ignore:.*patient_id")
@pytest.mark.parametrize("patients", [None, [""] * 400, ["ANON"] * 400, [*range(200), *[""] * 200]])
def test_without_patient_ids_the_promise_is_per_image(patients):
    calibration = calibrated(POLICY | {"confidence": 0.9}, patient_ids=patients)
    assert calibration.pooled.cases == 400
    assert "Rates are per image and approximate" in wording(calibration)
    assert not any(words in wording(calibration) for words in ("patients with", "new patient", "90% confidence"))


def test_a_few_rows_without_an_id_are_left_out():
    with pytest.warns(UserWarning, match="case 398, case 399: the patient_id is missing.* left out"):
        calibration = calibrated(patient_ids=[*(n // 2 for n in range(398)), "", ""])
    assert calibration.pooled.cases == 199
    assert "10% of patients with it" in wording(calibration)


@pytest.mark.parametrize("told", [{"sex": ""}, {"sex": "O"}], ids=["most cautious", "pooled"])
def test_borrowed_thresholds_are_never_highly_confident(told):
    calibration = calibrated(POLICY | {"groups": "sex", "small_groups": "pool"}, attributes={"sex": ["F", "M"] * 200})
    own, borrowed = mc.predict(calibration, logits=CLEAR * 2, attributes=[{"sex": "F"}, told])
    assert (own.set, own.findings) == (borrowed.set, borrowed.findings)
    assert (own.confidence, borrowed.confidence) == ("highly_confident", "cautionary")
    assert combine(calibration, [own, borrowed]).confidence == "cautionary"


def test_a_rule_out_names_the_class_that_no_calibration_case_had():
    with pytest.warns(UserWarning, match="No calibration case is labelled bcc"):
        calibration = calibrated(logits=LOGITS[LABELS != 2], labels=LABELS[LABELS != 2])
    clear, sick = mc.predict(calibration, logits=[*CLEAR, [9.0, 0, 0, 0]])
    assert clear.findings == {"malignant": "ruled_out"}
    assert clear.notes == ("The rule-out of Malignant does not cover Bcc: no calibration case of this group had it.",)
    assert sick.notes == ()


def test_calibrating_on_all_rows_raises_no_false_drift_alarm():
    """A fifth of the patients have ten hard images each, and the stream has one image of each patient."""

    def patients(count, seed):
        images = np.where(np.random.default_rng(seed).random(count) < 0.2, 10, 1)
        patient = np.repeat(np.arange(count), images)
        return (*simulated(len(patient), seed, skill=np.where(images[patient] > 1, 0.5, 5)), patient)

    alarms = 0
    for seed in range(10):
        logits, labels, patient = patients(300, seed)
        policy = {"alpha": 0.1, "one_per_patient": False}
        calibration = mc.calibrate(policy, logits=logits, labels=labels, patient_ids=patient)
        logits, _, patient = patients(200, seed + 100)
        watch = DriftWatch(calibration, calibration.groups[0], "scores")
        firsts = torch.from_numpy(logits[np.unique(patient, return_index=True)[1]])
        for case, score in enumerate(drift_scores(calibration.task, firsts)):
            watch.add(score, str(case))
        alarms += watch.in_alarm
    assert alarms <= 1


@pytest.mark.parametrize("prefix", ["", "logit_"])
def test_a_dataframes_columns_are_matched_by_name(prefix):
    frame = pd.DataFrame(LOGITS, columns=[prefix + name for name in CLASSES])
    turned, expected = frame.iloc[:, ::-1], calibrated()
    assert calibrated(logits=turned) == calibrated(logits=frame, classes=None) == expected
    assert (
        calibrated(POLICY | {"classes": CLASSES}, logits=turned, labels=NAMES, classes=None).pooled == expected.pooled
    )
    assert calibrated(labels=pd.get_dummies(NAMES)) == expected
    for given in (turned, pd.DataFrame(LOGITS)):
        assert list(mc.predict(expected, logits=given)) == list(mc.predict(expected, logits=LOGITS))


def test_a_dataframe_that_could_be_misread_is_refused():
    frame = pd.DataFrame(LOGITS, columns=CLASSES)
    with pytest.raises(mc.InputError, match="mel, nv, bcc, other"):
        mc.predict(calibrated(), logits=frame.rename(columns={"df": "other"}))
    with pytest.raises(mc.InputError, match="mel, nv, bcc, other"):
        calibrated(logits=frame.rename(columns={"df": "other"}))
    with pytest.raises(mc.InputError, match="Give one DataFrame"):
        mc.predict(calibrated(), logits=[frame.iloc[0]])
    with pytest.raises(mc.InputError, match="prob_mel"):
        mc.predict(calibrated(), logits=frame.add_prefix("prob_"))
    with pytest.raises(mc.InputError, match="Give the labels as names"):
        calibrated(POLICY | {"classes": CLASSES}, logits=frame.iloc[:, ::-1], classes=None)


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.nn.Softmax(dim=1)])
def test_probabilities_given_as_logits_are_refused(activation):
    with pytest.raises(mc.InputError, match=r"but logits are expected\. Pass them as `probabilities`"):
        mc.predict(calibrated(), logits=activation(torch.from_numpy(LOGITS)))
