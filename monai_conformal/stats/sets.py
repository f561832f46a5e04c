"""Prediction sets: LAC (Sadinle et al., 2019), APS (Romano et al., 2020), RAPS (Angelopoulos et al., 2021), ordinal.

A score is `penalty + 1 - remaining`, where `remaining` is the probability mass not yet gathered. A confident network
makes that sum round to 1, so a score is kept as the pair (penalty, log of remaining) and never added up.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import exp
from typing import Literal

import torch
from torch import Tensor

from monai_conformal.stats.kernels import (
    as_arrays,
    as_tensor,
    ascending,
    by_columns,
    exp_below,
    first_chosen,
    highest,
    in_blocks,
    kth,
    masses_up_to,
    weighted_means,
)

# Stands for the log of zero, and can be written to JSON.
LOG_ZERO = -1e30
# Rounding differs between devices and batch sizes. Within this much of a threshold, the cautious side wins.
TOLERANCE = 1e-9
# Masses are summed as they are, which is quick. Below this they would vanish, and are summed as logs.
_LOG_UNDERFLOW = -600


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


def true_class_scores(rule: SetRule, logits: Tensor, labels: Tensor, u: Tensor) -> Tensor:
    """(cases, 2): the penalty and the log of the remaining mass. `u` is the share of the class's own mass gathered."""
    return in_blocks(partial(_true_class_scores, rule), logits, labels[:, None], u[:, None])


def _true_class_scores(rule: SetRule, logits: Tensor, label: Tensor, u: Tensor) -> Tensor:
    own = logits.gather(1, label)
    if rule.kind == "lac":
        remaining = log_probabilities(logits).gather(1, label)[:, 0]
    elif rule.kind == "ordinal":
        order = _interval_order(logits)
        remaining = _remaining_along(log_probabilities(logits).gather(1, order), u[:, 0])[order == label]
    else:
        mass = exp_below(logits, highest(logits))
        share = logits.to(torch.float64, copy=True).le_(own.double()).scatter_(1, label, 1 - u)
        remaining = weighted_means(share, mass).log_()
        deep = (remaining < _LOG_UNDERFLOW).nonzero()[:, 0]
        if len(deep := deep[share.index_select(0, deep).sum(dim=1) > 0]):  # after the last class, nothing does remain
            remaining[deep] = (log_probabilities(logits[deep]) + share[deep].log()).logsumexp(dim=1)
    penalty = rule.penalty(1 + (logits > own).sum(dim=1)) if rule.raps_lambda else torch.zeros_like(remaining)
    return torch.stack([penalty, remaining.clamp(min=LOG_ZERO)], dim=1)


def class_scores(rule: SetRule, log_p: Tensor, u: Tensor) -> Tensor:
    """(cases, classes): single numbers in the order of the scores. With a penalty they compare within one call only."""
    if rule.kind == "lac":
        return -log_p.clamp(min=LOG_ZERO)
    if rule.kind == "ordinal":
        order = _interval_order(log_p)
        return torch.empty_like(log_p).scatter_(1, order, -_remaining_along(log_p.gather(1, order), u))
    ordered = ascending(log_p)
    likelier = log_p.shape[1] - torch.searchsorted(ordered, log_p.contiguous(), right=True)
    scores = -_remaining_along(ordered.flip(1), u).gather(1, likelier)
    if not rule.raps_lambda:
        return scores
    rounded = _ranks(rule.penalty(likelier + 1) - (-scores).exp())
    return _ranks(rounded * scores.numel() + _ranks(scores)).double()


def _ranks(values: Tensor) -> Tensor:
    ranks: Tensor = values.unique(return_inverse=True)[1]
    return ranks


def kth_smallest(scores: Tensor, k: int) -> tuple[float, float]:
    """The k-th smallest of `true_class_scores`, counted from 1."""
    _, [penalties] = as_arrays(scores[:, 0])
    if not penalties.any():
        return 0.0, kth(scores[:, 1], len(scores) + 1 - k)
    scores = scores[scores[:, 1].argsort(descending=True)]
    penalty, remaining = scores[(scores[:, 0] - scores[:, 1].exp()).argsort(stable=True)[k - 1]].tolist()
    return penalty, remaining


def score_order(penalty: float, log_remaining: float) -> tuple[float, float]:
    """A key that sorts single scores as `kth_smallest` does."""
    return penalty - exp(log_remaining), -log_remaining


