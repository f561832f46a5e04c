import numpy as np
import pytest

from monai_conformal.stats.ranks import tail_rank
from monai_conformal.stats.verdicts import LEVEL, Losses, verdict_on


@pytest.mark.parametrize(
    ("losses", "calibrated_on", "exposed", "verdict"),
    [
        (Losses(0, 0), 500, 1, "too_few"),
        (Losses(0, 9), 500, 1, "too_few"),
        (Losses(2, 9), 500, 1, "too_few"),
        (Losses(0, 17), 500, 1, "holds"),
        (Losses(10, 100), 500, 1, "holds"),
        (Losses(11, 100), 500, 1, "near"),
        (Losses(10, 100), 500, 0.4, "too_few"),
        (Losses(0, 100), 500, 0, "too_few"),
        (Losses(200, 1000), 500, 1, "broken"),
        (Losses(200, 1000), 9, 1, "past"),
        (Losses(1.8, 30), 500, 1, "too_few"),
        (Losses(1.8, 30, 30 * 0.06**2), 500, 1, "holds"),
        (Losses(9, 30, 30 * 0.3**2), 500, 1, "broken"),
    ],
)
def test_verdicts_on_a_rate_of_a_tenth(losses, calibrated_on, exposed, verdict):
    assert verdict_on(losses, 0.1, LEVEL, calibrated_on, exposed=exposed) == verdict


def test_kept_promises_are_seldom_called_broken_although_many_are_past_their_target():
    random, cases, promises, j = np.random.default_rng(0), 29, 10, tail_rank(29, 0.1)
    errors = random.binomial(1000, random.beta(j, cases + 1 - j, size=(200, promises)))
    told = {n: verdict_on(Losses(n, 1000), 0.1, LEVEL / promises, cases) for n in np.unique(errors).tolist()}
    pages = [{told[n] for n in page} for page in errors.tolist()]
    assert np.mean(["past" in page for page in pages]) > 0.9
    assert np.mean(["broken" in page for page in pages]) <= LEVEL + 2 * (LEVEL / 200) ** 0.5


@pytest.mark.parametrize("of", [10, 30, 100, 1000])
def test_twice_the_promised_errors_seldom_pass(of):
    errors = np.random.default_rng(of).binomial(of, 0.2, size=2000).tolist()
    passes = {n: verdict_on(Losses(n, of), 0.1, 0, 500) in ("holds", "near") for n in set(errors)}
    assert np.mean([passes[n] for n in errors]) <= 0.035
