"""Labels for single findings."""

import numpy as np
import pandas as pd
import pytest

import monai_conformal as mc
from monai_conformal.calibration.api import calibrate_table
from monai_conformal.calibration.promises import promises, summary
from monai_conformal.gate.report_truth import ReportMapping
from monai_conformal.tasks import as_policy
from tests.audits import audited
from tests.scores import CLASSES, simulated

RATES = {"miss_rate": 0.1, "false_alarm_rate": 0.1}
FINDINGS = {"malignant": {"classes": ["mel", "bcc"], **RATES}, "melanoma": {"classes": ["mel"], **RATES}}
POLICY = {"alpha": 0.1, "findings": FINDINGS}
LOGITS, LABELS = simulated(600)
MALIGNANT = np.isin(LABELS, [0, 2])


def calibrated(labels, policy=POLICY):
    return mc.calibrate(policy, logits=LOGITS, labels=labels, classes=CLASSES)


def saved(path, **columns):
    frame = pd.DataFrame(LOGITS, columns=[f"logit_{name}" for name in CLASSES])
    frame.assign(id=range(600), patient_id=range(600), **columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("task", ["multiclass", "ordinal", "multilabel"])
def test_an_answer_alone_calibrates_its_finding_and_nothing_else_is_shown(task):
    calibration = calibrated({"label_malignant": MALIGNANT}, POLICY | {"task": task})
    [decision] = mc.predict(calibration, logits=[[-9.0, 9, -9, 0]])
    assert decision.findings == {"malignant": "ruled_out", "melanoma": "undetermined"}
    assert (decision.confidence, decision.notes) == ("highly_confident", ())
    seen = calibration.task.observations(decision)
    assert ([one.name for one in seen.findings], seen.possible, seen.lines) == (["malignant"], (), ())
    assert promises(calibration, decision)[0].code == "miss_rate_and_false_alarm_rate"
    assert "never decided or shown: melanoma" in summary(calibration)


def test_an_answer_overrules_the_label_and_a_row_without_one_keeps_it():
    names, flipped = np.array(CLASSES)[LABELS], [*(~MALIGNANT[:50]), *[None] * 550]
    mixed = calibrated({"label": names, "label_malignant": flipped}).pooled
    assert (
        mixed.findings["malignant"]
        == calibrated({"label_malignant": np.r_[~MALIGNANT[:50], MALIGNANT[50:]]}).pooled.findings["malignant"]
    )
    assert (mixed.set, mixed.findings["melanoma"]) == (
        (plain := calibrated(names).pooled).set,
        plain.findings["melanoma"],
    )


@pytest.mark.parametrize(
    ("yes", "no", "unknown"), [("1", "0", ""), ("Yes", " no", "-1"), ("1.0", "0.0", "-1.0"), ("TRUE", "false", "NA")]
)
def test_a_row_counts_only_where_it_has_an_answer_however_that_is_spelt(tmp_path, yes, no, unknown):
    cells = [*np.where(MALIGNANT[:400], yes, no), *[unknown] * 200]
    table = saved(tmp_path / "t.csv", label="", Label_Malignant=cells)
    expected = mc.calibrate(POLICY, logits=LOGITS[:400], labels={"label_malignant": MALIGNANT[:400]}, classes=CLASSES)
    own = calibrate_table(table, as_policy(POLICY)).pooled.findings["malignant"]
    assert own.model_dump() == pytest.approx(expected.pooled.findings["malignant"].model_dump())


def test_a_few_labels_beside_many_answers_do_not_block_every_rule_out():
    with pytest.warns(UserWarning, match="no prediction set is promised"):
        calibration = calibrated(
            {"label": ["nv"] * 5 + [""] * 595, "label_malignant": MALIGNANT},
            POLICY | {"findings": {"malignant": FINDINGS["malignant"]}},
        )
    assert mc.predict(calibration, logits=LOGITS).ruled_out.any()


@pytest.mark.parametrize(("labelled", "has_set"), [(15, False), (300, True)])
def test_a_class_with_few_labels_beside_many_answers_does_not_block_its_rule_outs(labelled, has_set, recwarn):
    policy = POLICY | {"per_class": True, "findings": {"malignant": FINDINGS["malignant"]}}
    labels = {"label": np.where(np.arange(600) < labelled, np.array(CLASSES)[LABELS], ""), "label_malignant": MALIGNANT}
    calibration, answers_alone = calibrated(labels, policy), calibrated({"label_malignant": MALIGNANT}, policy)
    assert calibration.has_label == has_set
    assert any("no prediction set is promised" in str(one.message) for one in recwarn) != has_set
    ruled_out, most = (mc.predict(one, logits=LOGITS).ruled_out for one in (calibration, answers_alone))
    assert ruled_out.any() if has_set else (ruled_out == most).all()


def in_part(names, labelled, findings, **policy):
    """A `per_class` calibration on cases of these classes, of which only some have a label beside their answer."""
    labels = {"label": np.where(labelled, names, ""), "label_malignant": np.isin(names, ["mel", "bcc"])}
    policy = POLICY | {"per_class": True, "findings": {name: FINDINGS[name] for name in findings}} | policy
    return mc.calibrate(policy, logits=LOGITS[: len(names)], labels=labels, classes=CLASSES)


def test_the_set_stays_if_a_class_is_rare_among_cases_that_mostly_have_labels():
    names = np.array(["bcc"] * 109 + ["nv"] * 491)
    with pytest.warns(UserWarning, match="No calibration case is labelled mel|malignant is never ruled out"):
        assert in_part(names, np.arange(600) >= 9, ["malignant"]).has_label


def test_the_set_stays_if_giving_it_up_would_gain_no_rule_out():
    names, labelled = np.array(CLASSES)[LABELS], np.arange(600) < 15
    with pytest.warns(UserWarning, match="malignant is never ruled out"):
        assert in_part(names, labelled, ["malignant", "melanoma"]).has_label


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_group_too_small_for_a_set_does_not_cost_the_others_theirs():
    names, is_small = np.array(CLASSES)[LABELS], np.arange(600) < 45
    labels = {"label": np.where(is_small, "", names), "label_malignant": np.isin(names, ["mel", "bcc"])}
    findings = {"malignant": {"classes": ["mel", "bcc"], "miss_rate": 0.2}}
    policy = POLICY | {"alpha": 0.02, "per_class": True, "groups": ["site"], "findings": findings}
    sites = {"site": np.where(is_small, "B", "A")}
    assert mc.calibrate(policy, logits=LOGITS, labels=labels, classes=CLASSES, attributes=sites).has_label


def test_the_set_is_given_up_if_the_rule_out_needs_fewer_cases_than_it_does():
    names = np.array(["mel", "bcc", *["nv"] * 10] * 6)
    with pytest.warns(UserWarning, match=r"Fewer than 19 cases have the `label` mel \(all patients\)"):
        calibration = in_part(names, np.arange(72) < 24, ["malignant"], alpha=0.05)
    assert mc.predict(calibration, logits=LOGITS).ruled_out.any()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label_malignant": ["1", "perhaps"] * 300}, "row 3: label_malignant is 'perhaps'"),
        ({"label_malignant": ""}, "No case has a label"),
        ({"label_3": "benign"}, "Add a column 'label', or any of label_malignant"),
        ({"label_malignant": 1, "label malig_nant": 1}, "two columns"),
    ],
)
def test_bad_answers_are_refused(tmp_path, columns, message):
    with pytest.raises(mc.InputError, match=message):
        calibrate_table(saved(tmp_path / "t.csv", **columns), as_policy(POLICY))


