"""Figures per group, and how far groups are apart."""

from typing import Literal

import torch
from torch import Tensor


def share_by_group(values: Tensor, index: Tensor, groups: int) -> Tensor:
    """The mean of `values` in each group; NaN for a group without cases."""
    index = index.to(values.device)
    sums = torch.zeros(groups, dtype=torch.float64, device=values.device).index_add_(0, index, values.double())
    return sums / torch.bincount(index, minlength=groups)


def mean_interval(total: float, count: int, squares: float | None = None) -> tuple[float, float]:
    """A two-sided 95% interval for the mean of `count` values from 0 to 1, or NaN without any.

    For values of 0 and 1 it is the exact one (Clopper and Pearson, 1934). Others get a narrower one if the sum of
    their `squares` is given.
    """
    from scipy.special import betaincinv  # slow to import

    if not count:
        return torch.nan, torch.nan
    low, high = (beta_shapes(total, count, squares, unseen) for unseen in (0, 1))
    return float(betaincinv(*low, 0.025)) if low[0] > 0 else 0, float(betaincinv(*high, 0.975)) if high[1] > 0 else 1


def beta_shapes(total: float, count: int, squares: float | None, unseen: int) -> tuple[float, float]:
    """The beta distribution that has the mean and variance of a randomly weighted mean of the values and `unseen`.

    Adding the most extreme value keeps an interval honest where a rare large loss has not been seen yet.
    """
    mean = (total + unseen) / (count + 1)
    spread = ((total if squares is None else squares) + unseen) / (count + 1) - mean**2
    weight = mean * (1 - mean) * (count + 2) / spread - 1 if spread > 0 else count + 1
    return mean * weight, (1 - mean) * weight


def auc_interval(with_it: Tensor, without_it: Tensor) -> tuple[float, float, float]:
    """The area under the ROC curve, and a 95% interval from DeLong's variance on the logit scale. NaN where unknown."""

    def placed(scores: Tensor, among: Tensor) -> Tensor:
        below, up_to = (
            torch.searchsorted(among.sort().values, scores.contiguous(), right=side) for side in (False, True)
        )
        return (below + up_to).double() / (2 * len(among))

    sides = placed(with_it, without_it), placed(without_it, with_it)
    auc = sides[0].mean()
    if min(map(len, sides)) < 2:
        return float(auc), torch.nan, torch.nan
    reach = 1.959964 * (sides[0].var() / len(with_it) + sides[1].var() / len(without_it)).sqrt() / (auc * (1 - auc))
    return float(auc), float((auc.logit() - reach).sigmoid()), float((auc.logit() + reach).sigmoid())


def disparity(per_group: Tensor, per: Literal["groups", "pairs"] = "groups") -> Tensor:
    """The summed absolute differences over all pairs of groups, NaN left out (Lu et al., 2022).

    Their equation divides it by the number of groups, their code by the number of pairs.
    """
    values = per_group[~per_group.isnan()]
    count = len(values) if per == "groups" else len(values) * (len(values) - 1) // 2
    return (values[:, None] - values).abs().sum() / 2 / max(count, 1)
