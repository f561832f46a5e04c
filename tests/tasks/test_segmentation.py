"""Segmentation in Python and on tables, against brute force and by simulation."""

import json
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from scipy.special import expit, log_softmax, logsumexp, softmax

from monai_conformal import Calibration, InputError, calibrate, predict
from monai_conformal.calibration.api import calibrate_table, labelled_cases, predict_table
from monai_conformal.calibration.decision import combine, decide, suspended
from monai_conformal.calibration.promises import promises, summary
from monai_conformal.stats.risk import allowed_steps
from monai_conformal.tables.table import read_table, write_table
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.mask_inputs import evidence_columns, label_cells, label_columns
from monai_conformal.tasks.voxels import TRUE_SCORES, LogitMaps, reduced
from tests.needs import DEVICES

POLICY = {"task": "segmentation", "alpha": 0.1, "classes": ["core", "rim"]}
ACCEPT = {"accept": {"dice": 0.8, "fdr": 0.2}}


def discs(count, seed, side=16, absent=0.0):
    """A core within a rim, seen better in some cases than in others."""
    random = np.random.default_rng(seed)
    distance = np.hypot(*np.mgrid[:side, :side] - side / 2 + 0.5) / side
    radius = random.uniform(0.1, 0.3, (count, 1, 1)) * (random.random((count, 1, 1)) >= absent)
    labels = np.where(distance < radius, 1, np.where(distance < 1.6 * radius, 2, 0))
    logits = random.uniform(1.5, 6, (count, 1, 1, 1)) * np.moveaxis(np.eye(3)[labels], -1, 1)
    logits[:, 0] += 1.5
    return (logits + random.normal(size=logits.shape)).astype(np.float32), labels


def log_odds(logits, channel):
    logits = logits.astype(np.float64)
    return logits[channel] - logsumexp(np.delete(logits, channel, axis=0), axis=0)


def calibrated(count=60, seed=0, policy=POLICY, **more):
    logits, labels = discs(count, seed)
    return calibrate(policy, logits=logits, labels=labels, **more)


@given(st.integers(0, 10**6), st.integers(2, 5), st.sampled_from([0.1, 1, 10, 25]))
def test_scores_are_log_odds_against_the_rest_and_the_own_mask_is_the_argmax(seed, channels, scale):
    logits = (scale * np.random.default_rng(seed).integers(-15, 16, (channels, 3, 4)) / 10).astype(np.float32)
    maps = LogitMaps(logits, channels - 1, True)
    for place in range(channels - 1):
        scores, own = maps.structure(place)
        np.testing.assert_allclose(scores, log_odds(logits, place + 1), rtol=1e-5, atol=1e-5)
        assert (own == (logits.argmax(axis=0) == place + 1)).all()


@given(st.integers(0, 10**6), st.integers(1, 900), st.floats(-3, 3))
def test_the_ranked_scores_bound_the_missed_share_from_above_within_one_step(seed, count, threshold):
    scores = np.random.default_rng(seed).normal(size=(1, 1, count)).round(1)
    ranked = reduced(LogitMaps(scores, 1, False), [np.ones((1, count), bool)]).label[0, TRUE_SCORES]
    missed = Fraction(int((scores.astype(np.float32).astype(float) < threshold).sum()), count)
    assert 0 <= Fraction(int((ranked < threshold).sum()), 200) - missed < Fraction(1, 200)


@pytest.mark.parametrize(("count", "alpha"), [(9, 0.1), (19, 0.1), (40, 0.3), (9, 0.7)])
def test_the_threshold_is_the_largest_that_keeps_the_bound(count, alpha):
    """With 200 true voxels a case, the ranked scores are all of them."""
    scores = np.random.default_rng(count).normal(size=(count + 5, 1, 2, 200)).astype(np.float32)
    labels = np.zeros((count + 5, 2, 200), int)
    labels[:count, 0] = 1  # the other five lack the structure, and must not count as perfect
    own = calibrate({"task": "segmentation", "alpha": alpha}, logits=scores, labels=labels).pooled.structures["1"]
    true = scores[:count, 0, 0]
    keeps = [t for t in true.ravel() if Fraction(int((true < t).sum()), 200) + 1 <= Fraction(str(alpha)) * (count + 1)]
    assert (own.cases_with, own.possible_from) == (count, max(keeps))


