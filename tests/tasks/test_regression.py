import json
from fractions import Fraction
from math import inf

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import monai_conformal as mc
from monai_conformal.audit.api import evaluation_of
from monai_conformal.calibration.api import calibrate_table, predict_table
from monai_conformal.calibration.decision import combine, suspended
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy, bare_task
from tests import reference
from tests.needs import shared

pytestmark = pytest.mark.filterwarnings("ignore:.* is never ruled out")

RATES = {"miss_rate": 0.3, "false_alarm_rate": 0.3}
POLICY = {"task": "regression", "alpha": 0.1, "unit": "mo", "quantity": {"name": "bone_age"}}
OLD = {"old": {"above": 120, "miss_rate": 0.05, "false_alarm_rate": 0.05}}


def ages(count=400, seed=0):
    random = np.random.default_rng(seed)
    labels = random.uniform(20, 220, count)
    return {"logits": labels + random.normal(0, 8, count), "labels": labels}


@pytest.mark.parametrize("outputs", [["pred"], ["sigma", "pred"], ["lower", "pred", "upper"]])
@given(st.integers(0, 10**6), st.integers(1, 60), st.sampled_from([0.1, 0.3, 0.8]))
def test_intervals_and_findings_equal_the_definitions(outputs, seed, count, alpha):
    random = np.random.default_rng(seed)

    def draw(count):
        values = {"pred": random.integers(21, size=count), "sigma": random.integers(1, 4, count)}
        values |= {"lower": values["pred"] - random.integers(9, size=count), "upper": values["pred"] + 3}
        return [{name: int(values[name][row]) for name in outputs} for row in range(count)]

    def band(case):
        return case.get("lower", case["pred"]), case.get("upper", case["pred"]), case.get("sigma", 1)

    def f(case, sign, cutoff):
        return Fraction(sign * (case["pred"] - cutoff), case.get("sigma", 1))

    old, new = draw(count), draw(10)
    labels = [int(np.clip(case["pred"] + random.integers(-4, 5), 0, 20)) for case in old]
    findings = {"high": {"above": 12, **RATES}, "low": {"below": 7, **RATES}}
    policy = POLICY | {"alpha": alpha, "range": [0, 20], "findings": findings}
    calibration = mc.calibrate(policy, logits=pd.DataFrame(old), labels=labels)
    errors = [Fraction(max(low - y, y - high), s) for (low, high, s), y in zip(map(band, old), labels, strict=True)]
    q = reference.threshold(errors, alpha)
    for decision, case in zip(mc.predict(calibration, logits=pd.DataFrame(new)), new, strict=True):
        if q == inf:
            assert (decision.interval, set(decision.findings.values())) == (None, {"undetermined"})
            continue
        lower, upper, scale = band(case)
        bounds = (lower - q * scale, upper + q * scale)
        low, high = (min(max(bound, 0), 20) for bound in (bounds if bounds[0] <= bounds[1] else [sum(bounds) / 2] * 2))
        assert decision.interval == pytest.approx((low, high), abs=1e-6)
        expected = {}
        for name, sign, cutoff, reaches in (("high", 1, 12, high >= 12), ("low", -1, 7, low < 7)):
            sides = [int((y >= cutoff) != (sign > 0)) for y in labels]
            scored = [([f(other, sign, cutoff)], side) for other, side in zip(old, sides, strict=True)]
            state = reference.finding_state({0}, 0.3, scored, [f(case, sign, cutoff)])
            expected[name] = state if state == ("ruled_in" if reaches else "ruled_out") else "undetermined"
        if set(expected.values()) == {"ruled_in"}:
            expected = dict.fromkeys(expected, "undetermined")
        if low != 7:  # on the very edge, rounding is on the side of the wider interval
            assert decision.findings == expected


