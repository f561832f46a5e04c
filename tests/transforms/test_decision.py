import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor, decollate_batch, list_data_collate

from monai_conformal.errors import InputError
from monai_conformal.transforms import ConformalDecision, ConformalDecisiond
from monai_conformal.transforms.decision import PackedDecision
from tests.evaluators import CLASSES, POLICY, calibrated, predicted, simulated

CALIBRATION = calibrated(simulated(300))
CASES = [case | {"pred": case["image"]} for case in simulated(24, seed=1)]
WOMAN = {"sex": "F", "age": 40}
LOGITS = torch.tensor([-2.0, 0.5, 3.0])


def records(decisions):
    return [(PackedDecision.parse(item).decision if isinstance(item, str) else item).record() for item in decisions]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("boundary", ["include", "random"])
def test_every_way_in_gives_the_decisions_of_predict(dtype, boundary):
    calibration = calibrated(simulated(300), POLICY | {"boundary": boundary})
    expected = records(predicted(calibration, CASES, dtype))
    assert len({len(record["set"]) for record in expected}) > 1
    cases = [case | {"pred": MetaTensor(case["pred"].to(dtype))} for case in CASES]
    told = [{name: case[name] for name in ("id", "sex", "age")} for case in cases]
    decide, decide_array = ConformalDecisiond(calibration=calibration), ConformalDecision(calibration)
    for form in (json.dumps, dict):
        packed = [{"pred": case["pred"], "demographics": form(one)} for case, one in zip(cases, told, strict=True)]
        assert records(decide(list_data_collate(packed))["decision"]) == expected
    assert records(decide(case)["decision"] for case in cases) == expected
    assert records(decide(list_data_collate(cases))["decision"]) == expected
    assert records(decide_array(torch.stack([case["pred"] for case in cases]), told)) == expected
    assert decide_array(cases[0]["pred"].float().numpy(), told[0]).record() == expected[0]


@settings(max_examples=15)
@given(st.lists(st.integers(0, len(CASES) - 1), min_size=1, max_size=5))
def test_a_decision_survives_collation_and_decollation(rows):
    decide = ConformalDecisiond(calibration=CALIBRATION)
    cases = [CASES[row] for row in rows]
    expected = records(predicted(CALIBRATION, cases))
    for batch in (list_data_collate([decide(case) for case in cases]), decide(list_data_collate(cases))):
        assert records(case["decision"] for case in decollate_batch(batch)) == expected


def test_blank_and_skipped_images_get_no_answer_and_keep_their_scores():
    marks = [(False, ""), (True, ""), (False, "view is not PA")]
    batch = list_data_collate(
        [
            {"pred": LOGITS, "is_blank": blank, "demographics": json.dumps(WOMAN | {"skipped": reason})}
            for blank, reason in marks
        ]
    )
    sound, blank, skipped = records(ConformalDecisiond(calibration=CALIBRATION)(batch)["decision"])
    assert sound["findings"] == {"a": "ruled_out"}
    for record in (blank, skipped):
        assert (record["confidence"], record["findings"]) == ("non_diagnostic", {"a": "undetermined"})
        assert sorted(record["set"]) == CLASSES
    assert "view is not PA" in " ".join(skipped["notes"])
    assert "image is blank" in blank["notes"][0]
    assert torch.equal(batch["pred"], LOGITS.expand(3, 3))


@pytest.mark.parametrize(
    "scores",
    [
        LOGITS.softmax(0),
        LOGITS.bfloat16().softmax(0),
        torch.eye(3)[1],
        torch.tensor([2.0]),
        torch.tensor([2, 0, 1]),
        2,
        LOGITS.sigmoid().expand(20, 3),
        torch.randn(1, 3, 8, 8),
    ],
)
def test_scores_that_are_not_logits_are_refused(scores):
    with pytest.raises(InputError, match="argmax"):
        ConformalDecision(CALIBRATION)(scores, WOMAN)


def test_sigmoids_are_noticed_one_case_at_a_time():
    decide = ConformalDecision(CALIBRATION)
    first = decide(LOGITS.sigmoid(), WOMAN)
    assert (first.confidence, "as after a sigmoid" in first.notes[0]) == ("non_diagnostic", True)
    with pytest.raises(InputError, match="sigmoid"):
        [decide(case["pred"].sigmoid(), WOMAN) for case in CASES]


def test_declared_scores_and_class_order_are_believed():
    expected = ConformalDecision(CALIBRATION)(LOGITS, WOMAN).record()
    assert ConformalDecision(CALIBRATION, scores="probabilities")(LOGITS.softmax(0), WOMAN).record() == expected
    assert ConformalDecision(CALIBRATION, classes=CLASSES[::-1])(LOGITS.flip(0), WOMAN).record() == expected
    assert ConformalDecision(CALIBRATION, scores="logits")(torch.eye(3)[1], WOMAN).set[0] == "b"


def test_logits_that_sum_to_one_by_chance_do_not_stop_a_run():
    decide = ConformalDecision(CALIBRATION)
    decide(LOGITS, WOMAN)
    assert decide(torch.tensor([0.25, 0.5, 0.25]), WOMAN).set[0] == "b"


def test_another_model_is_refused_every_time():
    calibration = calibrated(simulated(300), model="ours")
    with pytest.raises(InputError, match="the same `model`"):
        ConformalDecisiond(calibration=calibration)
    loaded = ["not yet"]
    decide, late = (ConformalDecision(calibration, model=lambda: loaded[0]) for _ in range(2))
    for _ in range(2):
        with pytest.raises(InputError, match="not yet"):
            decide(LOGITS, WOMAN)
    loaded[0] = "ours"
    assert late(LOGITS, WOMAN).set[0] == "c"


def test_a_random_boundary_needs_ids():
    with pytest.raises(InputError, match="Give ids"):
        ConformalDecision(calibrated(simulated(300), POLICY | {"boundary": "random"}))(LOGITS, WOMAN)


def test_missing_demographics_are_refused_but_unknown_ones_are_not():
    decide = ConformalDecisiond(calibration=CALIBRATION)
    with pytest.raises(InputError, match=r"need age.*ReadDemographicsd"):
        decide({"pred": LOGITS, "sex": "F"})
    with pytest.raises(InputError, match="must be a dictionary"):
        decide({"pred": LOGITS, "demographics": "F, 40"})
    with pytest.raises(InputError, match="each of the 2 cases"):
        decide({"pred": LOGITS.expand(2, 3), "sex": "FM", "age": [40, 50]})
    decision = json.loads(decide({"pred": LOGITS, "Sex": " female", "age": float("nan")})["decision"])
    assert decision["group"] == {"sex": "F", "age": "unknown"}


def test_each_key_has_an_output_of_its_own():
    with pytest.raises(InputError, match="output_key"):
        ConformalDecisiond(["one", "two"], calibration=CALIBRATION)
    decide = ConformalDecisiond(["one", "two"], calibration=CALIBRATION, output_key=["x", "y"], allow_missing_keys=True)
    assert decide({"two": LOGITS, **WOMAN}).keys() == {"two", "y", "sex", "age"}