@pytest.mark.parametrize("device", DEVICES)
def test_masks_sizes_and_intervals_equal_a_brute_force_reference(device):
    (logits, labels), (new, _) = discs(39, 0), discs(5, 1)
    calibration = calibrate(POLICY, logits=torch.tensor(logits, device=device), labels=labels, spacing=(0.5, 2.5))
    for case, decision in zip(new, predict(calibration, logits=iter(new), spacing=(0.5, 2.5)), strict=True):
        for channel, name in enumerate(POLICY["classes"], 1):
            own, told = case.argmax(axis=0) == channel, decision.structures[name]
            assert (decision.masks[name] == own).all()
            assert (decision.possible[name] == own | (log_odds(case, channel) >= told["possible_from"])).all()
            sizes = [1.25 * (each == channel).sum(axis=(1, 2)) for each in (logits.argmax(axis=1), labels)]
            margin = np.sort(abs(np.log1p(sizes[0]) - np.log1p(sizes[1])))[35]
            bounds = np.expm1(np.log1p(1.25 * own.sum()) + np.array([-margin, margin])).clip(0)
            assert (told["size"], told["unit"]) == (1.25 * own.sum(), "mm2")
            assert told["interval"] == pytest.approx(bounds)


def test_every_promise_holds_on_the_masks_in_each_group():
    logits, labels = discs(500, 0, 12, absent=0.2)
    site = np.arange(500) % 2
    logits[site == 1, 1] -= 1.5  # the model misses more of the core there
    found, random = [], np.random.default_rng(0)
    for _ in range(25):
        old, new = np.split(random.permutation(500), [300])
        policy = POLICY | ACCEPT | {"groups": ["site"]}
        calibration = calibrate(policy, logits=logits[old], labels=labels[old], attributes={"site": site[old]})
        rows = []
        for one, true in zip(
            predict(calibration, logits=logits[new], attributes={"site": site[new]}), labels[new] == 1, strict=True
        ):
            told, own = one.structures["core"], one.masks["core"]
            missed = 1 - one.possible["core"][true].mean() if true.any() else np.nan
            is_bad = 2 * (own & true).sum() < 0.8 * (own.sum() + true.sum()) if told["accepted"] else np.nan
            rows.append((missed, not told["interval"][0] <= true.sum() <= told["interval"][1], is_bad))
        found.append([np.ma.masked_invalid(rows)[site[new] == value].mean(axis=0).filled(0) for value in (0, 1)])
    mean, error = np.mean(found, axis=0), np.std(found, axis=0) / 5
    assert (mean <= [0.1, 0.1, 0.2] + 3 * error).all()
    assert (mean > 0.05).all()


@pytest.mark.parametrize("losses", [lambda r, n: r.random(n) < 0.1001, lambda r, n: r.beta(0.5, 4.49, n)])
def test_with_confidence_a_risk_above_the_rate_rarely_passes(losses):
    random, allowed = np.random.default_rng(0), allowed_steps(150, 200, 0.1, 0.9)
    assert 0.04 < allowed / 200 / 150 < 0.1
    assert (np.ceil(200 * losses(random, (2000, 150))).sum(axis=1) <= allowed).mean() <= 0.1
    assert (allowed_steps(21, 200, 0.1, 0.9), allowed_steps(8, 200, 0.1)) == (None, None)
    assert allowed_steps(22, 200, 0.1, 0.9) >= 0


def test_without_grounds_there_is_no_possible_mask_interval_or_acceptance():
    policy = POLICY | ACCEPT | {"groups": ["sex"], "findings": {"core": {"miss_rate": 0.2}}}
    calibration, (new, _) = calibrated(85, policy=policy, attributes={"sex": ["F"] * 80 + ["M"] * 5}), discs(4, 1)
    new[2, 0, 0, 0], new[3, 0, 0, 0] = np.nan, np.inf
    good, small, *broken = predict(calibration, logits=new, attributes={"sex": ["F", "M", "F", "F"]})
    assert good.possible["core"].sum() >= good.masks["core"].sum() > 0
    for one in (small, suspended(calibration, good), *broken):
        assert dict(one.possible) == {"core": None, "rim": None}
        assert [(told["interval"], told["accepted"]) for told in one.structures.values()] == [(None, False)] * 2
        assert [line.code for line in calibration.task.observations(one).lines] == ["no_size"] * 2
    assert small.masks["core"].any()
    for one in broken:
        assert (one.confidence, one.masks["core"], one.structures["core"]["size"]) == ("non_diagnostic", None, None)
        json.dumps(one.record(), allow_nan=False)


