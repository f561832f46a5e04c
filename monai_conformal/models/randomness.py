"""Refuse a model that scores one image differently from run to run: a case could be ruled out by trying again."""

import pickle
import random
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, OneOf, RandomizableTrait, RandomOrder, SomeOf
from monai.utils import CommonKeys

from monai_conformal.errors import InputError

_REPEATS = 12  # of code that may keep a generator of its own
_REPEATS_IF_DRAWING = 64  # of code that was seen to draw from a global generator
_TRIAL_SHAPES = [(1, 24, 20), (3, 24, 20), (1, 24, 20, 16)]
_WRAPPERS = ("Lambda", "TorchVision", "TorchIO", "CuCIM")  # MONAI's transforms that run other code


class RandomModelError(InputError):
    """It concerns the model, and not the case on which it showed. Its argument names the part that is random."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is random, so one image would get different decisions from run to run. Take the "
            "randomness out of the bundle's inference config or code, then score and calibrate again."
        )


def check_transforms(
    transform: Any, key: Hashable = CommonKeys.IMAGE, unused: Collection[Hashable] = (CommonKeys.LABEL,)
) -> None:
    """Refuse random steps before there is a case. Those that only touch the `unused` keys do not count."""
    for step in _active_steps(transform):
        keys = getattr(step, "keys", None)
        keys = [one for one in keys if one not in unused] if isinstance(keys, tuple) else [key]
        if keys and not _is_fixed(step) and (_is_set_to_vary(step) or _varies_on_trial(step, keys)):
            raise RandomModelError(f"The preprocessing's step {getattr(step, '__name__', type(step).__name__)}")


def may_vary(transform: Any) -> bool:
    """Whether it has a step that only a run on a real case can clear."""
    return not all(map(_is_fixed, _active_steps(transform)))


def check_repeatable(run: Callable[[], Any], part: str, has_own_code: bool = True) -> None:
    """Refuse if `run` gives other tensors on another call."""
    if _varies(run, _REPEATS if has_own_code else 1):
        raise RandomModelError(part)


def _active_steps(transform: Any) -> Iterator[Any]:
    if isinstance(transform, RandomizableTrait) and getattr(transform, "prob", 1) == 0:
        return
    yield transform
    if isinstance(transform, Compose):
        weights = getattr(transform, "weights", None) or [1] * len(transform.transforms)
        for step, weight in zip(transform.transforms, weights, strict=True):
            yield from _active_steps(step) if weight else ()


def _is_fixed(step: Any) -> bool:
    kind = type(step)
    is_known = kind.__module__.partition(".")[0] in ("monai", "monai_conformal")
    is_plain = not isinstance(step, RandomizableTrait) and not kind.__name__.startswith(_WRAPPERS)
    return kind is Compose or (is_known and is_plain)


def _is_set_to_vary(step: Any) -> bool:
    """A trial would miss a rare step, or a crop that is larger than the trial's image."""
    if isinstance(step, OneOf):
        return sum(map(bool, step.weights)) > 1
    if isinstance(step, SomeOf) and step.min_num_transforms != step.max_num_transforms:
        return True
    if isinstance(step, RandomOrder | SomeOf):
        return len(step.transforms) > 1
    cropper = getattr(step, "cropper", step)
    is_random_crop = getattr(cropper, "random_center", False) or getattr(cropper, "random_size", False)
    return isinstance(step, RandomizableTrait) and bool(0 < getattr(step, "prob", 1) < 1 or is_random_crop)


def _varies_on_trial(step: Any, keys: list[Hashable]) -> bool:
    for shape in _TRIAL_SHAPES:
        image = MetaTensor(torch.rand(shape, generator=torch.Generator().manual_seed(0)))
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # it may need a real case
            copy = deepcopy(step)

            def run(copy: Any = copy, image: MetaTensor = image) -> Any:
                result = copy({key: image.clone() for key in keys})
                return [[one.get(key) for key in keys] for one in (result if isinstance(result, list) else [result])]

            return _varies(run, _REPEATS)
    return False


def _varies(run: Callable[[], Any], repeats: int) -> bool:
    """A change in a generator's state proves nothing: another thread may have caused it, or the number is unused."""
    before = _generator_states()
    with _python_draws() as draws:
        first = [one.clone() for one in _tensors(run())]
    repeats = _REPEATS_IF_DRAWING if draws or _generator_states() != before else repeats
    return not all(_are_alike(first, list(_tensors(run()))) for _ in range(repeats))


@contextmanager
def _python_draws() -> Iterator[set[str]]:
    """This thread's calls of Python's generator, whose state tells nothing in a node: the work queues draw from it."""
    draws: set[str] = set()

    def note(_: object, event: str, function: Any) -> None:
        if event == "c_call" and isinstance(getattr(function, "__self__", None), random.Random):
            draws.add(function.__name__)

    if sys.getprofile() is not None:  # a profiler could not be put back
        yield {"unknown"}
        return
    sys.setprofile(note)
    try:
        yield draws
    finally:
        sys.setprofile(None)


def _generator_states() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torchs = [state.numpy() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps([np.random.get_state(), torchs])


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value).as_subclass(torch.Tensor)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _are_alike(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Up to the last digits, in which a GPU's sums differ with the order of its threads."""
    if [one.shape for one in first] != [one.shape for one in second]:
        return False
    for one, other in zip(first, second, strict=True):
        digits = max(1e-5, 4 * torch.finfo(one.dtype).eps) if one.is_floating_point() else 0
        scale = float(one.double().nan_to_num(0, 0, 0).abs().max()) if one.numel() else 0
        if not torch.allclose(one.double(), other.double(), rtol=0, atol=digits * scale, equal_nan=True):
            return False
    return True
