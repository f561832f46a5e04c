"""Follow a tensor's voxels through transforms. MONAI's steps record their moves, and any other is tested."""

from collections.abc import Callable, Hashable, Iterator
from copy import copy, deepcopy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd, LazyTrait, MapTransform, Transposed
from monai.transforms.lazy.functional import apply_pending
from monai.utils import ensure_tuple
from numpy.typing import NDArray

from monai_conformal.errors import InputError
from monai_conformal.transforms.data import Data
from monai_conformal.transforms.loaded import loaded_placement
from monai_conformal.transforms.placement import Placement, Stage, affine_of

_KEEPING_MODULES = ("monai.transforms.intensity.", "monai.transforms.post.", "monai.transforms.io.")
_KEEPING = (
    transforms.CastToTyped,
    transforms.EnsureTyped,
    transforms.FromMetaTensord,
    transforms.Identityd,
    transforms.MapLabelValued,
    transforms.RepeatChanneld,
    transforms.SqueezeDimd,
    transforms.ToDeviced,
    transforms.ToNumpyd,
    transforms.ToTensord,
    transforms.AsChannelLastd,
    transforms.EnsureChannelFirstd,
)
_MOVING = (transforms.Flipd, transforms.Orientationd, transforms.Resized, transforms.Rotate90d, transforms.Spacingd)

# As shares of each axis. No flip, turn or swap of axes leaves one of them in place.
_SPOTS = ((0.41, 0.58, 0.33), (0.62, 0.36, 0.44), (0.27, 0.45, 0.71), (0.56, 0.76, 0.63), (0.15, 0.24, 0.86))
_NEAR = 0.7  # voxels


class MovedError(InputError):
    """A step has moved voxels without telling where."""


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def is_known(step: Any) -> bool:
    """Whether it is one of MONAI's steps that leave voxels in place or tell where they went."""
    return _keeps_voxels(step) or _records_moves(step) or type(step) is Transposed


def _keeps_voxels(step: Any) -> bool:
    return type(step) in _KEEPING or type(step).__module__.startswith(_KEEPING_MODULES)


def _records_moves(step: Any) -> bool:
    return type(step) in _MOVING or type(step).__module__.startswith("monai.transforms.croppad.")


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