def test_a_structure_with_too_few_cases_has_no_possible_mask_and_the_others_keep_theirs():
    logits, labels = discs(40, 0)
    labels[8:][labels[8:] == 1] = 0
    calibration = calibrate(POLICY, logits=logits, labels=labels)
    [one] = predict(calibration, logits=logits[:1])
    assert (one.possible["core"] is None, one.possible["rim"] is None) == (True, False)
    assert [note.code for note in one.notes] == ["no_possible_mask"]
    assert "needs 1 more with it" in summary(calibration)
    assert [note.fields["structures"] for note in promises(calibration, one)[:2]] == ["Each structure", "Rim"]


def test_what_the_own_mask_shows_is_not_ruled_out_and_an_empty_mask_is_not_accepted():
    logits, labels = discs(200, 0, absent=0.3)
    logits[:, 1:][np.repeat(~labels.any(axis=(1, 2))[:, None], 2, axis=1)] -= 9
    findings = {"core": {"miss_rate": 0.1}, "lesion": {"classes": ["core", "rim"], "miss_rate": 0.1}}
    calibration = calibrate(POLICY | ACCEPT | {"findings": findings}, logits=logits, labels=labels)
    new = np.tile(np.array([0, -9, -9.0])[:, None, None], (2, 1, 16, 16))
    new[1, 1, 0, 0] = 0.01
    empty, faint = predict(calibration, logits=new)
    assert calibration.pooled.findings["core"].rule_out_below > 0.01
    assert (set(empty.findings.values()), empty.confidence) == ({"ruled_out"}, "highly_confident")
    assert set(faint.findings.values()) == {"undetermined"}
    assert not any(told["accepted"] for told in empty.structures.values())
    assert combine(calibration, [empty, faint]).findings == faint.findings


def rare(count, absent):
    logits, labels = discs(count, 0, absent=absent)
    logits[:, 1:][np.repeat(~labels.any(axis=(1, 2))[:, None], 2, axis=1)] -= 19
    return logits, labels


def test_cases_rightly_left_empty_do_not_shrink_the_intervals_of_a_rare_structure():
    logits, labels = rare(400, 0.93)
    has_it = labels.any(axis=(1, 2))

    def margin(rows):
        return calibrate(POLICY, logits=logits[rows], labels=labels[rows]).pooled.structures["core"].margin

    assert margin(slice(None)) == margin(has_it) > 0.1
    errors = abs(np.log1p((logits.argmax(axis=1) == 1).sum(axis=(1, 2))) - np.log1p((labels == 1).sum(axis=(1, 2))))
    assert margin(slice(60)) == pytest.approx(errors[:60].max())  # fewer than 9 of these have it
    unseen = calibrate(POLICY, logits=logits[~has_it], labels=labels[~has_it])
    assert predict(unseen, logits=logits[has_it])[0].structures["core"]["interval"] is None
    assert "NOT promised: no case has it" in summary(unseen)


def test_an_empty_mask_that_nothing_rules_out_is_not_highly_confident():
    (_, labels), calibration = discs(1, 0), calibrated(100, policy=POLICY | ACCEPT)
    both = 10 * np.moveaxis(np.eye(3)[labels[0]], -1, 0)
    whole, partial = predict(calibration, logits=[both, both - np.array([0, 0, 30])[:, None, None]])
    assert [told["accepted"] for told in partial.structures.values()] == [True, False]
    assert (whole.confidence, partial.confidence) == ("highly_confident", "cautionary")


def test_a_structure_is_not_ruled_out_while_one_within_it_is_shown():
    logits, labels = rare(100, 0.3)
    classes = [{"name": "kidney", "values": [1, 2]}, {"name": "tumour", "values": [1]}]
    policy = POLICY | {"classes": classes, "findings": {"kidney": {"miss_rate": 0.1}}}
    calibration = calibrate(policy, logits=logits[:, :0:-1] - logits[:, :1], labels=labels)
    new = np.full((2, 2, 16, 16), -9.0)
    new[1, 1, 4:8, 4:8] = 9
    assert [one.findings["kidney"] for one in predict(calibration, logits=new)] == ["ruled_out", "undetermined"]


