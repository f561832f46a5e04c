"""Bring together the cases of all ranks."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import DistributedSampler

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def gather(rows: Sequence[T], ids: Sequence[str], sampler: object = None) -> tuple[list[T], list[int]]:
    """All ranks' rows, rank after rank, and the indices of those that one process would have seen, in its order.

    A `DistributedSampler` deals cases out in turn and pads the last round, so the padding is known by its place.
    However else they were shared out, a case counts once if its id is on several ranks. Every rank must call this.
    """
    if not is_distributed():
        return list(rows), list(range(len(rows)))
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, list(zip(rows, ids, strict=True)))
    dealt = [(turn, rank, row, name) for rank, own in enumerate(ranks) for turn, (row, name) in enumerate(own)]
    everything = [row for _, _, row, _ in dealt]
    order = sorted(range(len(dealt)), key=lambda index: dealt[index][:2])
    # With more rows than samples, each sample gave several cases, and places tell nothing.
    if isinstance(sampler, DistributedSampler) and len(dealt) <= sampler.total_size:
        return everything, order[: len(sampler.dataset)]  # type: ignore[arg-type]
    if not all(name for *_, name in dealt):
        warnings.warn(
            "Some cases have no id, so a case that was given to several ranks is counted twice. Give each case an "
            "`id`, or distribute the cases with a DistributedSampler.",
            stacklevel=1,
        )
    first_rank: dict[str, int] = {}
    kept = []
    for index in order:
        _, rank, _, case_id = dealt[index]
        if not case_id or first_rank.setdefault(case_id, rank) == rank:
            kept.append(index)
    return everything, kept
