import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import monai_conformal as mc
from monai_conformal.calibration.decision import combine
from tests.needs import DEVICES
from tests.scores import CLASSES, MALIGNANT, simulated

POLICY = {"alpha": 0.1, "findings": MALIGNANT}
LOGITS, LABELS = simulated(200)
NAMES = np.array(CLASSES)[LABELS]
IDS = [f"case{n}" for n in range(200)]


def calibrated(policy=None, **changes):
    arguments = {"logits": LOGITS, "labels": LABELS, "classes": CLASSES, "ids": IDS} | changes
    return mc.calibrate(POLICY | (policy or {}), **arguments)


def records(calibration, **arguments):
    return [decision.record() for decision in mc.predict(calibration, **({"logits": LOGITS, "ids": IDS} | arguments))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("policy", [{"boundary": "random"}, {"method": "raps", "temperature": "auto"}], ids=str)
def test_a_case_gets_one_decision_alone_in_any_order_and_after_saving(policy, device, tmp_path):
    calibration = calibrated(policy)
    expected = records(calibration)
    calibration.save(tmp_path / "c.json")
    logits = torch.tensor(LOGITS, device=device)
    assert records(tmp_path / "c.json", logits=logits) == expected
    assert mc.Calibration.load(tmp_path / "c.json").id == calibration.id
    assert records(calibration, logits=LOGITS[::-1], ids=IDS[::-1]) == expected[::-1]
    assert [records(calibration, logits=logits[n : n + 1], ids=[IDS[n]])[0] for n in range(200)] == expected
    assert records(calibration, logits=LOGITS[:, ::-1], classes=CLASSES[::-1]) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"labels": NAMES},
        {"labels": pd.Series(NAMES, index=range(200, 0, -1)).str.upper()},
        {"labels": torch.eye(4)[LABELS]},
        {"labels": torch.tensor(LABELS)[:, None].float()},
        {"logits": pd.DataFrame(LOGITS)},
        {"logits": torch.tensor(LOGITS, requires_grad=True)},
        {"logits": None, "probabilities": softmax(LOGITS, axis=1).tolist()},
    ],
)
def test_any_form_of_labels_and_scores(changes):
    assert records(calibrated(**changes)) == records(calibrated())


def test_the_policy_orders_the_classes_and_positions_follow_the_columns():
    reordered = calibrated({"classes": CLASSES[::-1]})
    assert records(reordered, classes=CLASSES) == records(calibrated())
    with pytest.raises(mc.InputError, match="order the classes differently"):
        records(reordered)


def test_a_single_column_stays_that_of_the_class_it_was_calibrated_as():
    policy = {"alpha": 0.3, "classes": ["mel", "other"]}
    calibration = mc.calibrate(policy, logits=LOGITS[:, 0] - 1, labels=LABELS == 0, classes=["mel"])
    assert mc.predict(calibration, logits=[9.0])[0].set == ("mel",)


def test_numbers_are_names_where_the_classes_are_numbers():
    by_name = mc.calibrate({"alpha": 0.1}, logits=LOGITS, labels=LABELS + 1, classes=np.arange(1, 5))
    assert by_name.pooled == mc.calibrate({"alpha": 0.1}, logits=LOGITS, labels=LABELS).pooled


@pytest.mark.parametrize(
    "labels", [LABELS == 0, np.where(LABELS == 0, "mel", "other"), np.where(LABELS == 0, "yes", "no")]
)
def test_a_single_column_is_a_binary_task(labels):
    policy = {"alpha": 0.1, "findings": {"mel": {"classes": "mel", "miss_rate": 0.1}}}
    single = mc.calibrate(policy, logits=LOGITS[:, 0], labels=labels, classes=["mel"])
    both = mc.calibrate(policy, logits=LOGITS[:, :2] * [1, 0], labels=LABELS != 0, classes=["mel", "other"])
    assert single.classes[1] == "mel"
    assert single.pooled == both.pooled
    sigmoid = 1 / (1 + np.exp(-LOGITS[:, 0]))
    assert records(single, logits=None, probabilities=sigmoid) == records(single, logits=LOGITS[:, 0])


@pytest.mark.parametrize("method", ["lac", "aps", "raps"])
def test_a_perfect_model_gives_one_class(method):
    one_hot = {"logits": None, "probabilities": np.eye(4)[LABELS]}
    assert [record["set"] for record in records(calibrated({"method": method}, **one_hot), **one_hot)] == [
        [name] for name in NAMES
    ]


