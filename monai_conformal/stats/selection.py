"""Select cases so that few of them are bad: Conformal Alignment (Gui, Jin and Ren, 2024), and a fixed threshold."""

from fractions import Fraction

import torch
from torch import Tensor

_CANDIDATE_STEP = 5


def count_at_least(values: Tensor, thresholds: Tensor) -> Tensor:
    return len(values) - torch.searchsorted(values.sort().values, thresholds.contiguous())


def benjamini_hochberg(numerators: Tensor, denominator: int, fdr: float) -> Tensor:
    """Which of the p-values `numerators / denominator` are selected. In integers, so that one on the line is."""
    slope = Fraction(repr(fdr)) * denominator / max(len(numerators), 1)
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
    candidates = candidates[int(_binomial_p_values(*fitting, candidates, fdr).argmin()) :]
    passed = int((_binomial_p_values(*calibrating, candidates, fdr) <= 1 - confidence).cumprod(0).sum())
    return float(candidates[passed - 1]) if passed else None


def _binomial_p_values(scores: Tensor, is_bad: Tensor, thresholds: Tensor, fdr: float) -> Tensor:
    from scipy.special import bdtr  # slow to import

    bad, cases = (count_at_least(part, thresholds).cpu().numpy() for part in (scores[is_bad], scores))
    return torch.from_numpy(bdtr(bad, cases, fdr))
