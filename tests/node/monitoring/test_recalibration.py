import re
from dataclasses import replace

import numpy as np
import pytest

from monai_conformal.calibration.api import calibrate
from monai_conformal.gate.drafts import Draft, read_drafts
from monai_conformal.gate.gate import calibrate_gate
from monai_conformal.node.config import ModelEntry
from monai_conformal.node.monitoring.calibrations import (
    find_calibration,
    load_calibration,
    load_gate,
    roll_back,
    switch,
)
from monai_conformal.node.monitoring.label_tables import import_labels
from monai_conformal.node.monitoring.labels import waiting
from monai_conformal.node.monitoring.state import find_monitor
from monai_conformal.node.recalibration import proposal as recalibrating
from monai_conformal.node.recalibration.proposal import propose
from monai_conformal.node.store.actions import recent_actions
from monai_conformal.node.store.schema import alarms
from monai_conformal.node.work.scorer import open_scorers
from monai_conformal.notes import Note
from monai_conformal.pipeline.draft_table import draft_folder
from monai_conformal.pipeline.top_class import TopClass
from tests.images import radiograph, save
from tests.node.monitoring.site import WOMEN
from tests.node.peers import rows
from tests.pipeline.test_drafts import gate_for
from tests.tiny_bundle import make_bundle
from tests.tiny_drafter import REPORTS, make_drafter_bundle, showing


def recalibrated(site):
    switch(site.engine, None, name := propose(site.engine, None, "physicist"), "physicist")
    return name


def test_from_alarm_to_switch_and_back(site, run):
    old = site.scorer.calibration.id
    site.label(site.simulate(5))
    changed = site.simulate(100, spread=0.1)
    assert site.alarms() == [(WOMEN, "scores")]
    last_case = max(case for (case,) in rows(site, alarms, "last_case"))  # the policy has ppv, so prevalence counts
    later = [one.case.uid for one in waiting(site.engine)]
    assert later == changed[last_case - 5 :]
    site.label(later)

    output = run("recalibrate")
    new = re.search(r"calibration switch (\w+)", output)[1]
    assert re.search(rf"old {old} +new {new}", output)
    assert output.startswith("What would be lost")
    assert "Nothing would be decided any more for sex F, age 50+; sex M, age <50; sex M, age 50+." in output
    used = find_calibration(site.engine, None, new).comparison["cases"]
    assert used["calibrate"] + used["compare"] == 105 - max(case for (case,) in rows(site, alarms, "last_case"))
    assert Note("suspended") in site.send(radiograph(seed=1)).record["text"]["notes"]

    assert "run it again with --yes" in run("calibration", "switch", new, code=1)
    assert site.status()["calibration"] == old
    assert "No drift alarm" in run("calibration", "switch", new, "--yes")
    report = site.send(radiograph(seed=2))
    assert report.calibration == new
    assert Note("suspended") not in report.record["text"]["notes"]
    assert site.watched("scores") == 2
    assert re.search(rf"{new} .* from the ledger, in use", run("calibration", "list"))
    assert "in use already" in run("calibration", "switch", new, code=1)
    assert "has no calibration 'abc'" in run("calibration", "switch", "abc", code=1)

    assert f"A drift alarm would apply again for {WOMEN}." in run("calibration", "rollback", code=1)
    assert "DRIFT ALARM" in run("calibration", "rollback", "--yes")
    report = site.send(radiograph(seed=3))
    assert (report.calibration, report.record["text"]["notes"][-1]) == (old, Note("suspended"))
    assert "none to go back to" in run("calibration", "rollback", code=1)
    done = recent_actions(site.engine)
    assert [one["action"] for one in done[:3]] == ["roll back", "switch calibration", "propose calibration"]
    assert done[0]["details"]["in_alarm"] == [WOMEN]
    assert "A drift alarm would apply again" in done[0]["details"]["lost"]


@pytest.mark.parametrize("site", ["sqlite", "postgresql"], indirect=True)
def test_an_alarm_stands_for_every_calibration_made_before_it(site):
    site.label(site.simulate(40))
    new = recalibrated(site)
    site.simulate(40, spread=0.1)
    assert site.alarms() == [(WOMEN, "scores")]
    roll_back(site.engine, None, "physicist")
    assert Note("suspended") in site.send(radiograph()).record["text"]["notes"]
    switch(site.engine, None, new, "physicist")
    assert site.alarms() == [(WOMEN, "scores")]


def upgraded(scorer, monkeypatch, tmp_path):
    """The scorer of a shipped bundle with the same weights and another calibration."""
    entry = ModelEntry(bundle=str(make_bundle(tmp_path / "bundles/tiny")))
    assert not open_scorers([entry])["tiny"].is_shipped
    monkeypatch.setattr("monai_conformal.node.work.scorer.shipped_folder", lambda name: tmp_path / name)
    edited = type(scorer.calibration).model_validate(scorer.calibration.model_dump() | {"rows": 1})
    return replace(scorer, calibration=edited, is_shipped=open_scorers([entry])["tiny"].is_shipped)


