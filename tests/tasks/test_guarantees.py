"""What every task must keep. A new task adds a line to `SIMULATIONS`, and is then held to all of this."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_conformal.calibration.calibration import Calibration
from monai_conformal.calibration.cases import ScoredCases
from monai_conformal.calibration.decision import combine, decide, suspended
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.promises import promises, summary
from monai_conformal.tasks import TASKS, as_policy
from monai_conformal.tasks.records import Arrays
from monai_conformal.tasks.registry import bare_task
from tests.needs import DEVICES
from tests.scores import CLASSES, MALIGNANT, simulated

REPEATS = 300


def one_class(count, seed):
    return simulated(count, seed, skill=1.5)


def several_labels(count, seed):
    random = np.random.default_rng(seed)
    labels = random.random((count, 4)) < [0.3, 0.5, 0.6, 0.4]
    return 30 * (random.normal(size=labels.shape) + labels), labels


def measurements(count, seed):
    random = np.random.default_rng(seed)
    estimates, sigmas = random.normal(100, 15, count), random.uniform(5, 15, count)
    return np.stack([estimates, sigmas], axis=1), random.normal(estimates, sigmas)


def lesions(count, seed):
    """Strips of 24 pixels, of which two in three have a lesion. How well the model sees it varies from case to case."""
    random = np.random.default_rng(seed)
    labels = np.arange(24) < random.integers(-8, 20, (count, 1, 1))
    logits = random.uniform(0, 3, (count, 1, 1)) * (2 * labels - 1) + random.normal(-2, 1.2, labels.shape)
    return logits[:, None], labels


LESION = {
    "classes": ["lesion"],
    "findings": {"lesion": {"miss_rate": 0.1, "false_alarm_rate": 0.1}},
}
HIGH = {"high": {"above": 105, "miss_rate": 0.1, "false_alarm_rate": 0.1}}
# Per task: its own keys of the policy, and what draws outputs and labels.
SIMULATIONS = {
    "multiclass": ({"findings": MALIGNANT}, one_class),
    "ordinal": ({"findings": MALIGNANT}, one_class),
    "multilabel": ({}, several_labels),
    "regression": ({"unit": "mm", "outputs": ["pred", "sigma"], "findings": HIGH}, measurements),
    "segmentation": (LESION, lesions),
}


@pytest.fixture(params=SIMULATIONS)
def name(request):
    return request.param


def test_every_task_is_simulated_but_the_one_that_promises_nothing():
    assert TASKS.keys() - SIMULATIONS.keys() == {"drafting"}
    assert bare_task("drafting", ()).promises(None) == []


def drawn(name, per_group, seed, groups=REPEATS, device="cpu", **policy):
    """Every repeat is a group of its own, so one calibration holds hundreds."""
    keys, draw = SIMULATIONS[name]
    outputs, labels = draw(groups * per_group, seed)
    rules = as_policy({"task": name, "alpha": 0.1, "groups": ["repeat"]} | keys | policy)
    given = Arrays(torch.tensor(outputs, device=device), None, rules.class_names or CLASSES)
    task, evidence, truth = TASKS[name].of_arrays(rules, given, labels)
    ids = [f"{seed}-{n}" for n in range(len(evidence))]
    cases = ScoredCases(evidence, attributes={"repeat": np.repeat(range(groups), per_group)}, ids=ids, patient_ids=ids)
    return task, replace(cases, evidence=evidence.to(device)), truth.to(device)


def mean_losses(calibration, cases, truth):
    """Each promise, with its mean loss in every repeat."""
    task = calibration.task
    losses = task.each_loss(decide(calibration, cases).results, truth)
    for promise in task.promises(calibration.pooled):
        loss = losses[promise.loss]
        assert ((loss >= 0) & (loss <= 1) | loss.isnan()).all()
        yield promise, loss.reshape(REPEATS, -1).nanmean(dim=1).cpu().numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_each_promised_loss_keeps_to_its_rate_and_is_not_zero(name, device):
    calibration = fit(*drawn(name, 79, 1, device=device))
    for promise, means in mean_losses(calibration, *drawn(name, 60, 2, device=device)[1:]):
        assert 0 < means.mean() <= promise.rate + 3 * means.std() / np.sqrt(REPEATS), promise


@pytest.mark.parametrize("name", [name for name in SIMULATIONS if name != "segmentation"])  # which has a quicker test
def test_with_confidence_nine_calibrations_in_ten_keep_each_promise(name):
    calibration = fit(*drawn(name, 120, 1, confidence=0.9))
    for promise, means in mean_losses(calibration, *drawn(name, 1000, 2)[1:]):
        assert (means > promise.rate).mean() <= 0.1 + 3 * np.sqrt(0.09 / REPEATS), promise


def test_the_most_cautious_thresholds_err_only_where_every_part_does(name):
    calibration, (_, cases, truth) = fit(*drawn(name, 80, 1, groups=3)), drawn(name, 300, 2, groups=1)
    task, everyone = calibration.task, torch.zeros(300, dtype=torch.long)

    def promised_losses(thresholds):
        losses = task.each_loss(task.decide(cases.evidence, cases.ids, [thresholds], everyone), truth)
        return torch.cat([losses[one.loss].nan_to_num() for one in task.promises(None)])

    cautious = promised_losses(task.most_cautious(calibration.groups))
    assert all((cautious <= promised_losses(part)).all() for part in calibration.groups)
    assert not promised_losses(None).any()


def test_one_case_has_the_losses_of_its_row_and_a_study_or_an_alarm_only_lowers_them(name):
    calibration, (_, cases, truth) = fit(*drawn(name, 200, 1, groups=1)), drawn(name, 40, 2, groups=1)
    task, decisions = calibration.task, decide(calibration, cases)
    batch, promised = task.each_loss(decisions.results, truth), {one.loss for one in task.promises(None)}
    for row, (decision, label) in enumerate(zip(decisions, task.labels(truth), strict=True)):
        own = task.case_losses(decision, label)
        assert own == {loss: float(column[row]) for loss, column in batch.items() if not column[row].isnan()}
        for safer in (combine(calibration, [decision, decisions[row - 1]]), suspended(calibration, decision)):
            assert all(loss <= own[key] for key, loss in task.case_losses(safer, label).items() if key in promised)


def test_a_calibration_is_stored_whole_and_put_in_words(name, tmp_path):
    calibration, cases = fit(*drawn(name, 200, 1, groups=1)), drawn(name, 20, 2, groups=1)[1]
    calibration.save(tmp_path / "c.json")
    loaded = Calibration.load(tmp_path / "c.json")
    assert (loaded.id, list(decide(loaded, cases))) == (calibration.id, list(decide(calibration, cases)))
    assert summary(loaded).count(" promised (") >= len(loaded.task.promises(None))
    for decision in decide(loaded, cases):
        said = pickle.loads(pickle.dumps(promises(loaded, decision)))
        assert [note.code for note in said[-2:]] == ["calibrated_on", "per_patient"]
        assert {one.name: one.state for one in loaded.task.observations(decision).findings} == decision.findings


@pytest.mark.parametrize("name", ["multiclass", "ordinal"])
def test_with_per_class_every_class_is_covered(name):
    calibration, (_, cases, truth) = fit(*drawn(name, 160, 1, per_class=True)), drawn(name, 80, 2)
    for losses in calibration.task.class_losses(decide(calibration, cases).results, truth).values():
        means = losses.reshape(REPEATS, -1).nanmean(dim=1).numpy()
        assert 0.02 < means.mean() <= 0.1 + 3 * means.std() / np.sqrt(REPEATS)
