"""Repeat imaging, and promises per value of each attribute."""

import numpy as np
import pandas as pd
import pytest

import monai_conformal as mc
from monai_conformal.calibration.promises import promises, summary
from monai_conformal.tasks import as_policy
from scripts.measure_decisions import POLICIES, measure
from tests.audits import audited
from tests.needs import shared

SICK = {"sick": {"classes": ["sick"], "miss_rate": 0.1, "false_alarm_rate": 0.1}}
POLICY = {"task": "multilabel", "alpha": 0.1, "findings": SICK}


def hospital(patients, seed):
    """A fifth of the patients come back six times, and then look sicker whatever they have."""
    random = np.random.default_rng(seed)
    studies = np.where(random.random(patients) < 0.2, 7, 1)
    patient = np.repeat(np.arange(patients), studies)
    first = np.r_[True, np.diff(patient) > 0]
    sick = random.random(len(patient)) < 0.3
    return {
        "logits": 3 * (random.normal(size=len(patient)) + 2 * sick + 1.5 * ~first)[:, None],
        "labels": sick[:, None],
        "classes": ["sick"],
        "attributes": {"first_study": first, "sex": np.array(["F", "M"])[patient % 2], "site": patient % 3},
        "ids": [f"{seed}-{n}" for n in range(len(patient))],
        "patient_ids": patient,
    }


def rows_of(cases, kept):
    return {"logits": cases["logits"][kept], "labels": cases["labels"][kept], "classes": ["sick"]}


def thresholds(own):
    return own.findings["sick"].rule_out_below, own.findings["sick"].rule_in_above


def alone(cases, kept):
    return thresholds(mc.calibrate(POLICY, **rows_of(cases, kept)).pooled)


def decided(calibration, cases, **attributes):
    return mc.predict(calibration, logits=cases["logits"], attributes=cases["attributes"] | attributes)


@pytest.mark.parametrize("groups", [[], ["first_study"]])
def test_both_rates_hold_for_first_studies_and_per_image(groups):
    new, rates = hospital(2000, 999), []
    sick, first = new["labels"][:, 0], new["attributes"]["first_study"]
    for seed in range(100):
        decisions = decided(mc.calibrate(POLICY | {"groups": groups}, **hospital(400, seed)), new)
        out, flagged = decisions.ruled_out[:, 0].numpy(), decisions.ruled_in[:, 0].numpy()
        rates.append([out[sick & first].mean(), flagged[~sick & first].mean(), out[sick].mean(), flagged[~sick].mean()])
    assert 0.08 < np.max(np.mean(rates, axis=0)) <= 0.115


def test_the_default_is_the_more_cautious_of_first_studies_and_all_rows():
    cases = hospital(500, 0)
    first, everyone = alone(cases, cases["attributes"]["first_study"]), alone(cases, slice(None))
    assert first[0] < everyone[0]
    assert first[1] < everyone[1]
    calibration = mc.calibrate(POLICY, **cases)
    assert thresholds(calibration.groups[0]) == (first[0], everyone[1])
    assert "first study" in promises(calibration, decided(calibration, cases)[0])[-1]
    assert thresholds(mc.calibrate(POLICY | {"one_per_patient": False}, **cases).groups[0]) == everyone


def test_without_the_attribute_nothing_is_promised_of_first_studies():
    calibration = mc.calibrate(POLICY, **hospital(500, 0) | {"attributes": None})
    assert (calibration.covers_repeats, calibration.knows_first_studies) == (True, False)
    assert "first study" not in summary(calibration)


def test_a_patient_with_repeats_only_does_not_stand_in_for_a_first_study():
    cases = hospital(500, 0)
    first = cases["attributes"]["first_study"] & (cases["patient_ids"] < 300)
    calibration = mc.calibrate(POLICY, **cases | {"attributes": {"First Study": np.where(first, "Yes", "NO")}})
    assert calibration.groups[0].cases == 300


def test_as_a_group_repeats_have_their_own_thresholds_and_an_unknown_case_keeps_to_both():
    cases = hospital(500, 0)
    first, calibration = cases["attributes"]["first_study"], mc.calibrate(POLICY | {"groups": "first_study"}, **cases)
    assert [thresholds(own) for own in calibration.groups] == [alone(cases, ~first), alone(cases, first)]
    no = decided(calibration, cases, first_study=["no"] * len(first))
    unknown = mc.predict(calibration, logits=cases["logits"])
    scores, (below, _), (_, above) = cases["logits"][:, 0], alone(cases, first), alone(cases, ~first)
    assert (unknown.ruled_out[:, 0].tolist(), unknown.ruled_in[:, 0].tolist()) == (
        [*(scores < below)],
        [*(scores > above)],
    )
    assert (unknown[0].basis, unknown[0].notes, unknown[0].group) == ("group", (), {"first_study": "unknown"})
    assert "miss_rate_and_false_alarm_rate" in [note.code for note in promises(calibration, unknown[0])]
    assert promises(calibration, no[0])[-1].code == "per_image"


