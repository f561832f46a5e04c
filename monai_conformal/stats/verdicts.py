"""What the losses of labelled cases say about a promise that their mean is at most some rate."""

from math import floor
from typing import Literal, NamedTuple

from monai_conformal.stats.metrics import beta_shapes, mean_interval
from monai_conformal.stats.ranks import tail_rank

Verdict = Literal["broken", "past", "too_few", "near", "holds"]

LEVEL = 0.05  # the chance that any of the promises judged together is wrongly called broken
# A calibration aims right at its rate, so no number of cases shows a rate below it. They can rule out this multiple.
_SLACK = 2


class Losses(NamedTuple):
    """The sum of `of` losses from 0 to 1, and that of their squares unless each is 0 or 1."""

    total: float
    of: int
    squares: float | None = None


def chance_of(losses: Losses, rate: float, calibrated_on: int = 0, confidence: float | None = None) -> float:
    """How likely losses this large are although the promise is kept.

    One calibration's own rate may lie above the target by chance, the more so the fewer cases it was `calibrated_on`.
    """
    from scipy.stats import beta, betabinom, binom  # slow to import

    j = tail_rank(calibrated_on, rate, confidence) if calibrated_on else 0
    if losses.squares is not None:
        weight = calibrated_on / (calibrated_on + losses.of) if j else 1
        return float(beta.cdf(rate, *(weight * shape for shape in beta_shapes(*losses, 0))))
    if j:
        return float(betabinom.sf(floor(losses.total) - 1, losses.of, j, calibrated_on + 1 - j))
    return float(binom.sf(floor(losses.total) - 1, losses.of, rate))


def verdict_on(
    losses: Losses, rate: float, level: float, calibrated_on: int, confidence: float | None = None, exposed: float = 1
) -> Verdict:
    """Where the 95% interval lies wholly above the rate: "broken" if luck explains it at most at `level`, else "past".

    Where the interval ends below twice the rate: "holds" if the mean is within the rate, else "near". Only the share
    `exposed` of the cases could have had a loss, so the others do not speak for the promise.
    """
    if losses.of and mean_interval(*losses)[0] > rate:
        return "broken" if chance_of(losses, rate, calibrated_on, confidence) <= level else "past"
    of = floor(losses.of * exposed)
    if losses.total >= of:
        return "too_few"
    low, high = mean_interval(losses.total, of, losses.squares)
    if low > rate or high > min(_SLACK * rate, (1 + rate) / 2):
        return "too_few"
    return "holds" if losses.total <= rate * of + 1e-9 else "near"
