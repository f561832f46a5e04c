from dataclasses import replace

import numpy as np
import pytest

from monai_conformal import calibrate
from monai_conformal.gate.drafts import Draft
from monai_conformal.gate.gate import calibrate_gate
from monai_conformal.node.recalibration.changes import UnacceptedError, carry_out, planned
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.recalibration.setbacks import of_cases, of_gates, of_thresholds
from monai_conformal.node.recalibration.shortfalls import TooFewCasesError, shortfalls
from tests.node.monitoring.site import WOMEN, with_policy

RATES = {"miss_rate": 0.1, "false_alarm_rate": 0.1}
FINDINGS = {"a": {"classes": ["a"], **RATES}, "b": {"classes": ["b"], **RATES}}


def fitted(women=(30, 30, 30), men=(30, 30, 30), told=(), **policy):
    """On so many cases of the classes a, b and c."""
    labels = np.repeat([0, 1, 2] * 2, [*women, *men])
    attributes = {"sex": ["F"] * sum(women) + ["M"] * sum(men)} | {key: [it] * len(labels) for key, it in told}
    logits = np.random.default_rng(0).normal(size=(len(labels), 3)) + 2 * np.eye(3)[labels]
    policy = {"alpha": 0.1, "groups": ["sex"], "findings": FINDINGS} | policy
    return calibrate(policy, logits=logits, labels=labels, classes=[*"abc"], attributes=attributes)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"women": (40, 20, 20)}, []),
        ({"women": (3, 3, 30), "men": (3, 3, 30)}, ["No group could rule out any more."]),
        ({"women": (3, 30, 30), "men": (3, 30, 30)}, ["No group could rule out A any more."]),
        ({"men": (3, 3, 30)}, ["Could no longer rule out A, B: sex M."]),
        ({"men": (0, 0, 0)}, ["Nothing would be decided any more for sex M."]),
        (
            {"men": (1, 1, 1), "small_groups": "pool"},
            ["There would be no promise any more for sex M, which would borrow the thresholds of others."],
        ),
        ({"alpha": 0.2}, ["These promises would end or be weaker for sex F; sex M: Truth in the set."]),
        ({"groups": []}, ["The promises would no longer hold for each of today's groups by sex."]),
        (
            {"told": [("scope_view", "PA")]},
            ["The scope would be narrower, so nothing would be decided outside: view PA."],
        ),
    ],
)
def test_what_other_thresholds_would_lose(new, expected):
    assert [*map(str, of_thresholds(fitted(), fitted(**new)))] == expected


def test_a_finding_that_includes_one_that_is_never_ruled_out_is_lost_with_it():
    findings = FINDINGS | {"any": {"classes": ["a", "b"], **RATES}}
    with pytest.warns(UserWarning, match="never ruled out"):
        new = fitted(men=(3, 30, 30), findings=findings)
    assert [*map(str, of_thresholds(fitted(findings=findings), new))] == ["Could no longer rule out A, Any: sex M."]


def test_a_gate_that_closes():
    def gate(*good):
        drafts = [
            Draft(f"{sex}{n}", "No effusion.", score=n, aligned=sex in good, attributes={"sex": sex})
            for sex in "FM"
            for n in range(40)
        ]
        return calibrate_gate({"fdr": 0.2, "confidence": "on_average", "groups": ["sex"]}, drafts)

    both = gate("F", "M")
    assert [*map(str, of_gates(both, gate("F")))] == ["Could no longer have a draft released: sex M."]
    assert [*map(str, of_gates(both, None))] == ["No group could have a draft released any more."]
    assert [*of_gates(None, both), *of_gates(gate("F"), both)] == []


def test_much_less_decided_and_much_wider_intervals():
    def told(old, new):
        groups = [{"name": "all patients", "old": {"cases": 40} | old, "new": {"cases": 40} | new}]
        return [*map(str, of_cases(fitted(), {"groups": groups, "gate": None, "unit": "months"}, []))]

    assert told({"ruled_out a": 30}, {"ruled_out a": 12}) == ["Much less would be ruled out: A from 30 to 12 of 40."]
    assert told({"ruled_out a": 30, "ruled_in a": 3}, {"ruled_out a": 26}) == []
    assert told({"undetermined a": 10}, {"undetermined a": 35}) == ["Much less would be decided: A from 30 to 5 of 40."]
    assert told({"intervals": 40, "width": 400}, {"intervals": 40, "width": 1000}) == [
        "Intervals would be much wider: from 10 to 25 months."
    ]


def test_the_cases_that_a_shortfall_names_are_enough_and_no_fewer_are():
    old = fitted()
    [men] = shortfalls(old, fitted(men=(2, 1, 1)))
    assert (men.group, men.cases, men.more) == ("sex M", 4, 5)
    assert [*map(str, men.needs)] == ["7 more with A", "8 more with B", "6 more without B", "7 more without A"]
    assert [*of_thresholds(old, fitted(men=(9, 9, 1)))] == shortfalls(old, fitted(men=(9, 9, 1))) == []
    assert [*of_thresholds(old, fitted(men=(8, 9, 1)))]


def test_a_refusal_counts_the_cases_of_each_group(site, scorer, run):
    site.label(site.simulate(4))
    with pytest.raises(TooFewCasesError) as refusal:
        propose(site.engine, None, "physicist")
    nearest, *others = refusal.value.lacking
    assert (nearest.group, nearest.cases + nearest.more, [one.more for one in others]) == (WOMEN, 9, [9] * 3)
    assert f"{WOMEN} needs {nearest.more} more patients (has {nearest.cases})" in run("recalibrate", code=1)
    site.start(with_policy(scorer, temperature="auto"))
    assert "to tune on. That needs" in run("recalibrate", code=1)


def test_an_acceptance_holds_only_for_the_setbacks_that_were_shown(site, run, monkeypatch):
    site.label(site.simulate(40))
    change = planned(site.engine, None, propose(site.engine, None, "physicist"))
    for accepted in ("", "yes", replace(change, setbacks=change.setbacks[1:]).token):
        with pytest.raises(UnacceptedError):
            carry_out(site.engine, change, "physicist", accepted)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    for answer, code, in_use in (("n", 1, change.old), ("y", 0, change.new)):
        monkeypatch.setattr("typer.confirm", lambda *_, answer=answer, **__: answer == "y")
        assert "What would be lost" in run("calibration", "switch", change.new.id, code=code)
        assert site.status()["calibration"] == in_use.id
    back = planned(site.engine, None, None)
    assert back.comparison["groups"][-1]["new"] == change.comparison["groups"][-1]["old"]
    with pytest.raises(ValueError, match="switched meanwhile"):
        carry_out(site.engine, change, "physicist", change.token)
