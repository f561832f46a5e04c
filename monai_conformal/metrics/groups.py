"""Coverage, set size and their disparity between groups (Lu et al., AAAI 2022)."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from math import isnan, nan
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

import torch
from monai.metrics import Metric
from monai.utils import ensure_tuple

from monai_conformal.calibration.decision import Decision
from monai_conformal.errors import InputError, by_position, listed
from monai_conformal.metrics.distributed import gather
from monai_conformal.settings import validated
from monai_conformal.stats.metrics import disparity, share_by_group
from monai_conformal.tables.groups import Grouping, as_columns, assign_groups
from monai_conformal.tasks import bare_task
from monai_conformal.tasks.records import GOOD_ACCEPTED, SIZE_COVERAGE, WRONGLY_ACCEPTED
from monai_conformal.tasks.truth import NO_ANSWER, read_answers
from monai_conformal.transforms.data import Data, read_cases, read_labels
from monai_conformal.transforms.decision import ACCEPTED, PackedDecision, read_decisions

Groups = Sequence[Grouping | Mapping[str, Any] | str] | str
Reduction = Literal["mean", "min", "max"]
MaskMeasure = Literal["missed_voxels", "size_coverage", "accepted", "wrongly_accepted", "good_accepted"]
Measure = Literal["coverage", "set_size", MaskMeasure]


def compute_group_means(
    values: Sequence[float] | torch.Tensor, groups: Sequence[Mapping[str, str]]
) -> dict[str, float]:
    """The mean of a value per group, given each case's group. Groups are named like `sex=F/age=50+`."""
    # MetricsSaver writes names into a CSV unquoted.
    names = [
        "/".join(f"{name}={value}" for name, value in group.items()).replace(",", ";") or "all" for group in groups
    ]
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    index = torch.tensor([numbers[name] for name in names], dtype=torch.long)
    means = share_by_group(torch.as_tensor(values, dtype=torch.float64), index, len(numbers))
    return dict(zip(numbers, means.tolist(), strict=True))


class GroupResult(NamedTuple):
    """What a metric's `aggregate` returns.

    Attributes:
        value: the overall value.
        per_group: the mean of each group, under a name such as `sex=F/age=50+`.
        per_case: the value of each case in the order seen, rank after rank. It is NaN for a case that does not count.
    """

    value: float
    per_group: dict[str, float]
    per_case: torch.Tensor


class _Row(NamedTuple):
    id: str
    value: float
    group: dict[str, str]
    skipped: bool


