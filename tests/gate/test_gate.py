import json
import random
from dataclasses import replace

import pytest

from monai_conformal import Draft, Gate, InputError, apply_gate, calibrate_gate, label_reports
from monai_conformal.gate.release import promise, summary
from tests.drafts import ABNORMAL, NORMAL, scored, worded

BATCH = {"mode": "batch", "fdr": 0.3}
DECIDED = {"drafter": "abc", "calibration": "c1", "findings": {"Pneumothorax": "undetermined"}}


@pytest.fixture(scope="module")
def gate():
    return calibrate_gate({"fdr": 0.3, "groups": ["sex"]}, worded(600, features={"Size": 1.0}, **DECIDED))


@pytest.fixture
def good():
    return Draft("a", NORMAL, (NORMAL,) * 5, features={"size": 1.0}, attributes={"sex": " female"}, **DECIDED)


@pytest.mark.parametrize("predictor", ["logistic", "random_forest", "xgboost"])
def test_the_same_answer_alone_in_any_order_and_after_saving(tmp_path, predictor):
    known, new = worded(600), worded(40, 1)
    gate = calibrate_gate({"fdr": 0.3, "predictor": predictor}, known)
    gate.save(tmp_path / "gate.json")
    releases = apply_gate(gate, new)
    assert {release.released for release in releases} == {True, False}
    assert apply_gate(tmp_path / "gate.json", new[::-1])[::-1] == releases
    assert [apply_gate(gate, [draft])[0] for draft in new] == releases
    assert "pneumothorax." not in (tmp_path / "gate.json").read_text()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"text": " . "}, "empty"),
        ({"text": "N/A"}, "empty"),
        ({"confidence": "Nondiagnostic"}, "non-diagnostic"),
        ({"features": {"size": float("nan")}}, "no score"),
        ({"confidence": "non_diagnostic"}, "non-diagnostic"),
        ({"findings": {"pneumothorax": "ruled_in"}}, "pneumothorax, which is ruled in"),
        ({"findings": {"pneumothorax": "ruled_out"}, "text": ABNORMAL}, "which is ruled out"),
        ({"findings": {"pneumothorax": "ruled_out"}, "text": "Possible pneumothorax."}, "which is ruled out"),
        ({"attributes": {"sex": ""}}, "no calibration drafts for this group (sex unknown)"),
        ({"text": "Error: model timed out"}, "can't be read"),
        ({"findings": {"pneumothorax": "ruled_out"}, "text": "Gran neumotórax izquierdo."}, "can't be read"),
        ({"features": {"size": 100.0}}, "unlike those that the gate was calibrated on: its value of 'feature_size'"),
        ({"text": NORMAL * 100}, "its value of 'length'"),
        ({"samples": (ABNORMAL,) * 5}, "not reliable enough"),
    ],
)
def test_a_withheld_draft_has_its_reason(gate, good, change, reason):
    kept, withheld = apply_gate(gate, [good, replace(good, id="b", **change)])
    assert kept.record() == {"id": "a", "released": True, "p_value": None, "notes": []}
    assert not withheld.released
    assert reason in withheld.notes[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"drafter": "xyz"}, "the drafter abc, but these drafts have the drafter xyz"),
        ({"drafter": ""}, "no drafter named"),
        ({"calibration": "c2"}, "calibration c2"),
        ({"findings": {}}, "no findings"),
        ({"samples": (NORMAL,)}, "5 samples, but these drafts have 1"),
        ({"features": {"other": 1}}, "the features other"),
        ({"likelihood": -1.0}, "a likelihood"),
        ({"score": 0.99}, "a ready score"),
        ({"text": "x" * 20_001}, "limit"),
        ({"text": None}, "as a string"),
        ({"findings": {"pneumothorax": "absent"}}, "ruled_out"),
        ({"attributes": {}}, "by sex"),
    ],
)
def test_other_inputs_are_refused(gate, good, change, cause):
    with pytest.raises(InputError, match=cause):
        apply_gate(gate, [replace(good, **change)])


def test_another_labeler_is_refused(gate, good):
    with pytest.raises(InputError, match="labeler old"):
        apply_gate(gate.model_copy(update={"tools": {"labeler": "old"}}), [good])


@pytest.mark.parametrize(
    ("policy", "change", "cause"),
    [
        ({}, {"reference": "N/A"}, "no reference for '0-0'"),
        ({}, {"reference": None}, "no reference"),
        ({}, {"reference": float("nan")}, "no reference"),
        ({}, {"text": "Lima", "reference": "Oslo"}, "no label in 30 of 30 references"),
        ({}, {"aligned": float("nan")}, "aligned is nan"),
        ({}, {"aligned": "0"}, "aligned is '0'"),
        ({}, {"findings": {"urgent": "ruled_in"}, "calibration": "c"}, "contradicts urgent"),
        ({}, {"findings": {"edema": "ruled_in"}}, "no calibration"),
        ({}, {"id": "a"}, "same id"),
        ({"findings": {"urgent": "Edema"}}, {}, "no finding_ columns. Remove that key"),
        ({"must_match": "Pneumo"}, {}, "not one of the 14"),
        ({"labeler": "none"}, {}, "nothing judges"),
        ({"labeler": "chexbert"}, {}, "checkpoint"),
        ({"alignment": {"function": "nowhere:f", "cutoff": 1}}, {}, "can't be imported"),
        ({"alignment": {"function": "operator:add", "cutoff": 1}}, {}, "return a number"),
        ({"confidence": "average"}, {}, "confidence.*give on_average, or a proportion"),
        ({"confidence": 1}, {}, "give on_average, or a proportion"),
        ({"mode": "stream", "one_per_patient": False}, {}, "independent"),
    ],
)
def test_what_cannot_calibrate_is_named(policy, change, cause):
    with pytest.raises(InputError, match=cause):
        calibrate_gate(BATCH | policy, [replace(draft, **change) for draft in worded(30)])