def test_spacings_and_ids_from_generators_stay_with_their_cases():
    calibration, ([case], _) = calibrated(spacing=(1, 1)), discs(1, 1)
    decisions = predict(calibration, logits=[case] * 3, spacing=iter([None, (1, 1), (2, 3)]), ids=iter("abc"))
    count = (case.argmax(axis=0) == 1).sum()
    assert {one.id: one.structures["core"]["size"] for one in decisions} == {"a": None, "b": count, "c": 6 * count}


def test_cases_in_other_forms_give_the_same_calibration():
    logits, labels = discs(30, 0)
    one_hot, expected = np.moveaxis(np.eye(3)[labels], -1, 1), calibrated(30).pooled.structures
    values = {"classes": ["Background", {"name": "core", "values": 7}, {"name": "rim", "values": [2, 3]}]}
    for policy, scores, truth in (
        (POLICY, {"logits": (torch.tensor(one) for one in logits)}, (one[None].astype(float) for one in labels)),
        (POLICY, {"logits": log_softmax(logits, axis=1)}, one_hot),
        (POLICY, {"probabilities": softmax(logits, axis=1)}, one_hot[:, 1:]),
        (POLICY | values, {"logits": logits.astype(np.float64)}, np.array([0, 7, 3])[labels]),
    ):
        for name, own in calibrate(policy, **scores, labels=truth).pooled.structures.items():
            assert own.model_dump() == pytest.approx(expected[name].model_dump(), abs=1e-4)
    bare, odds = {"task": "segmentation", "alpha": 0.1}, logits[:, 1:2] - logits[:, :1]
    alike = [
        calibrate(bare, logits=logits[:, :2], labels=labels == 1),
        calibrate(bare, logits=odds, labels=255 * (labels == 1).astype(np.uint8)),
        calibrate(bare, probabilities=expit(odds.astype(float)), labels=labels == 1),
    ]
    assert np.ptp([one.pooled.structures["1"].possible_from for one in alike]) < 1e-5


def test_a_meta_tensor_tells_its_spacing_and_a_case_without_one_gets_masks_but_no_size():
    logits, labels = (np.repeat(each[..., None], 2, axis=-1) for each in discs(20, 0))
    affine = torch.diag(torch.tensor([-2.0, 2, 5, 1]))
    cases = [MetaTensor(one, affine, {"original_affine": affine}) for one in logits]
    calibration = calibrate(POLICY, logits=cases, labels=labels)
    told, untold = predict(calibration, logits=[cases[0], logits[0]])
    assert told.structures["core"]["size"] == pytest.approx(0.02 * told.masks["core"].sum())
    assert (told.structures["core"]["unit"], untold.structures["core"]["size"]) == ("mL", None)
    assert [note.code for note in untold.notes] == ["no_spacing"]
    assert (untold.possible["core"] == told.possible["core"]).all()


