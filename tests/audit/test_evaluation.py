import json
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest, norm
from sklearn.metrics import recall_score, roc_auc_score

from monai_conformal.audit.page import check_folder
from monai_conformal.audit.paper import RATE_COLUMNS, rate_rows
from monai_conformal.audit.rates import outcomes
from monai_conformal.audit.splits import Cohort
from monai_conformal.calibration.api import calibrate_table, labelled_cases, predict_table
from monai_conformal.calibration.decision import decide
from monai_conformal.calibration.fitting import fit
from monai_conformal.cli import main
from monai_conformal.errors import InputError
from monai_conformal.stats.metrics import auc_interval, mean_interval
from monai_conformal.stats.sets import SetRule, class_scores
from monai_conformal.tables.table import read_table
from monai_conformal.tasks import as_policy
from tests import reference
from tests.audits import audited
from tests.needs import shared
from tests.scores import CLASSES, MALIGNANT, save_rows, simulated

POLICY = {"method": "gaps", "alpha": 0.1, "groups": ["sex"], "findings": MALIGNANT}


def table(path, count=1200, seed=0, skill=(3.0, 1.0), sites=("north", "south"), copies=1):
    """The model is better for women, and at the first site."""
    logits, labels = simulated(count, seed, np.resize(skill, count) + np.resize([1, 1, -1, -1], count))
    header = ["id", "patient_id", "label", "sex", "site", "uncertainty_spread", *(f"logit_{c}" for c in CLASSES)]
    rows = [
        [
            f"{seed}-{n}-{copy}",
            f"p{n}",
            CLASSES[labels[n]],
            "FM"[n % 2],
            sites[n // 2 % 2],
            -logits[n].std(),
            *logits[n],
        ]
        for n in range(count)
        for copy in range(copies)
    ]
    return save_rows([header, *rows], path)


def groups(metrics, view=0, unit="patients"):
    return {group["name"]: group for group in metrics["views"][view][unit]["groups"]}


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return audited(table(tmp_path_factory.mktemp("audit") / "t.csv"), as_policy(POLICY), ["site"], splits=40)


def test_calibrated_groups_keep_their_promises_and_others_are_shown_not_to(audit):
    assert {group["status"] for group in groups(audit).values()} == {"kept"}
    assert groups(audit)["sex M"]["coverage"]["mean"] == pytest.approx(0.9, abs=0.012)
    assert groups(audit, 1)["site south"]["status"] == "exceeded"
    assert groups(audit, 1)["site north"]["coverage"]["status"] == "kept"


def test_only_gaps_covers_the_weaker_group(audit):
    methods, at = audit["comparison"]["methods"], audit["comparison"]["alphas"].index(0.1)
    for name, own in methods.items():
        assert own["coverage"]["all patients"]["mean"][at] > 0.89
        assert (own["coverage"]["sex M"]["mean"][at] > 0.89) == (name == "gaps")
    apart = {name: own["disparity"]["0.05"]["coverage"] for name, own in methods.items()}
    assert apart["gaps"]["per_pairs"] < apart["aps"]["per_pairs"] / 2
    assert apart["aps"]["per_groups"] == pytest.approx(apart["aps"]["per_pairs"] / 2, abs=1e-6)
    assert all(own["correlation"] > 0.3 for own in audit["uncertainty"].values())
    assert list(audit["uncertainty"]) == ["1 − max p", "spread"]


@pytest.mark.parametrize("boundary", ["include", "random"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"method": "aps", "groups": []},
        {"method": "raps", "groups": []},
        {"task": "ordinal"},
        {"method": "lac"},
        {"method": "raps"},
    ],
)
def test_the_method_that_is_marked_as_the_users_gives_the_products_own_sets(tmp_path, changes, boundary):
    policy = as_policy(POLICY | changes | {"boundary": boundary})
    task, cases, truth = labelled_cases(read_table(path := table(tmp_path / "t.csv", 300)), policy)
    comparison, cohort, found = audited(path, policy, splits=2)["comparison"], Cohort(task, cases, truth, ()), []
    for place in cohort.places(2, 0):
        old, new = (half.nonzero()[:, 0] for half in (place < 0.5, place >= 0.5))
        own = outcomes(cohort, fit(task, cases.only(old), truth[old]), new).general
        found.append([1 - own["coverage"].mean(), own["set_size"].float().mean()])
    compared, at = comparison["methods"][comparison["own_method"]], comparison["alphas"].index(0.1)
    shown = [compared[key]["all patients"]["mean"][at] for key in ("coverage", "set_size")]
    assert (shown, comparison["is_exactly_own"]) == (pytest.approx(np.mean(found, axis=0), abs=2e-6), True)


