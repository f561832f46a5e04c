"""From the trials' counts to each group's figures."""

from collections.abc import Sequence
from math import isnan
from typing import Any

import torch
from torch import Tensor

from monai_conformal.audit.cohort import View
from monai_conformal.audit.counts import Counts, Share
from monai_conformal.calibration.fitted import Calibration
from monai_conformal.calibration.groups import group_name
from monai_conformal.stats.metrics import binomial_interval, disparity

Record = dict[str, Any]

QUANTILES = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95], dtype=torch.float64)  # of a box and its whiskers
_PER: tuple[Any, ...] = ("groups", "pairs")


def number(value: Tensor | float) -> float | None:
    """JSON has no NaN."""
    return None if isnan(value) else round(float(value), 6)


def mean_and_error(per_split: Tensor) -> tuple[Tensor, Tensor]:
    """Over the first axis, leaving out the splits in which a figure has no cases."""
    mean, splits = per_split.nanmean(dim=0), (~per_split.isnan()).sum(dim=0)
    return mean, ((per_split - mean).square().nansum(dim=0) / (splits - 1) / splits).sqrt()


def disparities(per_split: Tensor) -> Record:
    """The mean over splits, from (splits, groups)."""
    return {f"per_{per}": number(torch.stack([disparity(row, per) for row in per_split]).mean()) for per in _PER}


class _Rate:
    """A mean over the splits. Splits share their cases, so the counts and the interval are from the first alone."""

    def __init__(self, shares: Sequence[Share], is_size: bool = False) -> None:
        self.mean, self.error = mean_and_error(torch.stack([share.count.double() / share.of for share in shares]))
        self.first, self.is_size = shares[0], is_size

    def at(self, *where: int) -> Record:
        record: Record = {"mean": number(self.mean[where]), "error": number(self.error[where])}
        if self.is_size:
            return record
        count, of = int(self.first.count[where]), int(self.first.of[where])
        return record | {"count": count, "of": of, "interval": [*map(number, binomial_interval(count, of))]}


def group_records(calibration: Calibration, view: View, counts: Sequence[Counts]) -> list[Record]:
    """One for each group of the view, and a last one for everyone."""
    of_sets = {key: _Rate([each.sets[key] for each in counts], key == "set_size") for key in counts[0].sets}
    of_findings = {key: _Rate([each.findings[key] for each in counts]) for key in counts[0].findings}
    return [
        {
            "group": group,
            "name": group_name(group),
            "tested": int(counts[0].sets["set_size"].of[row]),
            **{key: rate.at(row) for key, rate in of_sets.items()},
            "findings": {
                name: {key: rate.at(row, column) for key, rate in of_findings.items()}
                for column, name in enumerate(calibration.findings)
            },
        }
        for row, group in enumerate([*view.groups, {}])
    ]
