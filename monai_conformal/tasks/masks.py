"""A case's masks, kept at one bit a voxel."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


class PackedMask(NamedTuple):
    """The bits are in the order that the mask had in memory, since any other is many times slower."""

    bits: NDArray[np.uint8]
    is_transposed: bool

    @classmethod
    def of(cls, mask: Mask) -> Self:
        is_transposed = not mask.flags.c_contiguous
        return cls(np.packbits(mask.T if is_transposed else mask), is_transposed)


@dataclass(frozen=True, eq=False)
class Masks(Mapping[str, Mask | None]):
    """By structure, a boolean array of `shape`, or None where no mask can be given.

    Each access unpacks a new array. `affine` leads from its indices to RAS millimetres, where that is known.
    """

    packed: Mapping[str, PackedMask | None] = field(default_factory=dict, repr=False)
    shape: tuple[int, ...] = ()
    affine: NDArray[np.float64] | None = field(default=None, repr=False)

    def __getitem__(self, name: str) -> Mask | None:
        if (one := self.packed[name]) is None:
            return None
        flat = np.unpackbits(one.bits, count=prod(self.shape)).view(np.bool_)
        return flat.reshape(self.shape, order="F" if one.is_transposed else "C")

    def __iter__(self) -> Iterator[str]:
        return iter(self.packed)

    def __len__(self) -> int:
        return len(self.packed)

    def withdrawn(self) -> Self:
        return replace(self, packed=dict.fromkeys(self.packed))
