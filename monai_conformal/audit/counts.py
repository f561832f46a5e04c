"""What happened to the cases of each group: how many were covered, missed, falsely ruled in or decided."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_conformal.calibration.decision import Decisions
from monai_conformal.calibration.fitted import Calibration, members_of
from monai_conformal.stats.findings import has_findings


@dataclass(frozen=True)
class Share:
    """`count` out of `of`. The first axis is the group, and the last group is everyone."""

    count: Tensor
    of: Tensor


@dataclass(frozen=True)
class Counts:
    """`sets` has shares per group, and `findings` per group and finding."""

    sets: dict[str, Share]
    findings: dict[str, Share]


def count(
    calibration: Calibration, decisions: Decisions, labels: Tensor, rows: Tensor, index: Tensor, groups: int
) -> Counts:
    """Over `rows` of the decisions. `index` gives every decision's group."""
    sets, labels, index = decisions.sets[rows], labels[rows], index[rows]

    def summed(values: Tensor) -> Tensor:
        sums = torch.zeros((groups, *values.shape[1:]), dtype=torch.long).index_add_(0, index, values.long())
        return torch.cat([sums, sums.sum(dim=0, keepdim=True)])

    cases = summed(torch.ones_like(index))
    of_sets = {"set_size": Share(summed(sets.sum(dim=1)), cases)}
    if labels.ndim == 1:  # nothing is promised for a multi-label set as a whole
        of_sets["coverage"] = Share(summed(sets.gather(1, labels[:, None])[:, 0]), cases)
    has = has_findings(labels, members_of(calibration.findings, calibration.classes, "cpu"))
    ruled_in, ruled_out = decisions.ruled_in[rows], decisions.ruled_out[rows]
    sick, caught, missed, alarmed, cleared = map(
        summed, (has, has & ruled_in, has & ruled_out, ~has & ruled_in, ~has & ruled_out)
    )
    well = cases[:, None] - sick
    of_findings = {
        "miss_rate": Share(missed, sick),
        "false_alarm_rate": Share(alarmed, well),
        "ruled_in_with": Share(caught, sick),
        "ruled_out_without": Share(cleared, well),
        "decided": Share(caught + missed + alarmed + cleared, sick + well),
        "positive_predictive_value": Share(caught, caught + alarmed),
        "negative_predictive_value": Share(cleared, cleared + missed),
    }
    return Counts(of_sets, of_findings)