def test_answers_for_a_finding_that_the_policy_lacks_are_warned_of(tmp_path):
    table = saved(tmp_path / "t.csv", label=np.array(CLASSES)[LABELS], label_malignat=MALIGNANT)
    with pytest.warns(UserWarning, match="no such finding: label_malignat"):
        calibrate_table(table, as_policy(POLICY))


def test_the_audit_measures_what_has_answers(tmp_path):
    metrics = audited(saved(tmp_path / "t.csv", label_malignant=MALIGNANT), as_policy(POLICY), splits=30)
    [group] = metrics["views"][0]["patients"]["groups"]
    assert (list(group["findings"]), metrics["comparison"], group["status"]) == (["malignant"], None, "kept")
    assert 0.05 < group["findings"]["malignant"]["miss_rate"]["mean"] < 0.12


def test_a_column_by_itself_is_answers_only_if_it_is_named_after_a_finding():
    assert calibrated(pd.Series(MALIGNANT * 1, name="label_malignant")) == calibrated({"label_malignant": MALIGNANT})
    assert calibrated(pd.Series(LABELS, name="label_index")) == calibrated(LABELS)
    assert calibrated({"label": LABELS, "label_malignant": MALIGNANT}) == calibrated(LABELS)


def test_a_multi_label_case_may_be_unknown_and_an_empty_one_is_warned_of():
    names, policy = np.array(CLASSES)[LABELS[:200]], POLICY | {"task": "multilabel"}
    known = calibrated({"label": [*names, *["Unknown"] * 400], "label_malignant": MALIGNANT}, policy)
    assert (own := known.pooled.findings["melanoma"]).cases_with + own.cases_without == 200
    with pytest.warns(UserWarning, match="empty for 400 cases, which counts as no finding"):
        calibrated({"label": [*names, *[""] * 400], "label_malignant": MALIGNANT}, policy)