@pytest.mark.parametrize(
    ("policy", "bad"),
    [
        ({}, 1),
        ({"min_matches": 12}, 0),
        ({"min_matches": 12, "must_match": "pneumothorax"}, 1),
        ({"alignment": {"function": "operator:eq", "cutoff": 1}}, 1),
        ({"alignment": {"function": "word_overlap", "cutoff": "0,1"}}, 0),
    ],
)
def test_how_a_missed_pneumothorax_is_judged(policy, bad):
    gate = calibrate_gate(BATCH | policy, [Draft("a", NORMAL, score=1, reference=ABNORMAL)])
    assert len(gate.groups[0].bad_scores) == bad


@pytest.mark.parametrize("shared_id", ["ANON", 0])
def test_a_patient_id_that_all_drafts_share_counts_as_none(shared_id):
    assert calibrate_gate(BATCH, scored(50, patient_id=shared_id)) == calibrate_gate(BATCH, scored(50))


def test_too_few_drafts_release_nothing_and_say_so():
    gate = calibrate_gate({"fdr": 0.05}, [replace(draft, aligned=True) for draft in scored(50)])
    [release] = apply_gate(gate, [Draft("a", NORMAL, score=1)])
    assert not release.released
    assert "releases nothing: it has 35 calibration drafts, and at least 45 are needed" in release.notes[0]
    assert "NOTHING" in summary(gate)
    assert promise(gate).startswith("With 90% confidence, at most 5% of released drafts are wrong, as its calibration")


def test_mostly_ineligible_drafts_are_explained():
    with pytest.warns(UserWarning, match="50 of 50 drafts are ineligible.*no score"):
        gate = calibrate_gate(BATCH, [replace(draft, score=float("nan")) for draft in scored(50)])
    assert not any(release.released for release in apply_gate(gate, scored(100)))


def test_a_batch_that_repeats_patients_warns():
    batch = [replace(draft, patient_id=f"p{number % 90}") for number, draft in enumerate(scored(100))]
    with pytest.warns(UserWarning, match="10 drafts repeat a patient_id"):
        apply_gate(calibrate_gate(BATCH, scored(50)), batch)


def test_a_gate_that_left_out_non_diagnostic_studies_must_be_told_of_them():
    gate = calibrate_gate(BATCH, scored(50, confidence="cautionary"))
    assert len(apply_gate(gate, scored(5, confidence="uncertain"))) == 5
    with pytest.raises(InputError, match="a study without a confidence"):
        apply_gate(gate, scored(5))


def test_questions_are_gated_by_word_overlap():
    """The paper's other use. An answerer who knows repeats the answer; one who doesn't guesses."""
    draw, cities = random.Random(0), ["Oslo", "Lima", "New Delhi", "Cape Town", "Hanoi", "La Paz", "Accra"]

    def question(number):
        truth, skill = draw.choice(cities), draw.random()
        answers = [truth if draw.random() < skill else draw.choice(cities) for _ in range(10)]
        return Draft(str(number), f"in {answers[0]}", tuple(f"in {one}" for one in answers[1:]), reference=truth)

    policy = {"mode": "batch", "fdr": 0.1, "alignment": {"function": "word_overlap", "cutoff": 0.3}}
    gate, new = calibrate_gate(policy, list(map(question, range(2000)))), list(map(question, range(1000)))
    right = [d.reference in d.text for d, release in zip(new, apply_gate(gate, new), strict=True) if release.released]
    assert not gate.tools
    assert len(right) > 350
    assert sum(right) / len(right) > 0.86


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 3}, "version 3"),
        ({"ranges": [[0, 1]]}, "damaged"),
        ({"format": "calibration"}, "gate calibrate"),
        ({"features": ["length"]}, "damaged"),
        ({"predictor": None}, "damaged"),
    ],
)
def test_a_foreign_or_damaged_file_is_refused(tmp_path, gate, change, cause):
    (tmp_path / "gate.json").write_text(json.dumps(gate.model_dump(mode="json") | change))
    with pytest.raises(InputError, match=cause):
        Gate.load(tmp_path / "gate.json")


def test_only_the_strict_rules_count_a_chronic_finding():
    reports = ["Emphysema. No effusion.", "Subcutaneous emphysema. No effusion.", "Free air. No effusion."]
    assert [labels["positive"] for labels in label_reports(reports)] == [["No Finding"], [], []]
    assert not any(labels["positive"] for labels in label_reports(reports, BATCH | {"labeler": "strict rules"}))


def test_reports_are_labelled_from_python():
    assert label_reports(["Small pneumothorax. Possible pneumonia."]) == [
        {"positive": ["Pneumothorax"], "uncertain": ["Pneumonia"]}
    ]
