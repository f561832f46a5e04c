"""Row-wise work on large arrays of scores. On the CPU, most of it is several times faster in NumPy than in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_VALUES_PER_BLOCK = 2**16


def in_blocks(work: Callable[..., Tensor], scores: Tensor, *per_row: Tensor) -> Tensor:
    """`work` on a few rows at a time, so that what it makes along the way stays in the processor's cache."""
    rows = max(1, (_VALUES_PER_BLOCK if scores.is_cpu else 256 * _VALUES_PER_BLOCK) // scores.shape[1])
    if scores.shape[0] <= rows:
        return work(scores, *per_row)
    blocks = zip(*(each.split(rows) for each in (scores, *per_row)), strict=True)
    return torch.cat([work(*block) for block in blocks])


def distinct_rows(columns: Sequence[NDArray[Any]]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Of columns of small whole numbers from 0: one row of each kind, and each row's place among those."""
    keys, bound = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        if (values := int(column.max()) + 1) == 1:
            continue
        if bound * values >= 2**63:
            keys, bound = np.unique(keys, return_inverse=True)[1], len(keys)
        keys, bound = keys * values + column, bound * values
    kinds = (np.cumsum(np.bincount(keys) > 0) - 1)[keys] if bound <= 2**20 else np.unique(keys, return_inverse=True)[1]
    examples = np.empty(kinds.max() + 1, np.intp)
    examples[kinds] = np.arange(len(kinds))
    return examples, kinds


def ascending(scores: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(scores.numpy(), axis=1)) if scores.is_cpu else scores.sort(dim=1).values


def copied(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().copy()) if scores.is_cpu else scores.clone()


def at_least(scores: Tensor, least: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy() >= least.numpy()) if scores.is_cpu else scores >= least


def weighted_means(values: Tensor, weights: Tensor) -> Tensor:
    if not values.is_cpu:
        return (values * weights).sum(dim=1) / weights.sum(dim=1)
    array = weights.numpy()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.einsum("ij,ij->i", values.numpy(), array) / np.einsum("ij->i", array))


def exp_below(scores: Tensor, top: Tensor) -> Tensor:
    """exp(scores - top), in float64. NumPy's has no vector code for that below AVX-512."""
    return scores.to(torch.float64, copy=True).sub_(top.double()).exp_()
