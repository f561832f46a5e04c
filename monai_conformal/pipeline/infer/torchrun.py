"""Share work between the processes that `torchrun` started. Alone, a process does it all.

The first process reads the headers, hands out the work and writes, so only it needs the labels, the key and `--out`.
Nothing is padded, so no case is doubled. A machine's processes take its GPUs in turn, unless `--device` names one.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_conformal.errors import InputError
from monai_conformal.metrics.distributed import is_distributed

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_TIMEOUT = timedelta(days=7)  # the others wait while the first reads a whole archive's headers


@contextmanager
def joined() -> Iterator[None]:
    """Only Python objects are exchanged, so gloo serves GPUs too."""
    if is_distributed() or not (dist.is_available() and dist.is_torchelastic_launched()):
        yield
        return
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()


def own_device(device: str | None) -> str | None:
    """A machine's processes take its GPUs in turn, unless one is named."""
    if is_distributed() and device in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return device


@contextmanager
def leading() -> Iterator[None]:
    """For the first process. However the block ends, bad input included, the others are let go."""
    try:
        yield
    except InputError:
        _dismiss()
        raise
    _dismiss()


def shared(work: Callable[[list[_Item]], Iterable[_Result]], items: list[_Item], per_turn: int) -> Iterator[_Result]:
    """For the first process: `work(items)`, with the others in `follow`. Nothing is padded, so none is done twice."""
    if not is_distributed():
        yield from work(items)
        return
    size, rest = dist.get_world_size(), iter(items)
    while turn := list(islice(rest, size * per_turn)):
        results = _exchange(work, _scatter([turn[rank::size] for rank in range(size)]))
        for rank, result in enumerate(results):
            if isinstance(result, InputError):
                raise InputError(f"Process {rank}: {result}") if rank else result
        yield from (results[index % size][index // size] for index in range(len(turn)))


def follow(work: Callable[[list[Any]], Iterable[object]]) -> None:
    """For the other processes: do what `shared` hands out, until the first has left `leading`."""
    while (items := _scatter(None)) is not None:
        _exchange(work, items)


def _dismiss() -> None:
    if is_distributed():
        _scatter([None] * dist.get_world_size())


def _scatter(shares: list[Any] | None) -> Any:
    own: list[Any] = [None]
    dist.scatter_object_list(own, shares, src=0)
    return own[0]


def _exchange(work: Callable[[list[Any]], Iterable[object]], items: list[Any]) -> list[Any]:
    try:
        own: object = list(work(items))
    except InputError as error:
        own = InputError(str(error))
    results: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(own, results if dist.get_rank() == 0 else None, dst=0)
    return results
