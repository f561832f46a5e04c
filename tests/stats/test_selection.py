from fractions import Fraction
from math import comb

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_conformal.stats.selection import benjamini_hochberg, count_at_least, stream_threshold
from tests.needs import DEVICES

RATES = st.sampled_from(["0.05", "0.1", "0.2", "0.3", "0.7"])
CASES = st.lists(st.tuples(st.integers(0, 12), st.sampled_from([False, False, False, True])), max_size=80)


def part(cases):
    return torch.tensor([s for s, _ in cases], dtype=torch.float64), torch.tensor([b for _, b in cases], dtype=bool)


@given(st.lists(st.integers(1, 30), max_size=30), RATES)
def test_benjamini_hochberg_is_its_definition(numerators, fdr):
    p, m = [Fraction(n, 30) for n in numerators], len(numerators)
    k = max((k for k in range(1, m + 1) if sum(x <= Fraction(fdr) * k / m for x in p) >= k), default=0)
    selected = benjamini_hochberg(torch.tensor(numerators, dtype=torch.long), 30, float(fdr))
    assert selected.tolist() == [x <= Fraction(fdr) * k / m for x in p]


@pytest.mark.parametrize("device", DEVICES)
def test_p_values_on_the_line_are_selected(device):
    assert 0.3 * 1 / 3 < 1 / 10  # as floats would have it
    assert benjamini_hochberg(torch.tensor([1, 9, 9], device=device), 10, 0.3).tolist() == [True, False, False]


@given(CASES, CASES, RATES)
def test_the_stream_threshold_is_its_definition(fitting, calibrating, fdr):
    def p_value(cases, threshold):
        above, rate = [bad for score, bad in cases if score >= threshold], Fraction(fdr)
        return sum(comb(len(above), k) * rate**k * (1 - rate) ** (len(above) - k) for k in range(sum(above) + 1))

    candidates, expected = sorted((score for score, _ in fitting), reverse=True)[4::5], None
    start = min(candidates, key=lambda threshold: p_value(fitting, threshold), default=None)
    for threshold in (candidate for candidate in candidates if candidate <= start):
        if p_value(calibrating, threshold) > Fraction("0.123"):
            break
        expected = threshold
    assert stream_threshold(part(fitting), part(calibrating), float(fdr), 0.877) == expected


def simulated(random, count):
    """A draft of score s is aligned with probability s ** 1.2, which makes 45% of them."""
    scores = random.random(count)
    return torch.from_numpy(scores), torch.from_numpy(random.random(count) > scores**1.2)


def released_in_batches(random, size, batches):
    (known, is_bad), (scores, bad) = simulated(random, 1000), simulated(random, size * batches)
    numerators = 1 + count_at_least(known[is_bad], scores)
    return torch.stack([benjamini_hochberg(batch, 1001, 0.1) for batch in numerators.split(size)]), bad.view(-1, size)


def test_batches_of_one_keep_their_own_bound_and_fail_the_reader():
    """This is what stream mode is for."""
    random = np.random.default_rng(0)
    released, bad = map(torch.cat, zip(*(released_in_batches(random, 1, 300) for _ in range(40)), strict=True))
    assert (released & bad).double().mean() < 0.1 + 0.01
    assert (released & bad).sum() / released.sum() > 0.2


@pytest.mark.parametrize("fdr", [0.1, 0.3])
def test_a_stream_threshold_is_too_loose_at_most_as_often_as_allowed(fdr):
    random = np.random.default_rng(1)
    found = [stream_threshold(simulated(random, 1000), simulated(random, 2000), fdr, 0.9) for _ in range(500)]
    risks = np.array([1 - (1 - t**2.2) / 2.2 / (1 - t) for t in found if t is not None])
    assert len(risks) > 300
    assert (risks > fdr).sum() / 500 <= 0.1 + 3 * (0.09 / 500) ** 0.5
    assert risks.mean() > 0.6 * fdr