class GroupMetric(Metric):
    """Accumulates one value per case, from the dictionaries that `ConformalDecisiond` returns."""

    structure: str | None = None

    def __init__(
        self,
        measure: Measure,
        groups: Groups | None,
        decision_key: str,
        label_key: str,
        demographics_key: str,
    ) -> None:
        self.measure = _one_of("measure", measure, get_args(Measure))
        self.groupings = (
            None if groups is None else [validated(group, Grouping, "groups") for group in ensure_tuple(groups)]
        )
        self.decision_key = decision_key
        self.label_key = label_key
        self.demographics_key = demographics_key
        self.reset()

    def reset(self) -> None:
        """Forget the cases that have been added."""
        self._rows: list[_Row] = []

    def __call__(self, data: Data | Sequence[Data]) -> None:
        """Add cases to the metric.

        Args:
            data: what `ConformalDecisiond` returned, as one case, a collated batch or a list of cases.

        Raises:
            InputError: the data lacks the decision, the ground truth or an attribute.
        """
        for item in [data] if isinstance(data, Mapping) else data:
            self._add(item)

    def _add(self, data: Data) -> None:
        records, count = read_decisions(data, self.decision_key)
        cases = read_cases(data, count, self.demographics_key, [group.attribute for group in self.groupings or ()])
        task = bare_task(records[0].task, records[0].classes)
        batch = task.as_batch([record.decision for record in records])
        if self.measure != "set_size" and (self.measure != "coverage" or task.structures):
            values = [*map(self._rate, records, (case.skipped for case in cases))]
        elif self.measure == "coverage":
            findings = records[0].decision.findings
            labels = read_labels(data, count, self.label_key, self.demographics_key, task, findings)
            truth = task.truth([None if one.label is None else "|".join(one.label) for one in labels], by_position)
            covered = (1 - task.losses(batch, truth)["coverage"]).tolist()
            values = [
                value if one.label is not None or record.has_label else _misses_nothing(record.decision, one.answers)
                for value, one, record in zip(covered, labels, records, strict=True)
            ]
        else:
            values = task.sizes(batch).double().tolist()
        for case, value, record in zip(cases, values, records, strict=True):
            group = record.decision.group if self.groupings is None else case.attributes
            self._rows.append(_Row(case.id, value, group, bool(case.skipped)))

    def _rate(self, record: PackedDecision, skipped: str) -> float:
        """The mean over the structures for which the case counts."""
        if not (names := record.decision.structures):
            raise InputError(f"Only a segmentation has {self.measure}. Measure coverage or set_size.")
        if self.structure and self.structure not in names:
            raise InputError(f"structure is {self.structure!r}. Give one of {listed(names, 20)}.")
        if not (record.has_true_mask or skipped or self.measure == ACCEPTED):
            raise InputError(
                f"{self.measure} needs each case's ground-truth mask. Set the label_key of ConformalDecisiond to the "
                "key that holds it."
            )
        rates = record.rates.get(SIZE_COVERAGE if self.measure == "coverage" else self.measure, {})
        return fmean([rate for name, rate in rates.items() if self.structure in (None, name)] or [nan])

    def aggregate(self, sampler: object = None) -> GroupResult:
        """Compute the metric over the cases that have been added. Under `torchrun`, every rank must call this.

        Args:
            sampler: the `DistributedSampler` of the ranks. With it, a case that the sampler repeated counts once even
                if it has no id.

        Returns:
            A named tuple with the overall `value`, the mean `per_group` as a dictionary, and the value `per_case` as a
            tensor, which is NaN for a case that does not count.

        Raises:
            InputError: no case was added, or all were skipped.
        """
        rows, kept = gather(self._rows, [row.id for row in self._rows], sampler)
        seen = [index for index in kept if not rows[index].skipped]
        kept = [index for index in seen if not isnan(rows[index].value)]
        per_case = torch.full((len(rows),), torch.nan, dtype=torch.float64)
        if seen and not kept and self.measure in (WRONGLY_ACCEPTED, GOOD_ACCEPTED):  # no mask was accepted, or good
            return GroupResult(nan, {}, per_case)
        if not kept:
            raise InputError("There is no case to measure. Check the data, its labels and the selection.")
        values = torch.tensor([rows[index].value for index in kept], dtype=torch.float64)
        groups = [rows[index].group for index in kept]
        if self.groupings is not None:
            numbers, found = assign_groups(self.groupings, as_columns(groups), len(groups))
            groups = [found[number] for number in numbers.tolist()]
        per_group = compute_group_means(values, groups)
        per_case[kept] = values
        means = torch.tensor(list(per_group.values()), dtype=torch.float64)
        return GroupResult(float(self._reduce(values, means)), per_group, per_case)

    @abstractmethod
    def _reduce(self, per_case: torch.Tensor, per_group: torch.Tensor) -> torch.Tensor: ...


class _MeanMetric(GroupMetric):
    _measure: Measure

    def __init__(
        self,
        reduction: Reduction = "mean",
        groups: Groups | None = None,
        decision_key: str = "decision",
        label_key: str = "label",
        demographics_key: str = "demographics",
    ) -> None:
        super().__init__(self._measure, groups, decision_key, label_key, demographics_key)
        self.reduction = _one_of("reduction", reduction, ("mean", "min", "max"))

    def _reduce(self, per_case: torch.Tensor, per_group: torch.Tensor) -> torch.Tensor:
        if self.reduction == "mean":
            return per_case.mean()
        return per_group.min() if self.reduction == "min" else per_group.max()


class GroupCoverageMetric(_MeanMetric):
    """Coverage, overall and per group: the share of images whose prediction set holds the true class.

    The metric counts images, not patients, and leaves out skipped images. Other tasks define coverage as follows:

    - In a multi-label task, an image is covered if none of its true labels is ruled out. That rate is not guaranteed.
    - In a regression, a case is covered if its interval holds the true value. A case without an interval excludes no
      value, so it counts as covered.
    - In a segmentation, the same rule applies to the size of each structure.

    A case that has `label_<finding>` keys but no label does not count, unless the calibration was made without labels
    too. It is then covered if none of its true findings is ruled out.

    Args:
        reduction: the overall value: "mean" over all cases, or "min" or "max" over the groups.
        groups: the attributes to group by, as names or as in a policy, such as
            `["view", {"attribute": "age", "bins": [50]}]`. By default, the groups of the calibration.
        decision_key: the key of `ConformalDecisiond`'s output.
        label_key: the key of the ground truth: a class index, a class name or a one-hot row, or the true value in a
            regression.
        demographics_key: the key of `ReadDemographicsd`'s output. An attribute that is not in there is read from the
            data's key of the same name.

    Raises:
        InputError: `reduction` is not known.

    Example:
        >>> from monai_conformal import calibrate
        >>> from monai_conformal.transforms import ConformalDecisiond
        >>> labels = torch.arange(100) % 2
        >>> logits = 6 * torch.eye(2)[labels] - 3
        >>> calibration = calibrate({"alpha": 0.1}, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> batch = {"pred": logits[:4], "label": torch.tensor([0, 1, 0, 0]), "sex": ["F", "F", "M", "M"]}
        >>> batch = ConformalDecisiond(calibration=calibration)(batch)
        >>> metric = GroupCoverageMetric(groups="sex")
        >>> metric(batch)
        >>> metric.aggregate().per_group
        {'sex=F': 1.0, 'sex=M': 0.5}
    """

    _measure = "coverage"