@pytest.mark.parametrize(
    ("attributes", "message"), [(None, "no case says whether"), ({"first_study": ["maybe"] * 3}, "neither yes nor no")]
)
def test_first_study_must_be_known_to_group_by_it(attributes, message):
    with pytest.raises(mc.InputError, match=message):
        mc.calibrate(POLICY | {"groups": "first_study"}, **rows_of(hospital(9, 0), slice(3)), attributes=attributes)


def test_with_each_a_case_keeps_to_the_thresholds_of_all_its_values(tmp_path):
    cases, policy = hospital(900, 0), POLICY | {"groups": ["sex", "site", "first_study"], "combine_groups": "each"}
    mc.calibrate(policy, **cases).save(tmp_path / "c.json")
    calibration = mc.Calibration.load(tmp_path / "c.json")
    attributes, scores = cases["attributes"], cases["logits"][:, 0]
    decisions = decided(calibration, cases)
    for row in range(0, len(scores), 37):
        alike = attributes["first_study"] == attributes["first_study"][row]
        below, above = zip(
            *(alone(cases, alike & (attributes[name] == attributes[name][row])) for name in ("sex", "site")),
            strict=True,
        )
        low, high = scores[row] < min(below), scores[row] > max(above)
        assert (bool(decisions.ruled_out[row]), bool(decisions.ruled_in[row])) == (low and not high, high and not low)
    assert len(calibration.groups) == 10
    assert "not_for_combination" in [note.code for note in promises(calibration, decisions[0])]


def test_with_each_an_unseen_value_decides_nothing_and_an_unknown_one_has_no_promise():
    calibration = mc.calibrate(POLICY | {"groups": ["sex", "site"], "combine_groups": "each"}, **hospital(900, 0))
    attributes = {"sex": ["female", "F", ""], "site": [0, 7, 1]}
    decisions = mc.predict(calibration, logits=[[-20.0]] * 3, attributes=attributes)
    assert [(one.basis, one.findings["sick"]) for one in decisions] == [
        ("group", "ruled_out"),
        ("none", "undetermined"),
        ("cautious", "ruled_out"),
    ]
    assert "(site 7)" in decisions[1].notes[0]


def test_real_chest_films_keep_their_rates_and_rule_out_more_with_first_study():
    keys = POLICIES["nih_chest"]["sex, view, first_study"]
    promised, shares = measure(shared("data/scores/nih_chest.csv"), keys, splits=20)
    assert shares["ruled_out_without"] > 0.38
    assert all(mean <= rate + 0.015 + 4 * error for *_, rate, mean, error in promised)


def test_one_unknown_cell_keeps_the_promise_for_first_studies_and_many_give_it_up():
    cases = hospital(500, 0)
    said = np.where(cases["attributes"]["first_study"], "yes", "no")
    few, most = (
        mc.calibrate(POLICY, **cases | {"attributes": {"first_study": [""] * n + [*said[n:]]}}) for n in (1, 900)
    )
    assert (few.knows_first_studies, few.pooled.cases) == (True, 499)
    assert most.pooled == mc.calibrate(POLICY, **cases | {"attributes": None}).pooled


def test_repeats_alone_promise_nothing_for_first_studies():
    cases = hospital(100, 0)
    with pytest.raises(mc.InputError, match="No case is from a patient's first study"):
        mc.calibrate(POLICY, **cases | {"attributes": {"first_study": ["no"] * len(cases["ids"])}})


def test_a_rule_in_that_only_a_predictive_value_bounds_needs_first_study_known():
    policy = POLICY | {"groups": "first_study", "findings": {"sick": {"classes": "sick", "ppv": 0.7}}}
    decisions = mc.predict(
        mc.calibrate(policy, **hospital(500, 0)), logits=[[40.0]] * 2, attributes={"first_study": ["no", ""]}
    )
    assert [one.findings["sick"] for one in decisions] == ["ruled_in", "undetermined"]


@pytest.mark.parametrize("combined", ["crossed", "each"])
def test_the_audit_holds_cases_without_first_study_to_the_promises(tmp_path, combined):
    cases = hospital(1500, 0)
    frame = pd.DataFrame(cases["attributes"]).astype(str)
    frame = frame.assign(
        id=cases["ids"], patient_id=cases["patient_ids"], logit_sick=cases["logits"], label_sick=cases["labels"]
    )
    frame.loc[frame.patient_id < 300, "first_study"] = ""
    frame.to_csv(tmp_path / "t.csv", index=False)
    policy = as_policy(POLICY | {"groups": ["sex", "site", "first_study"], "combine_groups": combined})
    groups = audited(tmp_path / "t.csv", policy, splits=5)["views"][0]["patients"]["groups"]
    assert {one["status"] for one in groups if one["group"]["first_study"] == "unknown"} == {"kept"}