def test_labels_on_first_studies_alone_leave_repeats_their_answers():
    first, policy = (
        np.arange(600) % 2 == 0,
        POLICY | {"groups": "first_study", "findings": {"malignant": FINDINGS["malignant"]}},
    )
    labels = {"label": np.where(first, np.array(CLASSES)[LABELS], ""), "label_malignant": MALIGNANT}
    with pytest.warns(UserWarning, match="no prediction set is promised"):
        calibration = mc.calibrate(
            policy, logits=LOGITS, labels=labels, classes=CLASSES, attributes={"first_study": first}
        )
    assert [own.cases for own in calibration.groups] == [300, 300]


def test_a_class_that_is_always_in_the_set_is_said_to_block_its_finding():
    with pytest.warns(UserWarning, match="malignant is never ruled out for all patients: it includes bcc"):
        calibrated(np.where((LABELS == 2) & (np.arange(600) > 12), 1, LABELS), POLICY | {"per_class": True})


@pytest.mark.parametrize("column", ["label", "label_mel"])
def test_the_policy_may_list_only_the_class_of_a_single_output(column):
    policy = {"alpha": 0.1, "findings": {"mel": {"classes": ["mel"], **RATES}}}
    named = policy | {"classes": [{"name": "mel", "title": "Melanoma"}]}
    scores = pd.DataFrame({"logit_mel": LOGITS[:, 0], column: np.where(LABELS == 0, "yes", "no")})
    scores = scores.assign(patient_id=range(600))
    calibration = mc.calibrate(named, scores)
    assert [*map(calibration.task.class_title, calibration.classes)] == ["No mel", "Melanoma"]
    decided, expected = (mc.predict(each, scores).to_frame() for each in (calibration, mc.calibrate(policy, scores)))
    assert decided.equals(expected)
    assert {"ruled_in", "ruled_out"} <= set(decided["mel"])
    with pytest.raises(mc.InputError, match="The scores are for bcc"):
        mc.calibrate(named, scores.rename(columns={"logit_mel": "logit_bcc"}))


def test_reports_give_no_class_if_only_one_is_named():
    """Only the patients with the finding would get a label, and the set would be calibrated on them alone."""
    policy = {"alpha": 0.1, "classes": ["effusion"], "findings": {"effusion": {"classes": ["effusion"], **RATES}}}
    mapping = ReportMapping.of(as_policy(policy))
    assert (mapping.findings, mapping.has_label) == (["effusion"], False)


def test_a_table_without_labels_is_told_the_columns_of_the_findings(tmp_path):
    with pytest.raises(mc.InputError, match="any of label_malignant, label_melanoma"):
        mc.calibrate(POLICY, saved(tmp_path / "scores.csv"))
