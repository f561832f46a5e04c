"""Row-wise work on large arrays of scores. On the CPU, most of it is several times faster in NumPy than in torch."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = Any  # NumPy's or torch's

_VALUES_PER_BLOCK = 2**18
_FEW_COLUMNS, _FEW_ROWS, _FEW_VALUES = 8, 256, 4096


def in_blocks(work: Callable[..., Tensor], scores: Tensor, *per_row: Tensor) -> Tensor:
    """`work` on a few rows at a time, so that what it makes along the way stays in the processor's cache."""
    rows = max(1, (_VALUES_PER_BLOCK if scores.is_cpu else 64 * _VALUES_PER_BLOCK) // scores.shape[1])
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


def as_arrays(*tensors: Tensor) -> tuple[ModuleType, list[Array]]:
    """The library that is faster on their device, and the same values as its arrays."""
    return (np, [one.numpy() for one in tensors]) if tensors[0].is_cpu else (torch, list(tensors))


def as_tensor(values: Array) -> Tensor:
    """An array from `as_arrays` as a tensor again, in row-major order."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))


def _is_narrow(scores: Array) -> bool:
    """NumPy pays for each row that it works along, so many short rows are better taken a column at a time."""
    return bool(scores.shape[1] <= _FEW_COLUMNS and scores.shape[0] > _FEW_ROWS)


def by_columns(scores: Array) -> Array:
    return np.asfortranarray(scores) if isinstance(scores, np.ndarray) and _is_narrow(scores) else scores


def highest(scores: Tensor) -> Tensor:
    """(rows, 1)."""
    if scores.is_cpu and _is_narrow(scores):
        return torch.from_numpy(by_columns(scores.numpy()).max(axis=1, keepdims=True))
    return scores.amax(dim=1, keepdim=True)


def ascending(scores: Array) -> Array:
    if isinstance(scores, Tensor):
        return torch.from_numpy(np.sort(scores.numpy(), axis=1)) if scores.is_cpu else scores.sort(dim=1).values
    if not _is_narrow(scores):
        return np.sort(scores, axis=1)
    ordered = scores.copy(order="F")
    for turn in range(ordered.shape[1]):  # odd-even transposition sort
        left, right = ordered[:, turn % 2 : -1 : 2], ordered[:, turn % 2 + 1 :: 2]
        left[:], right[:] = np.minimum(left, right), np.maximum(left, right)
    return ordered


def masses_up_to(ordered: Array, share: Array) -> tuple[Array, Array]:
    """For ascending logits: the mass before each class with a `share` of its own, and (rows, 1) the whole mass."""
    if isinstance(ordered, np.ndarray) and ordered.size > _FEW_VALUES and not _is_narrow(ordered):  # torch is faster
        before, whole = masses_up_to(torch.from_numpy(ordered), torch.from_numpy(share))
        return before.numpy(), whole.numpy()
    mass = exp_below(ordered, ordered[:, -1:])
    sums = _running_sums(mass)
    mass *= share
    later = mass[:, 1:]
    later += sums[:, :-1]
    return mass, sums[:, -1:]


def _running_sums(values: Array) -> Array:
    if isinstance(values, Tensor) or not _is_narrow(values):
        return values.cumsum(1)
    sums = values.copy(order="F")
    for column in range(1, sums.shape[1]):
        sums[:, column] += sums[:, column - 1]
    return sums


def first_chosen(ordered: Array, chosen: Array) -> Array:
    """(rows, 1): the lowest of each ascending row's chosen values. The last one must be chosen."""
    if isinstance(ordered, Tensor):
        return ordered.where(chosen, ordered[:, -1:]).amin(dim=1, keepdim=True)
    if _is_narrow(ordered):
        return np.where(chosen, ordered, ordered[:, -1:]).min(axis=1, keepdims=True)
    return ordered[np.arange(len(ordered)), chosen.argmax(axis=1), None]


def kth(values: Tensor, k: int) -> float:
    """The k-th smallest, counted from 1."""
    return float(np.partition(values.numpy(), k - 1)[k - 1] if values.is_cpu else values.kthvalue(k).values)


def copied(scores: Tensor) -> Tensor:
    return torch.from_numpy(scores.numpy().copy()) if scores.is_cpu else scores.clone()


def weighted_means(values: Tensor, weights: Tensor) -> Tensor:
    if not values.is_cpu:
        return (values * weights).sum(dim=1) / weights.sum(dim=1)
    array = weights.numpy()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.einsum("ij,ij->i", values.numpy(), array) / np.einsum("ij->i", array))


def exp_below(scores: Array, top: Array) -> Array:
    """exp(scores - top), in float64. NumPy's has no vector code for that below AVX-512."""
    if isinstance(scores, Tensor):
        return scores.to(torch.float64, copy=True).sub_(top.double()).exp_()
    below = scores.astype(np.float64)
    below -= top.astype(np.float64)
    torch.from_numpy(below).exp_()
    return below
