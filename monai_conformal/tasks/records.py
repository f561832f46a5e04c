"""The records that pass between a task and the rest: thresholds, results, promises and observations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from math import floor, log10
from typing import Any, Literal, NamedTuple, TypedDict

from pydantic import NonNegativeInt
from torch import Tensor

from monai_conformal.notes import Note
from monai_conformal.stored import Stored
from monai_conformal.tables.groups import Group
from monai_conformal.tasks.masks import Masks
from monai_conformal.tasks.policy import Code
from monai_conformal.tasks.segmentation_policy import SizeUnit

State = Literal["ruled_in", "ruled_out", "undetermined"]
Confidence = Literal["highly_confident", "cautionary", "uncertain", "non_diagnostic"]
Where = Callable[[int], str]  # names a case in a message, by its position

PPV, NPV = "positive_predictive_value", "negative_predictive_value"
MISSED_VOXELS, SIZE_COVERAGE = "missed_voxels", "size_coverage"
WRONGLY_ACCEPTED, GOOD_ACCEPTED = "wrongly_accepted", "good_accepted"
# People quote these as one minus the loss: a coverage of 90% is a loss of 10%.
QUOTED_AS_GAIN = frozenset(
    ("coverage", "ruled_in_with", "ruled_out_without", "decided", PPV, NPV, SIZE_COVERAGE, GOOD_ACCEPTED)
)
# Promised on average over calibrations, where one that decides nothing counts as having no loss.
ON_AVERAGE = frozenset((PPV, NPV, WRONGLY_ACCEPTED))


class Arrays(NamedTuple):
    """A model's outputs as a caller of `calibrate` or `predict` gave them."""

    logits: Any
    probabilities: Any
    classes: Sequence[Any] | None
    spacing: Any = None


class Tuning(NamedTuple):
    """What was tuned on patients who set no threshold."""

    temperature: float = 1.0
    raps_lambda: float = 0.0
    raps_k_reg: int = 0


class FindingThresholds(Stored):
    """On the scale of the task's finding scores. None means never."""

    cases_with: NonNegativeInt
    cases_without: NonNegativeInt
    rule_out_below: float | None
    rule_in_above: float | None
    # Further rows of the same patients, which `calibrate` advises from.
    repeats_with: NonNegativeInt = 0
    repeats_without: NonNegativeInt = 0


class Thresholds(Stored):
    """What one group's cases gave. A task adds its own thresholds in a subclass."""

    group: Group
    cases: NonNegativeInt
    findings: dict[str, FindingThresholds]
    drift_reference: dict[Literal["scores", "labels"], tuple[float, ...]] = {}  # noqa: RUF012
    finding_reference: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    repeats: NonNegativeInt = 0


class StructureResults(NamedTuple):
    """Each is (cases, structures), and NaN where no value is given. `intervals` has a last axis for its bounds."""

    sizes: Tensor
    intervals: Tensor
    possible_from: Tensor
    accepted: Tensor


class Structure(TypedDict):
    """The size of the model's own mask, and whether that mask is accepted without correction.

    The possible mask adds the voxels that score at least `possible_from`. A value that can't be given is None.
    """

    size: float | None
    interval: list[float] | None
    unit: SizeUnit
    accepted: bool
    possible_from: float | None


@dataclass(frozen=True)
class Results:
    """The results of a batch: `sets` is (cases, classes), and `ruled_in` and `ruled_out` are (cases, findings).

    A task that measures has no classes, and (cases, 2) `intervals`, which are infinite where none can be given.
    """

    sets: Tensor
    ruled_in: Tensor
    ruled_out: Tensor
    evidence: Tensor
    intervals: Tensor | None = None
    structures: StructureResults | None = None


class Measurement(NamedTuple):
    """The estimate is None for a case that was not scored, and the interval wherever none can be given."""

    estimate: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Result:
    """The result of one case, or of a study."""

    set: tuple[str, ...]
    findings: dict[str, State]
    confidence: Confidence
    probabilities: dict[str, float] | None
    measurement: Measurement | None = field(default=None, kw_only=True)
    structures: dict[str, Structure] = field(default_factory=dict, kw_only=True)
    masks: Masks = field(default_factory=Masks, kw_only=True, compare=False, repr=False)
    possible: Masks = field(default_factory=Masks, kw_only=True, compare=False, repr=False)

    @property
    def estimate(self) -> float | None:
        """In a regression, the model's own value, or None if the case was not scored."""
        return self.measurement.estimate if self.measurement else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """In a regression, the lowest and highest value that remain possible, or None if there is no interval."""
        return self.measurement.interval if self.measurement else None


class Measurand(NamedTuple):
    """What a label is a number of. `unit` is UCUM's."""

    title: str
    unit: str
    unit_words: str
    range: tuple[float, float] | None


class Loss(NamedTuple):
    """The name of a loss, and the finding or the structure that it is about, if any."""

    name: str
    finding: str | None = None
    structure: str | None = None


@dataclass(frozen=True)
class Promise:
    """That a loss averages at most `rate` in a group.

    `cases` of the group's calibration cases count toward it, and `is_made` says whether they were enough.
    `note_code` names its note. `blocked_by` names findings that keep this one from ever being ruled that way.
    """

    loss: Loss
    rate: float
    cases: int
    is_made: bool
    note_code: str
    blocked_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Observation:
    """A finding with its state, or a class that remains possible. One that is not `for_readers` is only coded."""

    name: str
    title: str
    code: Code | None
    state: State | None = None
    for_readers: bool = True


@dataclass(frozen=True)
class Measured:
    """A quantity's estimate and interval, rounded for readers. `unit` is UCUM's, and `cutoffs` are the findings'."""

    name: str
    title: str
    code: Code | None
    unit: str
    unit_words: str
    estimate: Decimal
    low: Decimal
    high: Decimal
    cutoffs: tuple[float, ...]


@dataclass(frozen=True)
class Observations:
    """All that an output format says of a result. `heading` and `lines` describe what remains `possible`.

    Where nothing is promised about that, as without a label, all three are empty.
    """

    findings: tuple[Observation, ...]
    possible: tuple[Observation, ...]
    heading: str
    lines: tuple[str, ...]
    notes: tuple[Note, ...]
    measurements: tuple[Measured, ...] = ()


def rounded(
    estimate: float, low: float, high: float, marks: Sequence[float], are_whole: bool = False
) -> tuple[Decimal, Decimal, Decimal]:
    """To about a hundredth of the interval's width. Bounds are rounded outward, but not onto or across a mark."""
    exact = [Decimal(repr(value)) for value in (estimate, low, high)]
    step = Decimal(1).scaleb(0 if are_whole else min(0, floor(log10(max(high - low, 1e-5 * abs(high)) or 1)) - 1))
    while True:
        ways = (ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING)
        shown = [(value / step).to_integral_value(way) * step + 0 for value, way in zip(exact, ways, strict=True)]
        if not any(
            shown[1] < mark <= exact[1] or exact[2] < mark <= shown[2] for mark in map(Decimal, map(repr, marks))
        ):
            return shown[0], shown[1], shown[2]
        step /= 10
