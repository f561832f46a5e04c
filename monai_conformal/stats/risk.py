"""Conformal risk control: how much loss a calibration may have, for a loss from 0 to 1."""

from bisect import bisect_left
from functools import lru_cache
from math import exp, floor

from monai_conformal.stats.ranks import as_written, cases_needed


@lru_cache(maxsize=4096)
def allowed_steps(cases: int, steps: int, rate: float, confidence: float | None = None) -> int | None:
    """The largest summed loss, in units of 1/`steps`, with which a new case's loss averages at most `rate`.

    None means that no loss is small enough. The rule is that of Angelopoulos et al. (2022). With `confidence`, the
    rate holds for this very sample with that probability, by the Hoeffding-Bentkus bound (Bates et al., 2021).
    """
    if cases < cases_needed(rate, confidence):
        return None
    if confidence is None:
        return floor(steps * ((cases + 1) * as_written(rate) - 1))
    totals = range(1, floor(steps * cases * rate))
    return bisect_left(totals, True, key=lambda total: _p_value(total, cases, steps, rate) > 1 - confidence)


def _p_value(total: int, cases: int, steps: int, rate: float) -> float:
    from scipy.special import bdtr, rel_entr  # slow to import, and only `confidence` needs them

    mean = total / steps / cases
    hoeffding = exp(-cases * (rel_entr(mean, rate) + rel_entr(1 - mean, 1 - rate)))
    return min(hoeffding, exp(1) * float(bdtr(-(-total // steps), cases, rate)))