@given(st.lists(st.lists(st.integers(1, 6), min_size=4, max_size=4), min_size=1, max_size=5), st.booleans())
def test_class_scores_are_in_the_order_of_the_definition(weights, exclude):
    exact = [[Fraction(weight, sum(row)) for weight in row] for row in weights]
    log_p = torch.tensor([[float(p) for p in row] for row in exact], dtype=torch.float64).log()
    u = torch.full((len(exact),), float(exclude), dtype=torch.float64)
    rules = {
        "lac": SetRule("lac"),
        "aps": SetRule("aps"),
        "raps": SetRule("aps", 0.01, 1),
        "ordinal": SetRule("ordinal"),
    }
    for method, rule in rules.items():
        wanted = np.array([reference.score(method, p, y, int(exclude)) for p in exact for y in range(4)])
        got = class_scores(rule, log_p, u).flatten().numpy()
        assert (got[:, None] < got)[wanted[:, None] < wanted].all()


def test_a_given_calibrations_counts_are_those_of_predict(tmp_path):
    calibration = calibrate_table(table(tmp_path / "old.csv"), as_policy(POLICY))
    new = table(tmp_path / "new.csv", 600, seed=1, copies=2)
    metrics = audited(new, calibration, splits=2)
    rows = [line.split(",") for line in new.read_text().splitlines()[1:]]
    men = [(row[2], one) for row, one in zip(rows, predict_table(new, calibration), strict=True) if row[3] == "M"]
    sick = [one.findings["malignant"] for label, one in men if label in ("mel", "bcc")]
    well = [one.findings["malignant"] for label, one in men if label not in ("mel", "bcc")]
    right_in, right_out = sick.count("ruled_in"), well.count("ruled_out")
    expected = {
        "miss_rate": (sick.count("ruled_out"), len(sick)),
        "false_alarm_rate": (well.count("ruled_in"), len(well)),
        "ruled_in_with": (right_in, len(sick)),
        "ruled_out_without": (right_out, len(well)),
        "decided": (len(men) - (sick + well).count("undetermined"), len(men)),
        "positive_predictive_value": (right_in, (sick + well).count("ruled_in")),
        "negative_predictive_value": (right_out, (sick + well).count("ruled_out")),
    }
    images, patients = (groups(metrics, unit=unit)["sex M"] for unit in ("images", "patients"))
    assert {
        key: (images["findings"]["malignant"][key]["count"], images["findings"]["malignant"][key]["of"])
        for key in expected
    } == expected
    assert (
        images["coverage"]["count"] == sum(label in one.set for label, one in men) == 2 * patients["coverage"]["count"]
    )


def test_a_shift_is_told_from_chance(tmp_path):
    calibration = calibrate_table(table(tmp_path / "old.csv"), as_policy(POLICY))
    shifted = groups(audited(table(tmp_path / "new.csv", seed=1, skill=(1.0, 1.0)), calibration, splits=2))
    assert shifted["sex F"]["status"] == "exceeded"
    assert "more than chance explains" in shifted["sex F"]["verdict"][1]
    assert shifted["sex M"]["status"] in ("kept", "above")


def test_a_small_sound_calibration_is_seldom_called_exceeded(tmp_path):
    """Its own error rate is often far above the target, which a plain binomial test would blame on the new patients."""
    statuses = []
    for seed in range(20):
        calibration = calibrate_table(table(tmp_path / "old.csv", 80, seed), as_policy(POLICY))
        metrics = audited(table(tmp_path / "new.csv", 600, 100 + seed), calibration, splits=2)
        statuses += [group["status"] for group in groups(metrics).values()]
    assert statuses.count("exceeded") <= 4 < statuses.count("above")


