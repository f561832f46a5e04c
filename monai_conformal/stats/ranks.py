"""Which order statistic keeps a promise, computed exactly."""

from bisect import bisect_left
from fractions import Fraction
from functools import lru_cache
from math import ceil, floor

# A probability that equals the confidence must not fail by rounding.
_ROUNDING = 1e-12


@lru_cache(maxsize=4096)
def tail_rank(cases: int, rate: float, confidence: float | None = None) -> int:
    """The largest j such that a new case falls beyond the j-th most extreme of `cases` at most at `rate`.

    Zero means that no threshold can promise it. A set's threshold is the k-th smallest score, k = cases + 1 - j.
    With `confidence`, the rate holds for this very sample with that probability (Vovk, 2012).
    """
    if confidence is None:
        return floor((cases + 1) * as_written(rate))
    return bisect_left(range(1, cases + 1), True, key=lambda j: _at_least(j, cases, rate) < confidence - _ROUNDING)


@lru_cache(maxsize=4096)
def cases_needed(rate: float, confidence: float | None = None) -> int:
    """The fewest cases with which `rate` can be promised."""
    if confidence is None:
        return ceil(1 / as_written(rate)) - 1
    return 1 + bisect_left(range(1, 2**62), True, key=lambda n: _at_least(1, n, rate) >= confidence - _ROUNDING)


def complement(share: float) -> float:
    """1 - share as the user would write it: 0.01 for 0.99."""
    return float(1 - as_written(share))


def as_written(rate: float) -> Fraction:
    """The rate as the exact decimal that the user typed: 1/10 for 0.1."""
    return Fraction(repr(rate))


def _at_least(successes: int, trials: int, rate: float) -> float:
    from scipy.special import betainc  # slow to import, and only `confidence` needs it

    return float(betainc(successes, trials - successes + 1, rate))
