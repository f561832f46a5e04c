import re

import pytest

from monai_conformal import Draft, calibrate_gate
from monai_conformal.gate.advice import NO_RETRIES
from monai_conformal.gate.release import summary

ON_AVERAGE = {"confidence": "on_average"}


def drafts(count, every, **fields):
    """With equal scores, and each `every`-th one wrong."""
    return [Draft(f"{fields}{n}", "text", score=1, aligned=(n + 1) % every > 0, **fields) for n in range(count)]


def is_open(policy, known):
    return calibrate_gate(policy, known).groups[0].threshold is not None


def test_an_open_gate_has_no_advice():
    assert calibrate_gate({"fdr": 0.2}, drafts(200, 50)).advice() == []


def test_the_other_kind_of_promise_is_named_where_it_opens_the_gate():
    gate = calibrate_gate({"fdr": 0.2}, drafts(120, 6))
    assert gate.advice()[0].startswith("With `confidence: on_average`, 84 of these 84 drafts would pass.")
    assert is_open({"fdr": 0.2} | ON_AVERAGE, drafts(120, 6))
    assert gate.advice()[-1] == NO_RETRIES
    assert "\n".join(gate.advice()) in summary(gate)


@pytest.mark.parametrize("policy", [ON_AVERAGE, {"mode": "batch"}])
def test_the_named_rate_is_the_lowest_that_opens_it(policy):
    rate, more, _ = calibrate_gate(policy | {"fdr": 0.1}, drafts(100, 4)).advice()
    assert rate == "With `fdr: 0.26`, 100 of these 100 drafts would pass."
    assert [is_open(policy | {"fdr": fdr}, drafts(100, 4)) for fdr in (0.25, 0.26)] == [False, True]
    assert more.startswith("More references are unlikely")


@pytest.mark.parametrize("policy", [ON_AVERAGE, {"confidence": 0.9}])
def test_the_named_number_of_references_opens_it(policy):
    policy = policy | {"fdr": 0.05}
    [number] = re.findall(r"About (\d+) references in place of 30", summary(calibrate_gate(policy, drafts(30, 1000))))
    assert int(number) <= 90
    assert is_open(policy, drafts(int(number), 1000))


def test_only_a_closed_group_is_advised():
    known = drafts(100, 50, attributes={"sex": "F"}) + drafts(3, 1, attributes={"sex": "M"})
    advice = calibrate_gate({"fdr": 0.2, "groups": "sex"} | ON_AVERAGE, known).advice()
    assert advice == [
        "For sex M: The gate needs at least 17 more eligible calibration drafts, and they must be good ones.",
        NO_RETRIES,
    ]
