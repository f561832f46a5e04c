"""The metrics per group, for an engine's `key_val_metric` and `additional_metrics`."""

from typing import Any, Literal

from ignite.engine import Engine
from ignite.metrics import Metric

from monai_conformal.handlers.engines import iteration_data, sampler_of
from monai_conformal.metrics.groups import (
    GroupCoverageMetric,
    GroupDisparityMetric,
    GroupMaskRateMetric,
    GroupMetric,
    Groups,
    GroupSetSizeMetric,
    MaskMeasure,
    Measure,
    Reduction,
)


class _GroupHandler(Metric):
    """Base of the metric handlers. They read the batch as well as the output, so they have no `output_transform`."""

    _lists_groups = True

    def __init__(self, metric_fn: GroupMetric) -> None:
        self.metric_fn = metric_fn
        super().__init__()

    def reset(self) -> None:
        self.metric_fn.reset()

    def update(self, output: Any) -> None:
        self.metric_fn(output)

    def compute(self) -> float:
        return self.metric_fn.aggregate().value

    def iteration_completed(self, engine: Engine) -> None:
        self.update(iteration_data(engine))

    def completed(self, engine: Engine, name: str) -> None:
        result = self.metric_fn.aggregate(sampler_of(engine))
        metrics = engine.state.metrics
        metrics[name] = result.value
        if not self._lists_groups:
            return
        for earlier in [key for key in metrics if key.startswith(f"{name}/") and "=" in key]:
            del metrics[earlier]
        metrics.update({f"{name}/{group}": value for group, value in result.per_group.items()})
        vars(engine.state).setdefault("metric_details", {})[name] = result.per_case


class GroupCoverage(_GroupHandler):
    """Measure coverage, overall and per group, in an engine's `key_val_metric` or `additional_metrics`.

    This is `GroupCoverageMetric` as a handler. It adds a metric for each group, such as `coverage/sex=F`, and a value
    for each image to the `metric_details` that MONAI's `MetricsSaver` writes.

    It takes the same arguments as `GroupCoverageMetric`.

    Raises:
        InputError: `reduction` is not known. During a run: the data lacks the decision, the label or an attribute.

    Example:
        >>> import torch
        >>> from monai_conformal import calibrate
        >>> from monai_conformal.transforms import ConformalDecisiond
        >>> labels = torch.arange(100) % 2
        >>> logits = 6 * torch.eye(2)[labels] - 3
        >>> calibration = calibrate({"alpha": 0.1}, logits=logits, labels=labels, classes=["mel", "nv"])
        >>> batch = {"pred": logits[:4], "label": torch.tensor([0, 1, 0, 0]), "sex": ["F", "F", "M", "M"]}
        >>> batch = ConformalDecisiond(calibration=calibration)(batch)
        >>> engine = Engine(lambda engine, batch: batch)
        >>> GroupCoverage(groups="sex").attach(engine, "coverage")
        >>> engine.run([batch]).metrics
        {'coverage': 0.75, 'coverage/sex=F': 1.0, 'coverage/sex=M': 0.5}
    """

    def __init__(
        self,
        reduction: Reduction = "mean",
        groups: Groups | None = None,
        decision_key: str = "decision",
        label_key: str = "label",
        demographics_key: str = "demographics",
    ) -> None:
        super().__init__(GroupCoverageMetric(reduction, groups, decision_key, label_key, demographics_key))


class GroupSetSize(_GroupHandler):
    """Measure the mean size of the prediction sets, overall and per group, in an engine.

    This is `GroupSetSizeMetric` as a handler. It adds a metric for each group, such as `set_size/sex=F`, and a value
    for each image to the `metric_details` that MONAI's `MetricsSaver` writes.

    It takes the same arguments as `GroupSetSizeMetric`.

    Raises:
        InputError: `reduction` is not known. During a run: the data lacks the decision or an attribute.
    """

    def __init__(
        self,
        reduction: Reduction = "mean",
        groups: Groups | None = None,
        decision_key: str = "decision",
        demographics_key: str = "demographics",
    ) -> None:
        super().__init__(GroupSetSizeMetric(reduction, groups, decision_key, demographics_key=demographics_key))


class GroupMaskRate(_GroupHandler):
    """Measure one of a segmentation's rates, overall and per group, in an engine.

    This is `GroupMaskRateMetric` as a handler. It adds a metric for each group, such as `missed/sex=F`.

    It takes the same arguments as `GroupMaskRateMetric`.

    Raises:
        InputError: `measure` or `reduction` is not known. During a run: the task is not a segmentation, or a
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
        super().__init__(GroupMaskRateMetric(measure, structure, reduction, groups, decision_key, demographics_key))


class GroupDisparity(_GroupHandler):
    """Measure how much a metric differs between groups, in an engine. This is `GroupDisparityMetric` as a handler.

    It takes the same arguments as `GroupDisparityMetric`.

    Raises:
        InputError: `measure` or `per` is not known. During a run: the data lacks the decision, the label or an
            attribute.
    """

    _lists_groups = False

    def __init__(
        self,
        measure: Measure = "coverage",
        per: Literal["groups", "pairs"] = "groups",
        groups: Groups | None = None,
        decision_key: str = "decision",
        label_key: str = "label",
        demographics_key: str = "demographics",
    ) -> None:
        super().__init__(GroupDisparityMetric(measure, per, groups, decision_key, label_key, demographics_key))
