"""Monitoring where groups overlap, or part first studies from repeats, and the watch on prevalence."""

from math import log

import numpy as np
import pytest
import torch

from monai_conformal.app.check import _groups
from monai_conformal.calibration.drift import PrevalenceWatch, prevalence_scores
from monai_conformal.node.monitoring.calibrations import find_calibration, load_calibration, switch
from monai_conformal.node.monitoring.drift import alarm_scopes
from monai_conformal.node.monitoring.labels import waiting
from monai_conformal.node.monitoring.rates import live_figures
from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.recalibration.changes import planned
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.recalibration.setbacks import Setback
from tests.images import radiograph
from tests.node.monitoring.site import with_policy

AGE = {"attribute": "age", "bins": [50]}
ABNORMAL = {
    "classes": ["pneumothorax", "effusion", "airspace", "other"],
    "miss_rate": 0.1,
    "false_alarm_rate": 0.1,
}


def codes(report):
    return [note["code"] for note in report.record["cases"][0]["notes"]]


def test_with_each_a_case_is_watched_tallied_and_suspended_by_every_value(site, scorer):
    site.start(each := with_policy(scorer, groups=["sex", AGE], combine_groups="each", per_class=True))
    assert list(_groups(each.calibration)) == [("ok", "Groups with a guarantee: 4 of 4.")]
    site.label(uids := [*site.simulate(30), *site.simulate(20, sex="M")])
    figures = live_figures(site.engine, None)
    counts = {"age <50": 50, "sex F": 30, "sex M": 20}
    assert {one.name: one.total["cases"] for one in figures.groups} == counts | {"all patients": 50}
    assert {one["group"]: one["cases"] for one in site.status()["martingales"] if one["kind"] == "labels"} == counts
    well = [case["decision"]["set"] for case in site.cases() if site.truth[case["uid"]] == "no_finding"]
    assert figures.groups[-1].total.covered("no_finding") == (sum("no_finding" in own for own in well), len(well))
    change = planned(site.engine, None, propose(site.engine, None, "physicist"))
    comparison = change.comparison
    assert [one["name"] for one in comparison["groups"]] == [*counts, "all patients"]
    assert Setback("everything", ("age 50+",)) in change.setbacks
    assert sum(comparison["cases"].values()) == len(uids)

    site.simulate(60, spread=0.1)
    assert {group for group, _ in site.alarms()} == {"sex F", "age <50"}
    patients = [("F", "070Y"), ("M", "040Y"), ("M", "070Y")]
    reports = [site.send(radiograph(PatientSex=sex, PatientAge=age)) for sex, age in patients]
    assert ["suspended" in codes(report) for report in reports] == [True, True, False]
    assert set.intersection(*(set(one.unconcerned) for one in alarm_scopes(site.engine))) == {"sex M, age 50+"}


def test_an_alarm_for_first_studies_suspends_their_repeats(site, scorer):
    site.start(with_policy(scorer, groups=["sex", "first_study"]))
    site.simulate(40, spread=0.1)
    assert site.alarms() == [("sex F, first_study yes", "scores")]
    for sex in "FM":
        reports = [
            site.send(radiograph(PatientID=sex, PatientSex=sex, StudyDate=day)) for day in ("20200101", "20210101")
        ]
        assert ["suspended" in codes(report) for report in reports] == [sex == "F"] * 2


def test_a_recalibration_has_first_studies_and_repeats(site, scorer):
    site.start(with_policy(scorer, groups=["first_study"]))
    site.label([*site.simulate(30), *site.simulate(30, repeat=True), *site.simulate(30, repeat=True)])
    switch(site.engine, None, propose(site.engine, None, "physicist"), "physicist")
    new = load_calibration(site.engine, find_monitor(site.engine, None))
    assert new.by_group["no",].cases == 2 * new.by_group["yes",].cases > 0


@pytest.mark.parametrize("site", ["sqlite", "postgresql"], indirect=True)
def test_a_martingale_on_prevalence_goes_on_after_a_restart(site, scorer):
    for sex in "FMF":
        site.simulate(10, sex=sex)
        site.status()
        site.start(scorer)
    watch, cases = PrevalenceWatch(scorer.calibration, "abnormal"), site.cases()
    logits = torch.tensor(np.array([np.frombuffer(case["logits"]) for case in cases]))
    for number, score in enumerate(prevalence_scores(scorer.calibration.task, logits)["abnormal"]):
        watch.add(score, cases[number]["decision"]["group"], f"salt abnormal {number}")
    [stored] = (one for one in site.status()["prevalence_martingales"] if one["group"] == "abnormal")
    assert (stored["cases"], stored["log_value"]) == (30, log(watch.martingale.value))


@pytest.mark.parametrize("promised", [{}, {"ppv": 0.8}])
def test_a_shift_of_prevalence_suspends_only_what_a_predictive_value_promised(site, scorer, run, promised):
    site.start(with_policy(scorer, findings={"abnormal": ABNORMAL | promised}))

    def states():
        return {site.send(radiograph(seed=seed), share=0).record["findings"]["abnormal"] for seed in (1, 7)}

    assert states() == {"ruled_in", "ruled_out"}
    uids = site.simulate(120, swap=True)
    [shift] = site.status()["prevalence_alarms"]
    assert (site.alarms(), shift["finding"], shift["is_notice"]) == ([], "abnormal", not promised)
    assert states() == {"undetermined" if promised else "ruled_in", "ruled_out"}
    assert f"{'DRIFT ALARM' if promised else 'Notice'} for abnormal, on its prevalence" in run("status")
    assert alarm_scopes(site.engine) == []

    usable = 122 - shift["cases"] if promised else 120
    assert len(waiting(site.engine, most=None)) == usable
    site.label(uids)
    switch(site.engine, None, new := propose(site.engine, None, "physicist"), "physicist")
    assert sum(find_calibration(site.engine, None, new).comparison["cases"].values()) == usable
    assert site.status()["prevalence_alarms"] == []
