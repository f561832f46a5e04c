"""What would open a gate that releases nothing: the other kind of promise, a looser rate, or more references."""

from collections.abc import Iterator, Sequence
from math import ceil

import torch
from torch import Tensor

from monai_conformal.gate.policy import GatePolicy
from monai_conformal.notes import percent
from monai_conformal.stats.selection import (
    binomial_p_values,
    count_at_least,
    fewest_selected,
    keeps_on_average,
    on_average_threshold,
)

NO_RETRIES = (
    "Trying rates or adding reference reports until a gate opens voids its bound. Decide on one change and calibrate "
    "once, ideally on new reference reports."
)

_LOOSEST_PERCENT = 50
_MOST_GROWTH = 20


def remedies(policy: GatePolicy, bad: Sequence[float], good: Sequence[float], references: float) -> Iterator[str]:
    """For a group without a threshold, from its calibration scores. `references` gave those, with the fitting ones.

    A looser rate is the lowest whole percent, up to 50%, at which the on-average rule finds a threshold.
    """
    scores = torch.tensor([*bad, *good], dtype=torch.float64)
    is_bad = torch.arange(len(scores)) < len(bad)
    looser = (step / 100 for step in range(1, _LOOSEST_PERCENT + 1) if step / 100 > policy.fdr)
    for fdr in (policy.fdr, *looser):
        threshold = on_average_threshold([(scores, is_bad)], fdr, fewest=fewest_selected(fdr))
        if threshold is not None:
            keys = ["confidence: on_average"] * bool(policy.stream_confidence) + [f"fdr: {fdr:g}"] * (fdr > policy.fdr)
            yield (
                f"With {' and '.join(f'`{key}`' for key in keys)}, {int((scores > threshold).sum()):,} of these "
                f"{len(scores):,} drafts would pass."
                + " That bound holds on average over calibrations, not for each one."
                * bool(policy.stream_confidence)
            )
            break
    if growth := _growth(policy, scores, is_bad):
        yield (
            f"About {ceil(growth * references):,} references in place of {round(references):,} may open the gate with "
            f"this policy, "
            "if the new drafts are like these. That is a rough estimate."
        )
    elif len(scores) < policy.drafts_needed:
        lacking = policy.drafts_needed - len(scores)
        yield f"The gate needs at least {lacking:,} more eligible calibration drafts, and they must be good ones."
    else:
        yield (
            f"More references are unlikely to open the gate at {percent(policy.fdr)}: too many of even its best-scored "
            "drafts are wrong. You need a better drafter, or features that separate good drafts from wrong ones better."
        )


def _growth(policy: GatePolicy, scores: Tensor, is_bad: Tensor) -> int | None:
    """The least multiple of these drafts at which some threshold would pass."""
    candidates = scores.unique()
    # That the top few are good may be luck.
    candidates = candidates[count_at_least(scores, candidates) >= min(fewest_selected(policy.fdr), len(scores) / 2)]
    wrong, selected = (count_at_least(part, candidates) for part in (scores[is_bad], scores))
    for growth in range(2, _MOST_GROWTH + 1):
        if confidence := policy.stream_confidence:
            holds = binomial_p_values(growth * wrong, growth * selected, policy.fdr) <= 1 - confidence
        else:
            holds = keeps_on_average(growth * wrong, growth * selected, policy.fdr, policy.drafts_needed)
        if holds.any():
            return growth
    return None
