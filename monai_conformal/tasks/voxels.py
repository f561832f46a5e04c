"""From a case's voxels to its short rows of numbers and its masks. No volume is kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from math import inf, isnan, nan, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monai_conformal.errors import InputError, listed
from monai_conformal.tasks.masks import Mask, PackedMask
from monai_conformal.tasks.segmentation_policy import SegmentationPolicy

Scores = NDArray[np.float32]

LOWEST = -1e4  # the score of a voxel that can't be the structure's, or that the network never saw
RANKS = 200  # how many scores of a structure's true voxels are kept
GROWTH_LEVELS = (inf, 0, -0.5, -1, -1.5, -2, -3, -4, -6, -8, -12, -16, -32)
_SURE = 2

# Evidence: a pixel's area and a voxel's volume, each 0 if unknown, and then `PER_STRUCTURE` for each structure.
SCALES = ("pixel_mm2", "voxel_ml")
PER_STRUCTURE = ("voxels", "peak", "certainty")
# A label, for each structure: its true size in pixels, mm² and mL; the model's Dice, and the share that it misses;
# the voxels of the possible mask at each of `GROWTH_LEVELS`, or zeros; and the ranked scores of the true voxels.
TRUE_SIZES, DICE, OWN_MISSED = slice(0, 3), 3, 4
GROWTH = slice(5, 5 + len(GROWTH_LEVELS))
TRUE_SCORES = slice(GROWTH.stop, GROWTH.stop + RANKS)


class ScoreMaps(ABC):
    """One case's output on its source's grid, for `count` structures.

    `spacing` is in millimetres, and `affine` leads from indices to RAS. Each is None if the source lacks it.
    """

    shape: tuple[int, ...]
    count: int
    spacing: Sequence[float] | None = None
    affine: NDArray[np.float64] | None = None

    @abstractmethod
    def structure(self, place: int) -> tuple[Scores, Mask]:
        """Each voxel's log-odds, from `LOWEST` up, and the model's own mask. Any NaN leaves the case unscored."""

    @cached_property
    def evidence(self) -> NDArray[np.float64]:
        """The case's row of evidence. It costs no pass of its own once the case has been reduced."""
        return reduced(self).evidence


class LogitMaps(ScoreMaps):
    """From (channels, *spatial) logits. The last `count` channels are the structures, after any background."""

    def __init__(
        self,
        logits: NDArray[Any],
        count: int,
        is_softmax: bool,
        spacing: Sequence[float] | None = None,
        affine: NDArray[np.float64] | None = None,
    ) -> None:
        self.logits, self.is_softmax = logits.astype(np.float32, copy=False), is_softmax
        self.shape, self.count, self.spacing, self.affine = logits.shape[1:], count, spacing, affine

    def structure(self, place: int) -> tuple[Scores, Mask]:
        channel = len(self.logits) - self.count + place
        if not self._is_valid:
            return np.full(self.shape, nan, np.float32), np.zeros(self.shape, bool)
        with np.errstate(divide="ignore", invalid="ignore"):
            if not self.is_softmax or len(self.logits) == 2:
                scores = self.logits[channel] - (self.logits[0] if self.is_softmax else 0)
                own = scores > 0
            else:
                top, highest, others = self._parts
                scores, own = self.logits[channel] - highest, top == channel
                rest = np.where(own, others, others - np.exp(scores) + 1)
                scores -= np.log(rest, out=rest)
        return scores.clip(LOWEST, -LOWEST, out=scores), own

    @cached_property
    def _is_valid(self) -> bool:
        return bool(self.logits.max() < inf)

    @cached_property
    def _parts(self) -> tuple[NDArray[np.uint16], Scores, Scores]:
        """The top channel, its logit, and the odds of all others against it, which a sum with 1 would round away."""
        highest = self.logits.max(axis=0)
        top, others = np.zeros_like(highest, np.uint16), np.zeros_like(highest)
        for channel in reversed(range(len(self.logits))):
            np.putmask(top, self.logits[channel] == highest, channel)
        for channel, logits in enumerate(self.logits):
            odds = np.exp(logits - highest)
            odds *= top != channel
            others += odds
        return top, highest, others