@pytest.mark.parametrize(
    "policy", [{"method": "lac"}, {"method": "raps"}, {"task": "ordinal"}, {"boundary": "exclude"}]
)
@pytest.mark.parametrize("row", [[np.nan, 0, 0, 0], [0, np.inf, 0, 0], [-np.inf] * 4])
def test_a_case_that_could_not_be_scored_rules_nothing_out(policy, row):
    decision = mc.predict(calibrated(policy), logits=[row])[0]
    assert (decision.set, decision.findings) == (tuple(CLASSES), {"malignant": "undetermined"})
    assert (decision.confidence, decision.probabilities) == ("non_diagnostic", None)
    assert "no valid scores" in decision.notes[0]


def test_confidence_words():
    words = {
        (len(r["set"]), r["findings"]["malignant"] == "undetermined"): r["confidence"]
        for r in records(calibrated({"alpha": 0.03}))
    }
    assert words[1, False] == "highly_confident"
    assert words[2, False] == words[2, True] == "cautionary"
    assert words[3, True] == "uncertain"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.where(np.arange(200)[:, None] == 7, np.nan, LOGITS)}, "case 7: a score is empty, NaN"),
        ({"labels": [*NAMES[:-1], "wart"]}, "case 199: the label is 'wart'"),
        ({"labels": [*LABELS[:-1], 4]}, "case 199: the label is not a position from 0 to 3"),
        ({"labels": LABELS[1:]}, "each of the 200 cases"),
        ({"labels": np.ones((200, 4))}, "single 1"),
        ({"ids": ["a", "a", *IDS[2:]]}, "case 0, case 1: the same id"),
        ({"logits": None, "probabilities": 1 / (1 + np.exp(-LOGITS))}, "multilabel"),
        ({"logits": None, "probabilities": LOGITS}, "outside 0 to 1"),
        ({"probabilities": LOGITS}, "either logits or probabilities"),
        ({"classes": CLASSES[:3]}, "3 classes"),
        ({"classes": ["mel", "MEL", "bcc", "df"]}, "two scores for class mel"),
        ({"classes": list("abcd")}, "findings.malignant.classes names mel, bcc"),
        ({"logits": LOGITS[:0], "labels": [], "ids": []}, "no cases"),
        ({"policy": {"boundary": "random"}, "ids": None}, "Give ids"),
        ({"policy": {"groups": ["sex"]}}, "no such attribute"),
        ({"policy": {"findings": {"any": {"classes": CLASSES, "miss_rate": 0.1}}}}, "every class"),
        ({"policy": {"temperature": "auto", "tuning_share": 0.01}}, "at least 10"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(mc.InputError, match=message):
        calibrated(**changes)


def test_probabilities_rounded_to_three_places_are_accepted():
    probabilities = softmax(simulated(200, classes=60)[0], axis=1).round(3)
    with pytest.warns(UserWarning, match="No calibration case"):
        assert mc.calibrate({"alpha": 0.1}, probabilities=probabilities, labels=LABELS).pooled.cases == 200


def test_other_classes_and_other_models_are_refused():
    with pytest.raises(mc.InputError, match="but the classes are mel, nv, bcc, df"):
        records(calibrated(), classes=["mel", "nv", "bcc", "vasc"])
    with pytest.raises(mc.InputError, match="for model abc, not for model xyz"):
        records(calibrated(model="abc"), model="xyz")
    with pytest.warns(UserWarning, match="names no model"):
        assert "names no model" in records(calibrated(), model="xyz")[0]["notes"][0]


def test_a_finding_of_an_absent_class_is_never_ruled_out():
    policy = {"findings": {"df": {"classes": ["df"], "miss_rate": 0.5}}}
    with pytest.warns(UserWarning, match="No calibration case is labelled df"):
        calibration = calibrated(policy, labels=LABELS.clip(max=2))
    decisions = mc.predict(calibration, logits=LOGITS)
    assert not decisions.ruled_out.any()
    assert "never ruled out" in decisions[-1].notes[0]


def test_the_row_of_a_patient_depends_on_ids_and_not_on_order():
    patients = [f"patient{n // 4}" for n in range(200)]
    forward = calibrated(patient_ids=patients)
    backward = calibrated(logits=LOGITS[::-1], labels=LABELS[::-1], ids=IDS[::-1], patient_ids=patients[::-1])
    assert forward.pooled.cases == 50
    assert forward.pooled == backward.pooled
    assert "patient1" not in forward.model_dump_json()


def test_temperature_is_fitted_on_patients_that_set_no_threshold():
    logits, labels = simulated(10000, skill=1)  # with this skill the logits are calibrated as they are
    policy = {"alpha": 0.1, "temperature": "auto", "one_per_patient": False}
    calibration = mc.calibrate(policy, logits=3 * logits, labels=labels, patient_ids=np.arange(10000) // 5)
    assert calibration.temperature == pytest.approx(3, rel=0.1)
    assert (calibration.tuning_cases, calibration.pooled.cases) == (2000, 8000)


def test_tuned_raps_gives_smaller_sets_than_aps_on_a_flat_tail():
    (old, labels), (new, _) = (simulated(3000, seed, 3, classes=50) for seed in (0, 1))
    auto = {"method": "raps", "raps_lambda": "auto", "raps_k_reg": "auto"}
    aps, raps = (
        mc.calibrate({"alpha": 0.1} | extra, logits=old / 3, labels=labels) for extra in ({"boundary": "exclude"}, auto)
    )
    assert mc.predict(raps, logits=new / 3).sets.sum() < mc.predict(aps, logits=new / 3).sets.sum()
    assert raps.raps_k_reg > 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format_version=3), "format version 3.*Upgrade"),
        (lambda data: data.update(format="gate"), "not a calibration file"),
        (lambda data: data["groups"][0]["findings"].clear(), "damaged or was edited"),
        (lambda data: data["groups"][0]["set"].update(log_remaining=float("nan")), "damaged or was edited"),
    ],
)
def test_a_damaged_or_newer_calibration_is_refused(edit, message, tmp_path):
    data = calibrated().model_dump(mode="json")
    edit(data)
    (tmp_path / "c.json").write_text(json.dumps(data))
    with pytest.raises(mc.InputError, match=message):
        mc.Calibration.load(tmp_path / "c.json")


