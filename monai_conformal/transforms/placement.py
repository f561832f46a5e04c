"""Where a tensor's voxels lie on the source's grid, and the way back to that grid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, Literal, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from numpy.typing import NDArray
from scipy.ndimage import affine_transform
from torch import Tensor

_HALF = 0.501  # of a voxel, and a little for rounding
_ASKEW = 0.01  # of a voxel, over the whole grid


@dataclass(frozen=True)
class Stage:
    """A tensor's grid after some step.

    Attributes:
        shape: of its spatial axes.
        start: the first of those among the tensor's axes.
        matrix: from the source's indices to its own.
        affine: what MONAI holds for it. Only its changes are used, since readers differ in what they put there.
        cuts: the sides on which it lacks voxels of the stage before: an axis, and whether it is the far end.
    """

    shape: tuple[int, ...]
    start: int
    matrix: Sequence[Sequence[float]]
    affine: Sequence[Sequence[float]]
    cuts: tuple[tuple[int, bool], ...] = ()

    def unmoved(self, image: Any) -> Self | None:
        """The stage of a tensor with the same voxels but perhaps other channels, or None if its shape differs."""
        start = start_of(self.shape, image.shape, self.start)
        return None if start is None else replace(self, start=start, affine=affine_of(image, len(self.shape)).tolist())

    def moved(self, image: Any, may_cut: bool = True) -> Self | None:
        """The stage of a tensor whose affine shows how it was moved, or None if it has none.

        A resampling of the whole image cuts nothing, even where its grid ends a little short.
        """
        rank = len(self.shape)
        if not isinstance(image, MetaTensor) or self.start != 1 or image.ndim <= rank:
            return None
        affine = affine_of(image, rank)
        move, shape = np.linalg.solve(affine, self.affine), tuple(map(int, image.peek_pending_shape()[:rank]))
        corners = move @ np.array([[*corner, 1] for corner in product(*((0, size - 1) for size in self.shape))]).T
        cuts = [(axis, False) for axis in range(rank) if corners[axis].min() < -_HALF]
        cuts += [(axis, True) for axis in range(rank) if corners[axis].max() > shape[axis] - 1 + _HALF]
        return type(self)(shape, 1, (move @ self.matrix).tolist(), affine.tolist(), tuple(cuts) if may_cut else ())

    def permuted(self, image: Any, order: Sequence[int]) -> Self | None:
        """The stage of a tensor whose axes were put in this order, or None if the spatial ones were separated."""
        rank = len(self.shape)
        places = [place for place, axis in enumerate(order) if 0 <= axis - self.start < rank]
        if places[-1] - places[0] >= rank:
            return None
        axes = [order[place] - self.start for place in places]
        matrix = np.array(self.matrix)[[*axes, rank]].tolist()
        return type(self)(tuple(self.shape[axis] for axis in axes), places[0], matrix, affine_of(image, rank).tolist())


def start_of(spatial: Sequence[int], shape: Sequence[int], likely: int = 1) -> int | None:
    """Where the spatial axes begin in a tensor's shape."""
    starts = (likely, *range(len(shape)))
    return next((at for at in starts if tuple(shape[at : at + len(spatial)]) == tuple(spatial)), None)


def affine_of(image: Any, rank: int) -> NDArray[np.float64]:
    """Of the first axes alone. A plane that stands upright in space gets the identity, as MONAI can't move it."""
    if not isinstance(image, MetaTensor):
        return np.eye(rank + 1)
    affine = np.asarray(to_affine_nd(rank, image.peek_pending_affine().cpu().numpy()), np.float64)
    return affine if abs(np.linalg.det(affine)) > 0 else np.eye(rank + 1)