def prediction_sets(rule: SetRule, logits: Tensor, thresholds: Tensor, u: Tensor) -> Tensor:
    """(cases, classes): whether a class scores at most its case's threshold, or is the top class."""
    return in_blocks(partial(_prediction_sets, rule), logits, thresholds, u)


def _prediction_sets(rule: SetRule, logits: Tensor, thresholds: Tensor, u: Tensor) -> Tensor:
    if rule.kind == "lac":
        within = log_probabilities(logits).clamp(min=LOG_ZERO) >= thresholds[:, 1:] - TOLERANCE
        return within | (logits == logits.amax(dim=1, keepdim=True))
    if rule.kind == "ordinal":
        order = _interval_order(logits)
        within = _within(rule, _remaining_along(log_probabilities(logits).gather(1, order), u), thresholds)
        return torch.zeros_like(within).scatter_(1, order, within)
    xp, (scores, pairs, gathered) = as_arrays(logits, thresholds, u)
    scores, least = by_columns(scores), pairs[:, 1:]
    ordered = ascending(scores)
    if rule.raps_lambda or ((least < _LOG_UNDERFLOW) & (least > LOG_ZERO)).any():
        remaining = _remaining_along(log_probabilities((ordered := as_tensor(ordered)).flip(1)), u)
        size = _within(rule, remaining, thresholds).sum(dim=1, keepdim=True)
        return logits >= ordered.gather(1, logits.shape[1] - size)
    remaining, whole = masses_up_to(ordered, 1 - gathered[:, None])  # once each class has joined
    joins = remaining >= xp.exp(least - TOLERANCE) * whole
    joins[:, -1] = True
    # Equally likely classes share the score of the first of them, so the set ends at a logit, not a position.
    return as_tensor(scores >= first_chosen(ordered, joins))


def per_class_sets(rule: SetRule, logits: Tensor, thresholds: Tensor, u: Tensor) -> Tensor:
    """As `prediction_sets`, with thresholds of the shape (cases, classes, 2)."""
    log_p = log_probabilities(logits)
    remaining = -class_scores(replace(rule, raps_lambda=0), log_p, u)
    rank = 1 + log_p.shape[1] - torch.searchsorted(ascending(log_p), log_p.contiguous(), right=True)
    return _at_most(rule, rank, remaining, *thresholds.unbind(dim=2)) | (rank == 1)


def _within(rule: SetRule, remaining: Tensor, thresholds: Tensor) -> Tensor:
    rank = torch.arange(1, remaining.shape[1] + 1, device=remaining.device)
    within = _at_most(rule, rank, remaining, thresholds[:, :1], thresholds[:, 1:])
    within[:, 0] = True
    return within


def _at_most(rule: SetRule, rank: Tensor, remaining: Tensor, penalty: Tensor, least: Tensor) -> Tensor:
    """Whether the score of a class with this rank and remaining mass is at most the threshold (penalty, least)."""
    if rule.raps_lambda:
        # Only the difference of the penalties is added, so equal penalties leave a tiny remaining mass intact.
        excess = rule.penalty(rank) - penalty
        remaining = torch.logaddexp(remaining, (-excess).clamp(min=0).log())
        least = torch.logaddexp(least, excess.clamp(min=0).log())
    return remaining >= least - TOLERANCE


def _remaining_along(log_p: Tensor, u: Tensor) -> Tensor:
    """For classes in the order in which they join: the log of the mass after each, and 1 - u of its own."""
    after = torch.nn.functional.pad(log_p[:, 1:].flip(1).logcumsumexp(dim=1).flip(1), (0, 1), value=-torch.inf)
    return torch.logaddexp(after, log_p + torch.log1p(-u)[:, None]).clamp(min=LOG_ZERO)


def _interval_order(logits: Tensor) -> Tensor:
    """The grades as they join an interval that grows by its likelier neighbour. Ties go to the lower grade."""
    last = logits.shape[1] - 1
    low = high = logits.argmax(dim=1, keepdim=True)
    order = [low]
    for _ in range(last):
        below, above = logits.gather(1, (low - 1).clamp(min=0)), logits.gather(1, (high + 1).clamp(max=last))
        down = (low > 0) & ((high == last) | (below >= above))
        low, high = low - down.long(), high + (~down).long()
        order.append(torch.where(down, low, high))
    return torch.cat(order, dim=1)
