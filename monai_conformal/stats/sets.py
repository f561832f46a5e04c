"""Prediction sets: LAC (Sadinle et al., 2019), APS (Romano et al., 2020), RAPS (Angelopoulos et al., 2021), ordinal.

A score is `penalty + 1 - remaining`, where `remaining` is the probability mass not yet gathered. A confident network
makes that sum round to 1, so a score is kept as the pair (penalty, log of remaining) and never added up.
"""

from dataclasses import dataclass
from math import exp
from typing import Literal

import torch
from torch import Tensor

# Stands for the log of zero, and can be written to JSON.
LOG_ZERO = -1e30
# Rounding differs between devices and batch sizes. Within this much of a threshold, the cautious side wins.
TOLERANCE = 1e-9


@dataclass(frozen=True)
class SetRule:
    kind: Literal["lac", "aps", "ordinal"]
    raps_lambda: float = 0.0
    raps_k_reg: int = 0

    def penalty(self, rank: Tensor) -> Tensor:
        return self.raps_lambda * (rank - self.raps_k_reg).clamp(min=0).double()


def log_probabilities(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """In float64. A row that holds NaN or +inf comes out as NaN."""
    return (logits.double() / temperature).log_softmax(dim=1)


def true_class_scores(rule: SetRule, log_p: Tensor, labels: Tensor, u: Tensor) -> Tensor:
    """(cases, 2): the penalty and the log of the remaining mass. `u` is the share of the class's own mass gathered."""
    label = labels[:, None]
    own = log_p.gather(1, label)
    if rule.kind == "lac":
        remaining = own[:, 0]
    elif rule.kind == "ordinal":
        order = _interval_order(log_p)
        remaining = _remaining_along(log_p.gather(1, order), u)[order == label]
    else:
        others = log_p.masked_fill(log_p > own, -torch.inf).scatter_(1, label, -torch.inf).logsumexp(dim=1)
        remaining = torch.logaddexp(others, own[:, 0] + torch.log1p(-u))
    penalty = rule.penalty(1 + (log_p > own).sum(dim=1)) if rule.raps_lambda else torch.zeros_like(remaining)
    return torch.stack([penalty, remaining.clamp(min=LOG_ZERO)], dim=1)


def class_scores(rule: SetRule, log_p: Tensor, u: Tensor) -> Tensor:
    """(cases, classes): single numbers in the order of the scores. With a penalty they compare within one call only."""
    if rule.kind == "lac":
        return -log_p.clamp(min=LOG_ZERO)
    if rule.kind == "ordinal":
        order = _interval_order(log_p)
        return torch.empty_like(log_p).scatter_(1, order, -_remaining_along(log_p.gather(1, order), u))
    ascending = log_p.sort(dim=1).values
    likelier = log_p.shape[1] - torch.searchsorted(ascending, log_p.contiguous(), right=True)
    scores = -_remaining_along(ascending.flip(1), u).gather(1, likelier)
    if not rule.raps_lambda:
        return scores
    rounded, exact = (
        each.unique(return_inverse=True)[1] for each in (rule.penalty(likelier + 1) - (-scores).exp(), scores)
    )
    return (rounded * scores.numel() + exact).unique(return_inverse=True)[1].double()


def kth_smallest(scores: Tensor, k: int) -> tuple[float, float]:
    """The k-th smallest of `true_class_scores`, counted from 1."""
    if not scores[:, 0].any():
        return 0.0, -float((-scores[:, 1]).kthvalue(k).values)
    scores = scores[scores[:, 1].argsort(descending=True)]
    penalty, remaining = scores[(scores[:, 0] - scores[:, 1].exp()).argsort(stable=True)[k - 1]].tolist()
    return penalty, remaining


def score_order(penalty: float, log_remaining: float) -> tuple[float, float]:
    """A key that sorts single scores as `kth_smallest` does."""
    return penalty - exp(log_remaining), -log_remaining


def prediction_sets(rule: SetRule, log_p: Tensor, thresholds: Tensor, u: Tensor) -> Tensor:
    """(cases, classes): whether a class scores at most its case's threshold, or is the top class."""
    if rule.kind == "lac":
        return (log_p.clamp(min=LOG_ZERO) >= thresholds[:, 1:] - TOLERANCE) | (log_p == log_p.amax(1, keepdim=True))
    if rule.kind == "ordinal":
        order = _interval_order(log_p)
        within = _within(rule, _remaining_along(log_p.gather(1, order), u), thresholds)
        return torch.zeros_like(within).scatter_(1, order, within)
    descending = log_p.sort(dim=1, descending=True).values
    within = _within(rule, _remaining_along(descending, u), thresholds)
    # Equally likely classes share the score of the first of them, so the set ends at a probability, not a position.
    return log_p >= descending.gather(1, within.sum(dim=1, keepdim=True) - 1)


def _within(rule: SetRule, remaining: Tensor, thresholds: Tensor) -> Tensor:
    least = thresholds[:, 1:]
    if rule.raps_lambda:
        # Only the difference of the penalties is added, so equal penalties leave a tiny remaining mass intact.
        excess = rule.penalty(torch.arange(1, remaining.shape[1] + 1, device=remaining.device)) - thresholds[:, :1]
        remaining = torch.logaddexp(remaining, (-excess).clamp(min=0).log())
        least = torch.logaddexp(least, excess.clamp(min=0).log())
    within = remaining >= least - TOLERANCE
    within[:, 0] = True
    return within


def _remaining_along(log_p: Tensor, u: Tensor) -> Tensor:
    """For classes in the order in which they join: the log of the mass after each, and 1 - u of its own."""
    after = torch.nn.functional.pad(log_p[:, 1:].flip(1).logcumsumexp(dim=1).flip(1), (0, 1), value=-torch.inf)
    return torch.logaddexp(after, log_p + torch.log1p(-u)[:, None]).clamp(min=LOG_ZERO)


def _interval_order(log_p: Tensor) -> Tensor:
    """The grades as they join an interval that grows by its likelier neighbour. Ties go to the lower grade."""
    last = log_p.shape[1] - 1
    low = high = log_p.argmax(dim=1, keepdim=True)
    order = [low]
    for _ in range(last):
        below, above = log_p.gather(1, (low - 1).clamp(min=0)), log_p.gather(1, (high + 1).clamp(max=last))
        down = (low > 0) & ((high == last) | (below >= above))
        low, high = low - down.long(), high + (~down).long()
        order.append(torch.where(down, low, high))
    return torch.cat(order, dim=1)
