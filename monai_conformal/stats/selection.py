"""Select cases so that few of them are bad: Conformal Alignment (Gui, Jin and Ren, 2024), and a fixed threshold."""

from collections.abc import Sequence
from math import ceil, inf

import torch
from torch import Tensor

from monai_conformal.stats.ranks import as_written

_CANDIDATE_STEP = 5


def count_at_least(values: Tensor, thresholds: Tensor) -> Tensor:
    return len(values) - torch.searchsorted(values.sort().values, thresholds.contiguous())


def benjamini_hochberg(numerators: Tensor, denominator: int, fdr: float) -> Tensor:
    """Which of the p-values `numerators / denominator` are selected. In integers, so that one on the line is."""
    slope = as_written(fdr) * denominator / max(len(numerators), 1)
    ranked = enumerate(numerators.sort().values.tolist(), 1)
    under = (numerator for rank, numerator in ranked if numerator * slope.denominator <= rank * slope.numerator)
    return numerators <= max(under, default=0)


def stream_threshold(
    fitting: tuple[Tensor, Tensor], calibrating: tuple[Tensor, Tensor], fdr: float, confidence: float
) -> float | None:
    """The loosest score from which the share of bad cases is at most `fdr`, with that confidence; or None.

    Each part is (scores, is bad). The fitting part alone fixes the order of the tests, and the first failure ends
    them, so they need no correction for their number.
    """
    candidates = fitting[0].sort(descending=True).values[_CANDIDATE_STEP - 1 :: _CANDIDATE_STEP].unique_consecutive()
    if not len(candidates):
        return None
    candidates = candidates[int(_p_values_at(*fitting, candidates, fdr).argmin()) :]
    passed = int((_p_values_at(*calibrating, candidates, fdr) <= 1 - confidence).cumprod(0).sum())
    return float(candidates[passed - 1]) if passed else None


def on_average_threshold(
    samples: Sequence[tuple[Tensor, Tensor]], rate: float, start: float = -inf, fewest: int = 1
) -> float | None:
    """The lowest score from `start` up above which, averaged over calibrations, at most `rate` of the cases are bad.

    Each sample is (scores, is bad). Of its cases strictly above the threshold, V are bad and R is their number, and
    each sample must have (V + 1)/(R + 1) <= rate and R >= fewest. None means that no threshold does.
    The bound is on the mean over calibrations, in which one without a threshold counts as 0. It is not on the bad
    share of all their selections pooled.
    """
    bad = torch.cat([scores[is_bad] for scores, is_bad in samples]).double()
    candidates = torch.cat([bad.new_tensor([start]), bad[bad > start].unique()])
    holds = torch.ones_like(candidates, dtype=torch.bool)
    for scores, is_bad in samples:
        wrong, selected = (
            len(part) - torch.searchsorted(part.double().sort().values, candidates, right=True)
            for part in (scores[is_bad], scores)
        )
        holds &= keeps_on_average(wrong, selected, rate, fewest)
    return float(candidates[holds][0]) if holds.any() else None


def keeps_on_average(wrong: Tensor, selected: Tensor, rate: float, fewest: int) -> Tensor:
    exact = as_written(rate).limit_denominator(10**9)
    return ((wrong + 1) * exact.denominator <= (selected + 1) * exact.numerator) & (selected >= fewest)


def fewest_selected(fdr: float) -> int:
    """How many calibration cases must pass an on-average gate or rule-in, so that a few lucky ones don't open it."""
    return ceil(4 / as_written(fdr))


def binomial_p_values(wrong: Tensor, selected: Tensor, fdr: float) -> Tensor:
    from scipy.special import bdtr  # slow to import

    return torch.from_numpy(bdtr(wrong.cpu().numpy(), selected.cpu().numpy(), fdr))


def _p_values_at(scores: Tensor, is_bad: Tensor, thresholds: Tensor, fdr: float) -> Tensor:
    return binomial_p_values(count_at_least(scores[is_bad], thresholds), count_at_least(scores, thresholds), fdr)