class TrueMasks(Sequence[Mask]):
    """A label map as a mask for each of `classes`, made when it is asked for. `source` names it in a message."""

    def __init__(self, labels: NDArray[Any], policy: SegmentationPolicy, classes: Sequence[str], source: str) -> None:
        self._labels = labels
        self._values = [policy.entry(name).values or (place,) for place, name in enumerate(classes, 1)]
        if labels.dtype.kind not in "biuf" or not labels.size:
            raise InputError(f"{source} is not a label map. Give an array of whole numbers.")
        known = {0, *(value for values in self._values for value in values)}
        is_plain = labels.dtype.kind != "f" and len(known) == max(known) + 1
        if is_plain and labels.min() >= 0 and labels.max() < len(known):
            return
        found = set(np.unique(labels[labels != 0]).tolist())
        if found == {255} and self._values == [(1,)]:  # as a picture of a mask is saved
            self._values = [(255,)]
        elif unknown := sorted(found - known):
            meanings = (f"{' or '.join(map(str, own))} is {name}" for name, own in zip(classes, self._values))  # noqa: B905
            raise InputError(
                f"{source} holds {listed(f'{value:g}' for value in unknown)}, but 0 is the background and "
                f"{listed(meanings)}. Correct the mask, or give each structure its `values` in the policy."
            )

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, place: Any) -> Any:
        values = self._values[place]
        return self._labels == values[0] if len(values) == 1 else np.isin(self._labels, values)


class Reduced(NamedTuple):
    """`label` is (structures, numbers), and None without true masks. The masks are empty without thresholds."""

    evidence: NDArray[np.float64]
    label: NDArray[np.float64] | None
    own: list[PackedMask]
    possible: list[PackedMask | None]


def reduced(
    maps: ScoreMaps,
    truth: Sequence[Mask] | None = None,
    thresholds: Sequence[float | None] | None = None,
    with_growth: bool = True,
) -> Reduced:
    """One pass over a case, with a true mask or the possible mask's threshold for each structure, if given."""
    size = prod(maps.spacing) if maps.spacing else 0
    scales = [size * (len(maps.shape) == 2), size / 1000 * (len(maps.shape) == 3)]
    evidence, label = list(scales), np.zeros((maps.count, TRUE_SCORES.stop))
    owns, possibles = [], []
    for place in range(maps.count):
        scores, own = maps.structure(place)
        voxels, sure, unsure = map(np.count_nonzero, (own, scores > _SURE, scores > -_SURE))
        evidence += [int(voxels), peak := float(scores.max()), (sure + 1) / (unsure + 1)]
        if truth is not None and not isnan(peak):
            _fill_label(label[place], scores, own, truth[place], scales, with_growth)
        if thresholds is not None:
            owns.append(PackedMask.of(own))
            possibles.append(None if (lowest := thresholds[place]) is None else PackedMask.of(own | (scores >= lowest)))
    maps.evidence = np.array(evidence, np.float64)
    return Reduced(maps.evidence, None if truth is None else label, owns, possibles)


def _fill_label(
    row: NDArray[np.float64], scores: Scores, own: Mask, true: Mask, scales: Sequence[float], with_growth: bool
) -> None:
    if true.shape != scores.shape:
        raise InputError(
            f"The ground-truth mask has the shape {true.shape}, and the model's output {scores.shape}. Give both on "
            f"one grid."
        )
    inside = scores[true]
    count, voxels, overlap = len(inside), np.count_nonzero(own), np.count_nonzero(own & true)
    row[TRUE_SIZES] = count, count * scales[0], count * scales[1]
    row[DICE] = 2 * overlap / (count + voxels) if count + voxels else 1
    if count:
        inside.sort()
        # Each is the lowest of its share, so the share of these below a threshold bounds that of all from above.
        row[TRUE_SCORES], row[OWN_MISSED] = inside[np.arange(RANKS) * count // RANKS], 1 - overlap / count
    if with_growth:
        beyond = scores[~own & (scores >= GROWTH_LEVELS[-1])]
        row[GROWTH] = [voxels + np.count_nonzero(beyond >= level) for level in GROWTH_LEVELS]
