"""Read files ahead in worker processes. Threads would queue for the interpreter, since pydicom is pure Python."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from monai_conformal.errors import InputError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_BY_DEFAULT = 16


def default_workers(device: torch.device) -> int:
    """None on the CPU, where the network needs every core."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(0, min(cores - 1, _MOST_BY_DEFAULT))


def in_workers(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    workers: int,
    per_task: int,
    pack: Callable[[list[_Result]], list[_Result]] = list,
    pin: bool = False,
) -> Iterator[_Result]:
    """`map`, in order. A worker does `per_task` items at a time, and hands them over as `pack` leaves them."""
    if not (workers := min(workers, len(items) // per_task)):
        yield from map(work, items)
        return
    dataset: Any = items
    task = partial(_task, work, pack)
    given: set[str] = set()
    for results, messages in _surviving(
        DataLoader(dataset, per_task, num_workers=workers, collate_fn=task, pin_memory=pin)
    ):
        for message in messages:
            if str(message) not in given:
                given.add(str(message))
                warnings.warn(message, stacklevel=1)
        yield from results


def _surviving(tasks: Iterable[_Result]) -> Iterator[_Result]:
    try:
        yield from tasks
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].rstrip(".")
        raise InputError(f"A worker failed: {cause}. Give it more shared memory, or use --workers 0.") from error


def _task(work: Callable[[Any], Any], pack: Callable[[list[Any]], Any], items: Iterable[Any]) -> tuple[Any, list[Any]]:
    """Warnings go to the main process, which has the terminal and gives each once."""
    with warnings.catch_warnings(record=True) as caught:
        return pack([work(item) for item in items]), [one.message for one in caught]
