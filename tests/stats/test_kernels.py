"""The layouts and libraries that the kernels choose between give the same sets."""

import numpy as np
import pytest
import torch

from monai_conformal.stats import kernels, sets


@pytest.mark.parametrize("classes", [2, 3, 4, 8, 9, 114])
def test_many_rows_single_rows_and_the_way_of_a_gpu_agree(classes, monkeypatch):
    rng = np.random.default_rng(classes)
    logits = torch.from_numpy(rng.normal(size=(400, classes)).round(1)).float()
    logits[::7, 0] = -torch.inf
    u = torch.from_numpy(rng.choice([0, 0.3, 1], 400))
    thresholds = torch.from_numpy(np.stack([np.zeros(400), np.log(rng.random(400))], axis=1))
    rule = sets.SetRule("aps")
    together = sets.prediction_sets(rule, logits, thresholds, u)
    assert together.is_contiguous()
    assert 1 < together.sum(dim=1).float().mean() < classes
    singly = [
        sets.prediction_sets(rule, *row) for row in zip(*(x.split(1) for x in (logits, thresholds, u)), strict=True)
    ]
    assert torch.equal(together, torch.cat(singly))
    monkeypatch.setattr(sets, "as_arrays", lambda *tensors: (torch, list(tensors)))
    assert torch.equal(together, sets.prediction_sets(rule, logits, thresholds, u))


@pytest.mark.parametrize("width", [3, 100])
def test_rows_are_of_one_kind_exactly_if_they_are_equal(width):
    rng = np.random.default_rng(0)
    rows = rng.integers(50, size=(40, width))[rng.integers(40, size=500)]
    rows[::2, 0] += 1
    examples, kinds = kernels.distinct_rows(list(rows.T))
    assert np.array_equal(rows[examples][kinds], rows)
    assert len(examples) == len(np.unique(rows, axis=0))
