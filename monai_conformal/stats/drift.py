"""A conformal test martingale (Vovk et al., 2003), mixed over the time at which a change may begin."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

import numpy as np

_SLOPES = np.array([-1, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 1])
_POWERS = np.array([0.3, 0.6, 0.85])
_SMALLEST = 1e-12
_MOST_CAPITAL = 1e100  # less capital is always valid, and this stays finite


class Ranks:
    """Conformal p-values, which are independent and uniform if all scores are exchangeable."""

    def __init__(self, reference: Iterable[float] = ()) -> None:
        self._scores = sorted(reference)

    def p_value(self, score: float, tie_breaker: float) -> float:
        """`tie_breaker` is uniform on [0, 1), and independent of all else."""
        below, up_to = bisect_left(self._scores, score), bisect_right(self._scores, score)
        # The new score joins the others: ranked among the reference alone, the p-values would be dependent.
        self._scores.insert(up_to, score)
        return (len(self._scores) - 1 - up_to + tie_breaker * (up_to - below + 1)) / len(self._scores)


class Martingale:
    """If all scores are exchangeable, the chance that `value` ever reaches c is at most 1/c (Ville's inequality).

    `reference` holds earlier scores, on which nothing is bet.
    """

    def __init__(self, reference: Iterable[float] = ()) -> None:
        self.cases = 0
        self.value = self.highest = 1.0
        self._ranks = Ranks(reference)
        self._capital = np.zeros(len(_SLOPES) + 2 * len(_POWERS))

    def add(self, score: float, tie_breaker: float) -> float:
        """Bet on a new score, and return its p-value."""
        return self.bet(self._ranks.p_value(score, tie_breaker))

    def bet(self, p_value: float) -> float:
        self.cases += 1
        # 1/(n(n+1)) of the first capital starts to bet at the n-th case, and 1/(n+1) is still waiting after it.
        self._capital += 1 / (self.cases * (self.cases + 1))
        np.minimum(self._capital * _payoffs(p_value), _MOST_CAPITAL, out=self._capital)
        self.value = float(self._capital.mean()) + 1 / (self.cases + 1)
        self.highest = max(self.highest, self.value)
        return p_value


def _payoffs(p_value: float) -> np.ndarray:
    """Each has the mean 1 for a uniform p-value. Slopes gain from a shift, and powers from a heavier tail."""
    low, high = max(p_value, _SMALLEST), max(1 - p_value, _SMALLEST)
    tails = [_POWERS * side ** (_POWERS - 1) for side in (low, high)]
    return np.concatenate([1 + _SLOPES * (1 - 2 * p_value), *tails])