def test_an_upgrade_of_a_shipped_calibration_leaves_the_sites_own_in_use(site, scorer, monkeypatch, tmp_path):
    site.label(site.simulate(40))
    own, shipped = recalibrated(site), upgraded(scorer, monkeypatch, tmp_path)
    for _ in range(2):
        site.start(shipped)
        assert site.send(radiograph()).calibration == own


def test_an_upgrade_of_a_shipped_calibration_ends_no_alarm(site, scorer, monkeypatch, tmp_path):
    site.simulate(80, spread=0.1)
    assert site.alarms() == [(WOMEN, "scores")]
    site.start(shipped := upgraded(scorer, monkeypatch, tmp_path))
    report = site.send(radiograph())
    assert report.calibration == shipped.calibration.id
    assert Note("suspended") in report.record["text"]["notes"]


def test_a_switch_outlasts_a_restart_but_not_a_change_of_the_node_file(site, scorer, tmp_path, caplog):
    site.label(site.simulate(40))
    new = recalibrated(site)
    site.start(scorer)
    assert site.send(radiograph()).calibration == new

    other = open_scorers([ModelEntry(bundle=str(make_bundle(tmp_path / "other", seed=1)))])["tiny"]
    site.start(other)
    assert (site.send(radiograph()).calibration, site.status()["counted"]) == (other.calibration.id, 0)
    site.start(scorer)
    assert (site.status()["calibration"], site.status()["counted"]) == (new, 40)

    edited = type(scorer.calibration).model_validate(scorer.calibration.model_dump() | {"rows": 1})
    assert "now uses" not in caplog.text
    site.start(replace(scorer, calibration=edited))
    assert f"now uses the calibration {edited.id} in place of {new}" in caplog.text
    assert site.send(radiograph()).calibration == edited.id
    assert roll_back(site.engine, None, "physicist") == new


@pytest.fixture
def gated(site, scorer, tmp_path):
    """Starts the site with the plain drafter and a gate that releases all, and gives a maker of stored drafts."""
    writer = TopClass(scorer.model.fingerprint, scorer.calibration)

    def start(confidence=0.9, **truth):
        known = {"drafter": writer.fingerprint, "calibration": scorer.calibration.id, "confidence": "uncertain"}
        known |= {"findings": dict.fromkeys(scorer.calibration.findings, "undetermined"), **truth}
        features = {"probability": 0.5, "margin": 0.1}
        drafts = [Draft(str(n), writer.texts["no_finding"], features=features, **known) for n in range(60)]
        policy = {"fdr": 0.4, "confidence": confidence, "findings": dict.fromkeys(scorer.calibration.findings, ())}
        policy |= {"labeler": "none", "alignment": {"function": "word_overlap", "cutoff": 1}}
        calibrate_gate(policy, drafts).save(gate := tmp_path / "gate.json")
        entry = ModelEntry(bundle=str(scorer.model.root), drafter="top_class", gate=str(gate))
        site.start(open_scorers([entry])["tiny"])
        return lambda _: {"text": "", "drafter": writer.fingerprint, "attributes": {}}

    return start


def drafts(site):
    return [site.send(radiograph(seed=seed)).record["draft"] for seed in range(6)]


def test_the_gate_is_made_again_on_other_patients_and_the_new_findings(site, gated, monkeypatch):
    site.label(site.simulate(700, draft=gated(aligned=True)))
    seen = {}
    for name in ("fit", "calibrate_gate", "_figures"):
        real = getattr(recalibrating, name)
        monkeypatch.setattr(recalibrating, name, lambda *a, n=name, real=real: seen.update({n: a}) or real(*a))
    new = recalibrated(site)

    fitted, for_gate, compared = seen["fit"][1].patient_ids, seen["calibrate_gate"][1], seen["_figures"][2]
    patients = [*fitted, *(one.patient_id for one in for_gate), *(one.patient for one in compared)]
    assert len(patients) == len(set(patients)) == 700
    gate, _ = load_gate(site.engine, find_monitor(site.engine, None))
    assert gate.inputs.calibration == new
    assert 0 < sum(one.aligned for one in for_gate) < len(for_gate)
    made = drafts(site)
    assert {one["gate"] for one in made} == {gate.id}
    assert any(one["released"] for one in made)

    site.simulate(40, spread=0.1)
    assert site.alarms()
    assert {(one["released"], *one["notes"]) for one in drafts(site)} == {(False, Note("drafts_suspended"))}