def test_memory_does_not_grow_with_the_volumes_seen():
    (case,), (label,) = discs(1, 0, 256)

    def peak(count):
        tracemalloc.start()
        calibrate(POLICY, logits=(case.copy() for _ in range(count)), labels=(label.copy() for _ in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40) - peak(10) < case.nbytes


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_a_table_gives_what_the_arrays_give_and_tells_the_growth(tmp_path, ending):
    (logits, labels), path, classes = discs(60, 0, absent=0.2), tmp_path / f"scores.{ending}", POLICY["classes"]
    rows = [
        reduced(LogitMaps(case, 2, True, (1, 3)), [label == 1, label == 2])
        for case, label in zip(logits, labels, strict=True)
    ]
    cells = [[n, n, *one.evidence, *label_cells(one.label)] for n, one in enumerate(rows)]
    write_table(path, ["id", "patient_id", *evidence_columns(classes), *label_columns(classes)], cells)
    policy = as_policy(POLICY | ACCEPT)
    calibrate_table(path, policy).save(tmp_path / "c.json")
    calibration = Calibration.load(tmp_path / "c.json")
    assert calibration.pooled == calibrate(policy, logits=logits, labels=labels, spacing=(1, 3)).pooled
    write_table(moved := path.with_stem("moved"), read_table(path).columns[::-1], [row[::-1] for row in cells])
    assert calibrate_table(moved, policy).classes == ("core", "rim")
    assert calibrate_table(moved, policy).pooled == calibration.pooled
    decisions = predict(calibration, logits=logits, spacing=[(1, 3)] * 60)
    assert list(predict_table(path, calibration)) == list(decisions)
    task, cases, truth = labelled_cases(read_table(path), policy)
    assert torch.equal(task.truth(["|".join(parts) for parts in task.labels(truth)], str).label, truth.label)
    growth = task.structure_figures(decide(calibration, cases).results, truth)["growth"][:, 1].numpy()
    real = np.array([one.possible["rim"].sum() / (one.masks["rim"].sum() or np.nan) for one in decisions])
    assert np.nanmean(growth) == pytest.approx(np.nanmean(real), rel=0.03)
    for column, message in ((4, "row 2: voxels_core is '1,157'"), (10, "row 2: the columns true_voxels_core")):
        first = [*cells[0][:column], "1,157", *cells[0][column + 1 :]]
        write_table(path, read_table(path).columns, [first])
        with pytest.raises(InputError, match=message):
            calibrate_table(path, policy)
    cells[3][-1] = cells[3][-1][:50] or "1"
    write_table(path, read_table(path).columns, cells)
    with pytest.raises(InputError, match=r"row 5: the columns true_voxels_rim"):
        calibrate_table(path, policy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"labels": y[:-1]}, "labels end after 11 cases"),
        (lambda x, y: {"logits": x[:-1]}, "scores end after 11 cases"),
        (lambda x, y: {"labels": y * 2}, "label of case 0 holds 4"),
        (lambda x, y: {"labels": y / 2}, "holds 0.5"),
        (lambda x, y: {"labels": y[:, 1:]}, r"has the shape \(15, 16\)"),
        (lambda x, y: {"logits": x[:, :1]}, "Give 2 channels first"),
        (lambda x, y: {"logits": x[:, 0]}, "without a batch dimension"),
        (lambda x, y: {"logits": softmax(x, axis=1)}, "Give them as `probabilities`"),
        (lambda x, y: {"logits": None, "probabilities": x}, "not the probabilities of a softmax"),
        (lambda x, y: {"logits": np.where(np.arange(12)[:, None, None, None] == 3, np.nan, x)}, "case 3: a score is"),
        (lambda x, y: {"logits": [], "labels": []}, "no cases"),
        (lambda x, y: {"classes": ["core", "edge"]}, "Correct the policy's classes"),
        (lambda x, y: {"logits": np.moveaxis(np.eye(3, dtype=int)[y], -1, 1)}, "logits are expected"),
        (lambda x, y: {"spacing": [(1, 1)] * 13}, "more entries than there are cases"),
        (lambda x, y: {"spacing": (1, 0)}, "2 lengths in mm"),
        (lambda x, y: {"policy": POLICY | {"unit": "ml"}}, "no size in mL is known"),
        (lambda x, y: {"policy": POLICY | {"findings": {"cyst": {"miss_rate": 0.1}}}}, "Give the finding `classes`"),
        (lambda x, y: {"policy": POLICY | ACCEPT | {"confidence": 0.9}}, "accept can't be guaranteed"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    logits, labels = discs(12, 0)
    with pytest.raises(InputError, match=message):
        calibrate(**{"policy": POLICY, "logits": logits, "labels": labels} | change(logits, labels))


def test_predict_refuses_cases_that_do_not_fit_the_calibration():
    calibration, (new, _) = calibrated(policy=POLICY | {"groups": ["sex"]}, attributes={"sex": ["F"] * 60}), discs(2, 1)
    for given_cases, message in (
        ({"logits": new[:, 1:]}, "Give 3 channels first"),
        ({"classes": ["rim", "core"]}, "Give the calibration's"),
        ({"attributes": {"sex": ["F"]}}, "attributes end after 1"),
        ({"attributes": {"sex": ["F"] * 3}}, "each of the 2 cases"),
        ({"attributes": None}, "sex"),
        ({"ids": ["a"]}, "each of the 2 cases"),
    ):
        with pytest.raises(InputError, match=message):
            predict(calibration, **{"logits": new, "attributes": {"sex": ["F", "F"]}} | given_cases)


@pytest.mark.parametrize(
    ("count", "dice", "remedy"),
    [(15, 0.1, "has 15 of the 20 cases"), (40, 0.999, "lower `accept.dice`"), (40, 0.1, "")],
)
def test_the_summary_says_what_would_get_masks_accepted(count, dice, remedy):
    text = summary(calibrated(count, policy=POLICY | {"accept": {"dice": dice, "fdr": 0.2}}))
    assert remedy in text
    assert ("is accepted:" in text) == bool(remedy)