def test_a_study_is_decided_only_if_all_its_images_agree():
    calibration = calibrated()
    nv, df, mel, unscored = mc.predict(calibration, logits=[[0, 9, 0, 0], [0, 0, 0, 10], [9, 0, 0, 0], [np.nan] * 4])
    both = combine(calibration, [nv, df])
    assert (both.set, both.findings, both.confidence) == (("df", "nv"), {"malignant": "ruled_out"}, "cautionary")
    assert combine(calibration, [mel, mel]).findings == {"malignant": "ruled_in"}
    assert combine(calibration, [nv, mel]).findings == {"malignant": "undetermined"}
    blocked = combine(calibration, [nv, unscored])
    assert (len(blocked.set), blocked.findings["malignant"], blocked.confidence) == (
        4,
        "undetermined",
        "non_diagnostic",
    )


def test_a_grade_filled_into_a_studys_interval_is_not_ruled_out():
    calibration = calibrated({"task": "ordinal", "findings": {"nv": {"classes": "nv", "miss_rate": 0.1}}})
    images = mc.predict(calibration, logits=[[9, 0, 0, 0], [0, 0, 9, 0]])
    assert images.ruled_out.all()
    study = combine(calibration, images)
    assert (sorted(study.set), study.findings) == (["bcc", "mel", "nv"], {"nv": "undetermined"})


def test_numbers_that_could_be_names_or_positions_are_refused():
    policy, logits = {"alpha": 0.1, "classes": [1, 2, 3]}, LOGITS[:, :3]
    with pytest.raises(mc.InputError, match="names or their positions"):
        mc.calibrate(policy, logits=logits, labels=np.arange(200) % 2 + 1)
    positions = np.arange(200) % 3
    by_name = mc.calibrate(policy, logits=logits, labels=(positions + 1).astype(str))
    assert mc.calibrate(policy, logits=logits, labels=positions).id == by_name.id


@pytest.mark.parametrize("labels", [("negative", "positive"), ("0", "1")])
def test_a_single_column_may_score_the_negative_class(labels):
    policy = {"alpha": 0.1, "findings": {"clear": {"classes": ["negative"], "miss_rate": 0.1}}}
    calibration = mc.calibrate(
        policy, logits=[3.0] * 30 + [-3.0] * 20, labels=[labels[0]] * 30 + [labels[1]] * 20, classes=["negative"]
    )
    assert calibration.pooled.findings["clear"].cases_with == 30