def test_a_decision_has_an_estimate_and_an_interval_only_with_grounds():
    sexes = {"sex": ["F"] * 397 + ["M"] * 3}
    calibration = mc.calibrate(POLICY | {"groups": "sex", "findings": OLD}, **ages(), attributes=sexes)
    young, few, unscored = mc.predict(calibration, logits=[50.0, 50.0, np.nan], attributes={"sex": ["F", "M", "F"]})
    assert (young.estimate, young.findings, young.confidence) == (50, {"old": "ruled_out"}, "highly_confident")
    assert young.record()["interval"] == pytest.approx([37, 63], abs=1.5)
    assert (few.estimate, few.interval, few.confidence) == (50, None, "non_diagnostic")
    assert json.dumps(unscored.record(), allow_nan=False).endswith('"estimate": null, "interval": null}')
    assert suspended(calibration, young).interval is combine(calibration, [young, few]).interval is None
    seen = calibration.task.observations(young)
    assert (seen.heading, seen.lines[0][:24]) == ("Bone age", "50 months, possibly from")
    assert seen.measurements[0].low <= young.interval[0] < young.interval[1] <= seen.measurements[0].high
    assert calibration.task.observations(few).measurements == ()


def test_a_sigma_that_is_not_above_zero_decides_nothing():
    given = ages()
    outputs = np.stack([given["logits"], np.ones(400)], axis=1)
    calibration = mc.calibrate(POLICY, logits=outputs, labels=given["labels"], classes=["pred", "sigma"])
    assert [one.interval for one in mc.predict(calibration, logits=[[50, 0], [50, -1]])] == [None, None]
    with pytest.raises(mc.InputError, match="for each of pred, sigma"):
        mc.predict(calibration, logits=[50.0])


def test_a_table_with_answers_alone_rules_findings_and_promises_no_interval(tmp_path):
    given = ages()
    frame = pd.DataFrame({"id": range(400), "patient_id": range(400), "Pred": given["logits"]})
    frame.assign(label_old=given["labels"] >= 120).to_csv(table := tmp_path / "t.csv", sep=";", decimal=",")
    decisions = predict_table(table, calibrate_table(table, as_policy(POLICY | {"findings": OLD})))
    assert {one.interval for one in decisions} == {None}
    assert 0.3 < decisions.ruled_out.float().mean() < 0.6


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ({"range": [0, 100]}, {}, "outside the policy's range"),
        ({}, {"labels": ["old"] * 400}, "the label is 'old'. Give a number"),
        ({}, {"labels": [None] * 400}, "the label is empty"),
        ({}, {"labels": np.ones(7)}, "one value for each"),
        ({}, {"logits": None, "probabilities": np.ones(400)}, "no probabilities"),
        ({}, {"logits": np.ones((400, 2))}, "Name their columns"),
        ({}, {"labels": ["950", "3,200"] * 200}, "3,200 may mark thousands"),
        (
            {"outputs": ["pred", "sigma"]},
            {"logits": np.ones((400, 2)), "classes": ["sigma", "pred"]},
            "policy's outputs",
        ),
        ({"unit": "square mm"}, {}, "unit"),
        ({"findings": {"x": RATES}}, {}, "either above or below"),
        ({"outputs": ["pred", "lower"]}, {}, "with lower and upper"),
    ],
)
def test_bad_input_is_refused(keys, change, message):
    with pytest.raises(mc.InputError, match=message):
        mc.calibrate(POLICY | keys, **ages() | change)


def test_real_bone_ages_are_covered_for_each_sex(tmp_path):
    frame = pd.read_csv(shared("data/bone_age/cases.csv")).rename(columns={"pred_densenet": "pred"})
    frame.to_csv(table := tmp_path / "t.csv", index=False)
    evaluation = evaluation_of(read_table(table), as_policy(POLICY | {"groups": "sex", "findings": OLD}))
    for group in evaluation.metrics["views"][0]["patients"]["groups"]:
        assert (group["status"], group["coverage"]["mean"]) == ("kept", pytest.approx(0.9, abs=0.005))
    evaluation.save(tmp_path / "audit")
    assert "Width (months)" in (tmp_path / "audit/index.html").read_text()
    assert "months wide on average" in str(evaluation)