def test_what_cannot_be_shown_is_not_called_kept(tmp_path):
    old = table(tmp_path / "old.csv", 30)
    small = groups(audited(old, as_policy(POLICY), splits=5))["sex F"]
    misses = small["findings"]["malignant"]["miss_rate"]
    sick = calibrate_table(old, as_policy(POLICY)).groups[0].findings["malignant"].cases_with
    assert (misses["cases_needed"], small["status"]) == (max(0, 9 - sick), "not_promised")
    calibration = calibrate_table(table(old), as_policy(POLICY))
    assert (
        groups(audited(table(tmp_path / "few.csv", 6, 1, (9, 9)), calibration, splits=2))["sex F"]["status"]
        == "unchecked"
    )
    with pytest.raises(InputError, match="was made from"):
        audited(old, calibration)


def test_with_a_fold_for_each_patient_the_counts_are_those_of_leaving_one_out(tmp_path):
    path, policy = table(tmp_path / "t.csv", 60, copies=2), as_policy(POLICY | {"groups": [], "method": "aps"})
    task, cases, truth = labelled_cases(read_table(path), policy)
    patient, covered = torch.arange(120) // 2, 0
    for left_out in range(60):
        old, new = (rows.nonzero()[:, 0] for rows in (patient != left_out, patient == left_out))
        decided = decide(fit(task, cases.only(old), truth[old]), cases.only(new))[0]
        covered += task.classes[truth.label[new[0]]] in decided.set
    metrics = audited(path, policy)
    coverage = groups(metrics)["all patients"]["coverage"]
    assert (metrics["folds"], coverage["count"], coverage["of"]) == (60, covered, 60)


def test_it_judges_the_calibration_that_will_be_deployed(tmp_path):
    """Half of these patients are too few to rule out."""
    findings = {"malignant": {"classes": ["mel", "bcc"], "miss_rate": 0.025}}
    path, policy = table(tmp_path / "t.csv", 130, skill=(6, 6)), as_policy({"alpha": 0.1, "findings": findings})
    calibration = calibrate_table(path, policy)
    assert 39 < calibration.pooled.findings["malignant"].cases_with < 70
    deployed = np.mean([one.findings["malignant"] != "undetermined" for one in predict_table(path, calibration)])
    decided = groups(audited(path, policy, splits=40))["all patients"]["findings"]["malignant"]["decided"]["mean"]
    assert 0.2 < deployed == pytest.approx(decided, abs=0.05)


def test_a_group_in_which_nothing_is_decided_is_not_green(tmp_path):
    findings = {"malignant": {"classes": ["mel", "bcc"], "miss_rate": 0.1}}
    path = table(tmp_path / "t.csv", 400, skill=(5, -3))  # for men every set holds a malignant class
    women, men = groups(audited(path, as_policy(POLICY | {"findings": findings}), splits=10)).values()
    assert (women["status"], men["status"]) == ("kept", "undecided")
    assert men["verdict"][0].startswith("Patients tested: 200, ")
    assert all("target: at " in sentence for sentence in women["verdict"][1:3])


def test_each_rate_has_the_count_and_the_interval_of_its_own_cases(audit):
    rows = [dict(zip(RATE_COLUMNS, row, strict=True)) for row in rate_rows(audit)]
    counted = [row for row in rows if row["count"] is not None and row["of"]]
    assert len(counted) > 50
    for row in counted:
        assert row["value"] == pytest.approx(row["count"] / row["of"], abs=1e-6)
        assert (row["low"], row["high"]) == pytest.approx(binomtest(row["count"], row["of"]).proportion_ci(), abs=1e-6)


def test_the_models_own_figures_are_those_of_scikit_learn(audit):
    logits, labels = simulated(1200, 0, np.resize((3.0, 1.0), 1200) + np.resize([1, 1, -1, -1], 1200))
    sick = [CLASSES.index(name) for name in MALIGNANT["malignant"]["classes"]]
    chance, has = softmax(logits, axis=1)[1::2, sick].sum(axis=1), np.isin(labels[1::2], sick)
    [men] = (group for group in audit["cohort"] if group["name"] == "sex M")
    expected = {
        "auc": roc_auc_score(has, chance),
        "prevalence": has.mean(),
        "sensitivity": recall_score(has, chance > 0.5),
        "specificity": recall_score(~has, chance <= 0.5),
    }
    assert {key: own["mean"] for key, own in men["model"]["Malignant"].items()} == pytest.approx(expected, abs=1e-6)
    assert (men["patients"], men["sex"]) == (600, {"M": 600})