@dataclass(frozen=True)
class Placement:
    """The source's grid, as `ScoreMaps` describes it, and each grid that a tensor has been on since."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    affine: Sequence[Sequence[float]] | None
    stages: tuple[Stage, ...]

    def then(self, stage: Stage) -> Self:
        last = self.stages[-1]
        if stage.shape == last.shape and np.allclose(stage.matrix, last.matrix):
            return replace(self, stages=(*self.stages[:-1], replace(stage, cuts=last.cuts)))
        return replace(self, stages=(*self.stages, stage))

    def on_source(self, values: NDArray[Any], unseen: float) -> NDArray[Any]:
        """An array of the last stage on the source's grid: floats linearly, and anything else by the nearest voxel.

        A voxel that any stage had cut off gets `unseen`, even if a later one padded its place again.
        """
        matrix = np.array(self.stages[-1].matrix)
        if values.shape == self.shape and np.allclose(matrix, np.eye(len(matrix)), atol=1e-5):
            result = values
        elif lines := self._lines(matrix):
            result = _along_lines(values, lines)
        else:
            order: Literal[0, 1] = 1 if values.dtype.kind == "f" else 0
            result = affine_transform(values, matrix, output_shape=self.shape, order=order, mode="nearest")
        for cut in (cut for stage in self.stages for cut in self._cut_off(stage)):
            result = result.copy() if result is values else result
            result[cut] = unseen
        return result

    def _lines(self, matrix: NDArray[np.float64]) -> list[tuple[int, NDArray[np.float64]]]:
        """Per axis of the source: the axis that runs along it, and its voxels' places on that. Empty if askew."""
        reach = np.abs(matrix[:-1, :-1]) * self.shape
        axes = np.abs(matrix[:-1, :-1]).argmax(axis=0).tolist()
        reach[axes, range(len(axes))] = 0
        if len(set(axes)) < len(axes) or reach.max() > _ASKEW:
            return []
        return [(to, matrix[to, at] * np.arange(self.shape[at]) + matrix[to, -1]) for at, to in enumerate(axes)]

    def _cut_off(self, stage: Stage) -> Iterator[Any]:
        """Indices of the source's voxels that a stage has cut off."""
        for axis, is_far in stage.cuts:
            *steps, start = stage.matrix[axis]
            along = zip(steps, np.indices(self.shape, sparse=True), strict=True)
            places = start + sum(step * indices for step, indices in along if abs(step) * indices.size > _ASKEW)
            outside = np.asarray(places > stage.shape[axis] - 1 + _HALF if is_far else places < -_HALF)
            if outside.size in outside.shape:  # whole planes, which are quick to fill
                yield (*[slice(None)] * outside.shape.index(outside.size), outside.ravel())
            else:
                yield np.broadcast_to(outside, self.shape)


def _along_lines(values: NDArray[Any], lines: Sequence[tuple[int, NDArray[np.float64]]]) -> NDArray[Any]:
    """An axis at a time, which needs no grid of coordinates, and a plane at a time, which stays in the cache."""
    values = values.transpose([to for to, _ in lines])
    places = [along.clip(0, size - 1) for (_, along), size in zip(lines, values.shape, strict=True)]
    if values.dtype.kind != "f":
        for axis in reversed(range(values.ndim)):
            values = values.take(places[axis].round().astype(int), axis)
        return values
    planes, result = torch.from_numpy(values), np.empty([len(along) for along in places], values.dtype)
    across, *within = (_neighbours(along, planes.dtype) for along in places)

    @lru_cache(2)
    def plane(index: int) -> Tensor:
        part = planes[index]
        for below, above, shares in reversed(within):
            part = part.movedim(-1, 0).contiguous()  # whole rows are quick to pick
            part = part.index_select(0, below).lerp_(
                part.index_select(0, above), shares.view(-1, *[1] * (part.ndim - 1))
            )
        return part

    for out, low, high, share in zip(torch.from_numpy(result), *(each.tolist() for each in across), strict=True):
        torch.lerp(plane(low), plane(high), share, out=out)
    return result


def _neighbours(places: NDArray[np.float64], kind: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The voxels on both sides of each place, and the second one's share."""
    exact = torch.from_numpy(places.round(5))
    return exact.floor().long(), exact.ceil().long(), exact.frac().to(kind)