def test_a_misspelt_task_is_told_of_regression():
    with pytest.raises(mc.InputError, match="regression or"):
        as_policy({"task": "regresion", "alpha": 0.1})


def test_the_unit_does_not_change_the_interval():
    usual, tiny = (
        mc.calibrate(POLICY, **{name: scale * values for name, values in ages().items()}) for scale in (1, 1e-11)
    )
    [decision] = mc.predict(tiny, logits=[150e-11])
    assert np.array(decision.interval) * 1e11 == pytest.approx(mc.predict(usual, logits=[150.0])[0].interval)
    [measured] = tiny.task.observations(decision).measurements
    assert 1.3e-9 < measured.low < measured.estimate < measured.high < 1.7e-9


def test_an_array_is_in_the_order_of_the_policys_outputs():
    given = ages()
    frame = pd.DataFrame({"pred": given["logits"], "sigma": 8.0})
    calibration = mc.calibrate(POLICY | {"outputs": ["sigma", "pred"]}, logits=frame, labels=given["labels"])
    assert mc.predict(calibration, logits=[[8.0, 180.0]])[0].estimate == 180


@pytest.mark.parametrize("as_frame", [True, False])
def test_a_column_of_answers_is_not_taken_for_values(as_frame):
    given = ages()
    answers = pd.Series(1 * (given["labels"] >= 120), name="label_old")
    calibration = mc.calibrate(
        POLICY | {"findings": OLD}, **given | {"labels": answers.to_frame() if as_frame else answers}
    )
    assert (calibration.has_label, calibration.pooled.findings["old"].cases_with) == (False, answers.sum())


@given(st.floats(2**-30, 2**60, width=32), st.sampled_from([-1, 1]))
def test_a_label_in_single_precision_of_up_to_six_digits_is_read_as_written(size, sign):
    label = np.float32(sign * size)
    [read] = bare_task("regression", ("pred",)).label_of(label)
    assert np.float32(read) == label
    assert float(read) == float(f"{label:.6g}") or np.float32(f"{label:.6g}") != label


def test_a_label_in_single_precision_stays_on_its_cut_off():
    labels, policy = (
        np.resize(np.float32([0.6, 0.7, 1.1]), 300),
        {"range": [0, 1.1], "findings": {"low": {"below": 0.7, **RATES}}},
    )
    calibration = mc.calibrate(POLICY | policy, logits=labels, labels=labels)
    assert (calibration.pooled.findings["low"].cases_with, calibration.task.label_of(labels[1])) == (100, ["0.7"])


@pytest.mark.parametrize("rate", ["miss_rate", "false_alarm_rate"])
def test_opposite_findings_are_never_ruled_the_same_way(rate):
    given, findings = ages(), {"old": {"above": 120, rate: 0.2}, "young": {"below": 120, rate: 0.2}}
    labels = {"label_old": given["labels"] >= 120, "label_young": given["labels"] < 120}
    calibration = mc.calibrate(POLICY | {"findings": findings}, **given | {"labels": labels})
    middle, old = mc.predict(calibration, logits=[120.0, 219.0])
    assert set(middle.findings.values()) == {"undetermined"} != set(old.findings.values())


def test_a_rounded_bound_does_not_reach_into_a_finding_that_is_ruled_out():
    calibration = mc.calibrate(POLICY | {"findings": OLD}, **ages())
    [decision] = mc.predict(calibration, logits=[119.955 - calibration.pooled.margin])
    assert decision.findings == {"old": "ruled_out"}
    assert str(calibration.task.observations(decision).measurements[0].high) == "119.96"


def test_a_table_without_an_estimate_is_told_its_columns(tmp_path):
    (file := tmp_path / "scores.csv").write_text("id,label,pred_densenet\na,30,31\n")
    with pytest.raises(mc.InputError, match="no column pred, only id, label, pred_densenet"):
        calibrate_table(file, as_policy(POLICY))