def test_the_methods_paragraph_follows_the_policy_and_cites_each_reference(audit):
    paragraph, _, *references = audit["methods_text"].splitlines()
    for words in ("each value of sex", "adaptive prediction sets", "90% coverage", "40-fold", "1,200 patients"):
        assert words in paragraph
    assert list(dict.fromkeys(re.findall(r"\[\d+]", paragraph))) == [line.split()[0] for line in references]


def test_an_aucs_interval_holds_the_true_area():
    random = torch.Generator().manual_seed(0)
    found = [
        auc_interval(1.5 + torch.randn(25, generator=random), torch.randn(200, generator=random)) for _ in range(500)
    ]
    assert 0.92 < np.mean([low < norm.cdf(1.5 / 2**0.5) < high for _, low, high in found]) < 0.98


@pytest.mark.parametrize("count", [10, 40, 400])
@pytest.mark.parametrize("shapes", [(0.3, 3), (5, 45), (0.02, 0.4)])
def test_the_interval_of_a_loss_that_is_not_0_or_1_holds_its_mean(count, shapes):
    losses = np.random.default_rng(0).beta(*shapes, (400, count))
    low, high = np.array([mean_interval(row.sum(), count, (row**2).sum()) for row in losses]).T
    assert np.mean((low <= shapes[0] / sum(shapes)) & (shapes[0] / sum(shapes) <= high)) > 0.93
    assert np.mean(high - low) < np.mean([np.diff(mean_interval(row.sum(), count)) for row in losses])


@given(st.integers(1, 60).flatmap(lambda of: st.tuples(st.integers(0, of), st.just(of))))
def test_intervals_are_exact(counts):
    assert mean_interval(*counts) == pytest.approx(tuple(binomtest(*counts).proportion_ci()))


def test_no_label_of_the_real_chest_scores_is_missed_more_than_promised():
    policy = as_policy({"task": "multilabel", "alpha": 0.1, "groups": ["sex", "view"]})
    metrics = audited(shared("data/scores/nih_chest.csv"), policy, splits=10)
    misses = [own["miss_rate"] for group in groups(metrics).values() for own in group["findings"].values()]
    assert len(misses) == 56
    assert all(own["mean"] <= 0.1 + 3 * own["error"] for own in misses if own["mean"])
    assert sum(own["status"] == "not_promised" for own in misses) == 9


def test_the_command_writes_a_page_that_stands_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table(tmp_path / "t.csv", 200, sites=("<script>alert(1)</script>", "$x_$"))
    (tmp_path / "p.yaml").write_text(json.dumps(POLICY))

    def run(options):
        with pytest.raises(SystemExit) as end:
            main(f"evaluate t.csv --out audit --splits 3 {options}".split())
        return end.value.code, *capsys.readouterr()

    for options, cause in [
        ("", "--policy or"),
        ("--policy p.yaml --by ward", "ward"),
        ("--policy p.yaml --by site=x", "--by site=x"),
    ]:
        code, _, error = run(options)
        assert (code, cause in error, (tmp_path / "audit").exists()) == (1, True, False)
    code, printed, _ = run("--policy p.yaml --by site")
    page = (tmp_path / "audit/index.html").read_text()
    assert (code, "sex F: " in printed, "<script" in page) == (0, True, False)
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert json.loads((tmp_path / "audit/metrics.json").read_text(), parse_constant=pytest.fail)["patients"] == 200
    assert (tmp_path / "audit/figures/audit-coverage.pdf").read_bytes().startswith(b"%PDF")
    assert "GAPS (yours)" in page
    assert r"site \$x\_\$ &" in (tmp_path / "audit/tables/audit-cohort.tex").read_text()
    assert "site $x_$" in set(pd.read_csv(tmp_path / "audit/tables/audit-cohort.csv")["Group"])
    assert "model_auc" in set(pd.read_csv(tmp_path / "audit/rates.csv")["measure"])
    assert run("--policy p.yaml")[0] == 0
    assert not (tmp_path / "audit/tables/audit-coverage-2.csv").exists()


@pytest.mark.parametrize("name", ["index.html", "metrics.json", "rates.csv", "methods.txt"])
def test_someone_elses_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} is not from an audit"):
        check_folder(tmp_path)
    (tmp_path / "index.html").write_text("<footer>Made by monai-conformal 0.1.0.</footer>")
    check_folder(tmp_path)
