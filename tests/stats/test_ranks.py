from fractions import Fraction
from math import comb

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_conformal.stats.ranks import cases_needed, tail_rank
from monai_conformal.stats.sets import kth_smallest

percentages = st.integers(1, 99)


@pytest.mark.parametrize(("cases", "alpha", "k"), [(19, 0.1, 18), (9, 0.7, 3), (5, 0.1, 6), (99, 0.29, 71)])
def test_the_rank_is_exact_where_floating_point_is_not(cases, alpha, k):
    assert cases + 1 - tail_rank(cases, alpha) == k


def test_cases_needed():
    assert (cases_needed(0.1), cases_needed(0.05), cases_needed(0.05, 0.9)) == (9, 19, 45)


@given(st.integers(0, 60), percentages, percentages)
def test_with_confidence_the_rank_is_the_largest_that_the_binomial_allows(n, rate, confidence):
    p, c = Fraction(rate, 100), Fraction(confidence, 100)
    allowed = [j for j in range(n + 1) if sum(comb(n, i) * p**i * (1 - p) ** (n - i) for i in range(j, n + 1)) >= c]
    assert tail_rank(n, rate / 100, confidence / 100) == max(allowed)


@given(percentages, st.none() | percentages)
def test_the_cases_needed_are_just_enough(rate, confidence):
    promise = (rate / 100, confidence and confidence / 100)
    needed = cases_needed(*promise)
    assert tail_rank(needed, *promise) >= 1
    assert tail_rank(needed - 1, *promise) == 0


def test_more_scores_than_torch_quantile_takes():
    count = 2**24 + 3
    scores = torch.zeros(count, 2, dtype=torch.float64)
    scores[:, 1] = -(torch.arange(count) * 7919 % count)
    assert kth_smallest(scores, count - 1) == (0, -(count - 2))