class GroupSetSizeMetric(_MeanMetric):
    """The mean number of classes in a prediction set, overall and per group.

    In a regression it is the mean width of the intervals, and a case without an interval does not count. In a
    segmentation it is the mean factor by which the upper bound of a size exceeds that size.

    `GroupCoverageMetric` describes the arguments that are not listed here.

    Args:
        label_key: not used, since this metric needs no ground truth.

    Raises:
        InputError: `reduction` is not known.
    """

    _measure = "set_size"


class GroupMaskRateMetric(_MeanMetric):
    """One of a segmentation's rates, overall and per group.

    `ConformalDecisiond` compares each case with its ground-truth mask, and this metric reads the result. So the
    `label_key` is an argument of that transform. These are the measures:

    - "missed_voxels" is the share of a structure's true voxels that lie outside the possible mask. It is an upper
      bound, as in `evaluate`.
    - "size_coverage" is the share of true sizes that lie inside their intervals.
    - "accepted" is the share of masks that are accepted without correction. It needs no ground truth.
    - "wrongly_accepted" is the share of bad masks among the accepted ones, or NaN if none is accepted.
    - "good_accepted" is the share of good masks that are accepted, or NaN if none is good.

    `GroupCoverageMetric` describes the arguments that are not listed here.

    Args:
        measure: one of the measures above.
        structure: the structure to measure. By default each case counts with its mean over all structures, although the
            guarantees apply to single structures.

    Raises:
        InputError: `measure` or `reduction` is not known. When called: the task is not a segmentation, or a
            ground-truth mask is missing.
    """

    def __init__(
        self,
        measure: MaskMeasure = "missed_voxels",
        structure: str | None = None,
        reduction: Reduction = "mean",
        groups: Groups | None = None,
        decision_key: str = "decision",
        demographics_key: str = "demographics",
    ) -> None:
        _one_of("measure", measure, get_args(MaskMeasure))
        self._measure, self.structure = measure, structure
        super().__init__(reduction, groups, decision_key, demographics_key=demographics_key)


class GroupDisparityMetric(GroupMetric):
    """How much a metric differs between groups, as defined by Lu et al. (AAAI 2022).

    The absolute differences between all pairs of groups are summed, and divided by the number of groups or pairs.

    `GroupCoverageMetric` describes the arguments that are not listed here.

    Args:
        measure: "coverage", "set_size", or a measure of `GroupMaskRateMetric`.
        per: divide the sum by the number of "groups", as the equation of Lu et al. does, or by the number of "pairs",
            as their code does.

    Raises:
        InputError: `measure` or `per` is not known.
    """

    def __init__(
        self,
        measure: Measure = "coverage",
        per: Literal["groups", "pairs"] = "groups",
        groups: Groups | None = None,
        decision_key: str = "decision",
        label_key: str = "label",
        demographics_key: str = "demographics",
    ) -> None:
        super().__init__(measure, groups, decision_key, label_key, demographics_key)
        _one_of("per", per, ("groups", "pairs"))
        self.per = per

    def _reduce(self, per_case: torch.Tensor, per_group: torch.Tensor) -> torch.Tensor:
        return disparity(per_group, self.per)


def _misses_nothing(decision: Decision, cells: Mapping[str, str]) -> float:
    where = f"case {decision.id}".strip()
    answers = {name: int(read_answers(name, [cell], 1, lambda _: where)) for name, cell in cells.items()}
    if set(answers.values()) <= {NO_ANSWER}:
        return nan
    return float(all(answer != 1 or decision.findings[name] != "ruled_out" for name, answer in answers.items()))


def _one_of(name: str, value: str, options: tuple[str, ...]) -> str:
    if value not in options:
        raise InputError(f"{name} is {value!r}. Give one of {', '.join(options)}.")
    return value