def test_without_enough_references_drafts_are_withheld_and_not_left_to_the_old_gate(site, gated, run):
    draft = gated(reference="Impression: No finding.")
    assert any(one["released"] for one in drafts(site))
    run("labels", "restart")
    uids = site.simulate(80, draft=draft)
    site.label(uids)
    site.label(uids[5:], reference=lambda truth: f"Impression: {site.scorer.calibration.task.class_title(truth)}.")
    assert [one.needs for one in waiting(site.engine)] == [["reference"]] * 5
    recalibrated(site)
    assert all(not one["released"] and "has no gate" in one["status"] for one in drafts(site))
    assert "Drafts are withheld" in run("status")

    site.label(uids[:5], reference=lambda truth: f"Impression: {site.scorer.calibration.task.class_title(truth)}.")
    recalibrated(site)
    assert "Drafts are withheld" not in run("status")
    for _ in range(2):
        roll_back(site.engine, None, "physicist")
    assert any(one["released"] for one in drafts(site))


def test_a_written_draft_is_kept_for_the_next_gate_even_if_its_group_is_not_calibrated(site, scorer, tmp_path):
    drafter, bundle = str(make_drafter_bundle(tmp_path / "drafter")), str(scorer.model.root)
    save(showing(0), tmp_path / "in/0.dcm")
    draft_folder(tmp_path / "in", bundle, drafter, tmp_path / "drafts.csv")
    policy = {"fdr": 0.4, "alignment": {"function": "word_overlap", "cutoff": 1}}
    gate = gate_for(read_drafts(tmp_path / "drafts.csv"), tmp_path / "gate.json", lambda _: True, **policy)
    site.start(open_scorers([ModelEntry(bundle=bundle, drafter=drafter, gate=gate)])["tiny"])
    assert site.send(showing(0, PatientSex="O")).record["draft"]["notes"] == ["The study is non-diagnostic."]
    [case] = site.cases()
    assert case["draft"]["text"] == next(iter(REPORTS))

    uids = [case["uid"], *site.simulate(80, sex="O", draft=lambda _: case["draft"])]
    (table := tmp_path / "labels.csv").write_text("id,aligned\n" + "".join(f"{uid},yes\n" for uid in uids))
    import_labels(site.engine, None, table, "reader")
    site.truth[case["uid"]] = "other"
    site.label(uids)
    recalibrated(site)
    assert site.send(showing(0, PatientSex="O")).record["draft"]["released"]


def test_a_multilabel_model_with_an_outlier_test_is_recalibrated(site, scorer, run):
    random, classes = np.random.default_rng(1), scorer.model.classes
    logits, policy = 2 * random.normal(size=(30, 5)), {"task": "multilabel", "alpha": 0.2, "outlier_rate": 0.1}
    known = {"classes": classes, "model": scorer.model.fingerprint, "outlier_scores": np.ones(30)}
    site.start(replace(scorer, calibration=calibrate(policy, logits=logits, labels=logits > 0, **known)))
    uids = [*site.simulate(15, truth="effusion|other", outlier_score=7), *site.simulate(15, outlier_score=7)]
    site.label(uids)
    assert site.cases()[0]["label"] == ["effusion", "other"]
    recalibrated(site)
    new = load_calibration(site.engine, find_monitor(site.engine, None))
    assert (new.outlier_above, new.policy.task) == (7, "multilabel")
    assert "covered" not in run("calibration", "compare", new.id)


def test_a_recalibration_on_few_cases_keeps_the_outlier_test_on(site, scorer, run):
    logits = 2 * np.random.default_rng(1).normal(size=(200, 5))
    known = {"classes": scorer.model.classes, "model": scorer.model.fingerprint, "outlier_scores": np.arange(200)}
    old = calibrate({"alpha": 0.2, "outlier_rate": 0.01}, logits=logits, labels=logits.argmax(axis=1), **known)
    site.start(replace(scorer, calibration=old))
    site.label(site.simulate(20, outlier_score=7))
    told = run("calibration", "compare", recalibrated(site))
    assert load_calibration(site.engine, find_monitor(site.engine, None)).outlier_above == old.outlier_above == 198
    assert "keeps its threshold" in told
    assert "is off" not in told


def test_a_reference_that_was_given_up_holds_up_no_later_gate(site, gated, run):
    draft = gated(reference="Impression: No finding.")
    site.label(site.simulate(1, draft=draft))
    run("labels", "restart")
    site.label(site.simulate(80, draft=draft), reference=lambda _: "Impression: No finding.")
    assert waiting(site.engine) == []
    assert not find_calibration(site.engine, None, recalibrated(site)).no_gate


def test_an_on_average_gate_is_made_again_and_its_tries_are_counted(site, gated, run):
    draft = gated("on_average", aligned=True)
    assert any(one["released"] for one in drafts(site))
    run("labels", "restart")
    site.label(site.simulate(100, draft=draft))
    assert "This is attempt 1 at a gate" in run("recalibrate")
    site.label(site.simulate(10, draft=draft))
    assert "This is attempt 2 at a gate" in run("calibration", "compare", recalibrated(site))
    assert load_gate(site.engine, find_monitor(site.engine, None))[0].policy.confidence == "on_average"
