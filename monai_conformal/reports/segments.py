"""A case's masks slice by slice, as the SEG and the picture need them. Only one is ever unpacked at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from monai_conformal.tasks.masks import Mask
from monai_conformal.tasks.records import Result

# Bright enough for a grey image, and neighbours in the list differ most.
_COLOURS = (
    *("#ffe119", "#22d3ee", "#ff5c8a", "#5ce65c", "#ff9124", "#a78bfa", "#f032e6"),
    *("#3b82f6", "#ff3b30", "#aaffc3", "#c9975b", "#14b8a6", "#fabed4", "#a3b81f"),
)

_Value = TypeVar("_Value", np.bool_, np.uint8)


class Segment(NamedTuple):
    """The own or the possible mask of the structure at this place.

    `planes` has each slice that is not empty, by its index: row after row, with the first pixel in the lowest bit.
    """

    structure: int
    is_possible: bool
    planes: Mapping[int, NDArray[np.uint8]]

    def plane(self, index: int, rows: int, columns: int) -> Mask:
        return np.unpackbits(self.planes[index], count=rows * columns, bitorder="little").view(bool).reshape(rows, -1)


def segments_of(result: Result) -> Iterator[Segment]:
    """The model's masks come first, so each keeps its segment number whether or not there are possible masks."""
    for is_possible, masks in ((False, result.masks), (True, result.possible)):
        for place, name in enumerate(masks):
            if (mask := masks[name]) is not None:
                yield Segment(place, is_possible, _planes(np.atleast_3d(mask)))


def colour_of(structure: int) -> str:
    return _COLOURS[structure % len(_COLOURS)]


def by_slice(mask: NDArray[_Value]) -> NDArray[_Value]:
    """A volume as (slices, rows, columns), in that order in memory too."""
    if mask.flags.f_contiguous:
        return mask.T
    slices = np.zeros(mask.shape[::-1], mask.dtype)
    for row in np.flatnonzero(mask.max(axis=0).max(axis=1)):  # a row stays in the cache, which is several times as fast
        slices[:, row] = mask[:, row].T
    return slices


def _planes(mask: Mask) -> dict[int, NDArray[np.uint8]]:
    if mask.flags.f_contiguous or len(mask) % 8:
        planes = (np.packbits(plane, bitorder="little") for plane in by_slice(mask))
    else:  # packed first, which leaves an eighth to turn
        packed = np.zeros_like(mask[::8], np.uint8)
        for bit in range(8):
            packed |= mask[bit::8].view(np.uint8) * np.uint8(1 << bit)
        planes = (plane.flatten() for plane in by_slice(packed))
    return {index: plane for index, plane in enumerate(planes) if plane.any()}
