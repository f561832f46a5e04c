"""Calibrate and decide just as the product does, on random halves or with a given calibration."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from monai_conformal.audit.cohort import Cohort
from monai_conformal.audit.counts import Counts, count
from monai_conformal.calibration.deciding import decide
from monai_conformal.calibration.fitted import Calibration
from monai_conformal.calibration.fitting import fit
from monai_conformal.calibration.grounds import grounds_for
from monai_conformal.calibration.policy import Policy


@dataclass(frozen=True)
class Trial:
    """`counts` has, per unit, one for each view. `can_rule_out` is per group of the policy and finding."""

    counts: dict[str, list[Counts]]
    can_rule_out: Tensor


def trial(cohort: Cohort, calibration: Calibration, rows: Tensor) -> Trial:
    decisions, labels = decide(calibration, cohort.cases.only(rows)), cohort.labels[rows]
    units = {"patients": cohort.chosen[rows], "images": torch.ones_like(rows, dtype=torch.bool)}
    counts = {
        unit: [count(calibration, decisions, labels, kept, view.index[rows], len(view.groups)) for view in cohort.views]
        for unit, kept in units.items()
    }
    used = [grounds_for(calibration, group).thresholds for group in cohort.views[0].groups]
    can = [
        [bool(own and own.findings[name].rule_out_below is not None) for name in calibration.findings] for own in used
    ]
    return Trial(counts, torch.tensor(can, dtype=torch.bool))


def split_trials(cohort: Cohort, policy: Policy, splits: int, seed: int) -> Iterator[Trial]:
    for place in cohort.places(splits, seed):
        old, new = (half.nonzero()[:, 0] for half in (place < 0.5, place >= 0.5))
        with warnings.catch_warnings(action="ignore"):  # those that concern the whole table have been given
            calibration = fit(policy, cohort.cases.only(old), cohort.labels[old])
        yield trial(cohort, calibration, new)