class Tracker:
    """Runs transforms on one case, and keeps the `placement` of the tensor under `key`.

    Args:
        key: holds the case's files, or with a `placement` a tensor that lies there.
        placement: for a postprocessing. Its steps may rightly ignore a few voxels, so one passes unless it is seen to
            move them. A step of the preprocessing must be seen to leave them in place.
    """

    def __init__(self, key: Hashable, placement: Placement | None = None) -> None:
        self.key, self.placement, self._is_strict = key, placement, placement is None
        self._before: dict[Hashable, Any] = {}

    def __call__(self, transform: Any, data: Data) -> Any:
        [watched] = self._watched(transform if type(transform) is Compose else Compose([transform], lazy=None))
        return watched(data)

    def _watched(self, step: Any) -> list[Any]:
        if type(step) is not Compose:
            return [_Watcher(self._remember, step), step, _Watcher(self._follow, step)]
        watched = copy(step)  # with its own settings, such as `lazy`
        watched.transforms = tuple(one for inner in step.transforms for one in self._watched(inner))
        return [watched]

    def _concerns(self, step: Any) -> bool:
        is_plain = is_known(step) or type(step) is transforms.Lambdad or type(step).__module__.startswith("monai_conf")
        return not (is_plain and isinstance(step, MapTransform) and self.key not in step.keys)

    def _remember(self, step: Any, data: Data) -> None:
        self._before = {}
        if self.placement is None:
            self._before = {self.key: data[self.key]}
        elif self._concerns(step) and not is_known(step):
            self._before = {**data, self.key: _own_copy(data[self.key])}  # a step may work in place

    def _follow(self, step: Any, data: Data) -> None:
        if self.placement is None:
            if _is_array(image := data[self.key]):
                files = [Path(file) for file in ensure_tuple(self._before[self.key])]
                self.placement = loaded_placement(step, files, image)
        elif self._concerns(step):
            image = data.get(self.key)
            found = self._after(self.placement, step, image) if _is_array(image) else None
            if found is None:
                part = "preprocessing" if self._is_strict else "postprocessing"
                raise MovedError(
                    f"The {part}'s step {name_of(step)} moves voxels in a way that can't be undone, so a mask can't "
                    "be placed on the source. Replace it with MONAI's own transforms, such as Flipd, Transposed, "
                    "SpatialCropd or Resized, on an image that keeps its metadata."
                )
            self.placement = found
        self._before = {}

    def _after(self, placement: Placement, step: Any, image: Any) -> Placement | None:
        last = placement.stages[-1]
        if isinstance(step, Invertd):
            return inverted(placement, image)
        if type(step) is Transposed:
            stage = last.permuted(image, step.transform.indices or range(image.ndim)[::-1])
        elif is_known(step):
            stage = last.unmoved(image) if _keeps_voxels(step) else last.moved(image, may_cut=type(step) not in _MOVING)
        else:
            stage = self._tried(step, last, [one for one in (last.moved(image), last.unmoved(image)) if one])
        return placement.then(stage) if stage else None

    def _tried(self, step: Any, last: Stage, claims: list[Stage]) -> Stage | None:
        """Change a few voxels of the step's input, and see whether its output changes where it should.

        Each case is tried, since a step may flip only some.
        """
        has_moved = False
        for spot, block, one, other in self._trials(step, last) if claims else ():
            for claim in claims:
                if one.shape != other.shape or one.shape[claim.start :][: len(claim.shape)] != claim.shape:
                    continue
                if not (changed := _changed(one, other, claim)).size:
                    continue
                expected = (claim.matrix @ np.linalg.solve(last.matrix, [*spot, 1]))[:-1]
                if np.abs(changed.mean(axis=0) - expected).max() < _NEAR:
                    return claim
                has_moved |= len(changed) == prod(block) == prod(np.ptp(changed, axis=0) + 1)
        return None if self._is_strict or has_moved or not claims else claims[-1]

    def _trials(self, step: Any, last: Stage) -> Iterator[tuple[list[int], list[int], torch.Tensor, torch.Tensor]]:
        """The middle and shape of a block of voxels, and the step's outputs for two fillings of it."""
        image = self._before[self.key]
        values = _plain(image)
        low, high = values.min().item(), values.max().item()
        high = high if high > low else low + 1
        reaches = [min(2, size // 8) for size in last.shape]
        for shares in _SPOTS:
            spot = [int(share * size) for share, size in zip(shares, last.shape, strict=False)]
            spot = [max(0, at - (2 * at + 1 == size)) for at, size in zip(spot, last.shape, strict=True)]
            region = tuple(slice(at - reach, at + reach + 1) for at, reach in zip(spot, reaches, strict=True))

            def run(first: float, rest: float, region: tuple[slice, ...] = region) -> torch.Tensor:
                trial = _own_copy(image)
                block = _plain(trial)[(*[slice(None)] * last.start, *region)]
                block[...] = rest
                if last.start:
                    block[0] = first
                return _plain(step({**self._before, self.key: trial})[self.key])

            # An argmax ignores what all channels share, and a window may give both ends the same value.
            base = run(low, low)
            for filling in ((high, high), (low, high), ((low + high) / 2,) * 2):
                yield spot, [2 * reach + 1 for reach in reaches], base, run(*filling)


def _changed(one: torch.Tensor, other: torch.Tensor, stage: Stage) -> NDArray[np.int64]:
    """The indices of the voxels that differ much. A normalisation changes all the others a little."""
    change = (one.float() - other.float()).abs_().nan_to_num_()
    change = change.reshape(prod(one.shape[: stage.start]), *stage.shape, -1).amax(dim=(0, -1))
    return (change > change.max() / 2).nonzero().cpu().numpy()


def inverted(placement: Placement, image: Any) -> Placement | None:
    """Back at the earliest stage that has this shape and, of several, this affine."""
    affine = affine_of(image, len(placement.shape))
    fitting = {at: stage for at, one in enumerate(placement.stages) if (stage := one.unmoved(image))}
    if not fitting:
        return None
    at = min(fitting, key=lambda at: np.abs(affine - placement.stages[at].affine).max().round(2))
    return replace(placement, stages=(*placement.stages[:at], fitting[at]))


def _own_copy(image: Any) -> Any:
    if isinstance(image, MetaTensor) and image.pending_operations:
        return apply_pending(deepcopy(image))[0]
    return deepcopy(image)


def _plain(image: Any) -> torch.Tensor:
    """A view, unless it is an array that runs backwards."""
    if isinstance(image, np.ndarray):
        return torch.from_numpy(image if min(image.strides) >= 0 else image.copy())
    plain: torch.Tensor = image.as_subclass(torch.Tensor)
    return plain


class _Watcher(LazyTrait):
    """Sees the data between two steps. Being lazy, it leaves pending resamplings pending."""

    lazy = True
    requires_current_data = False

    def __init__(self, see: Callable[[Any, Data], None], step: Any) -> None:
        self.see, self.step = see, step

    def __call__(self, data: Data, lazy: bool | None = None) -> Data:
        self.see(self.step, data)
        return data
