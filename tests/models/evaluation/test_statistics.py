"""Spearman's correlation, checked against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pathrank_models.evaluation.statistics import compute_spearman, correlate_ranks


@pytest.mark.parametrize("size", [3, 4, 5, 6, 7, 30, 31, 2001])
def test_spearman_with_ties_matches_scipy(size):
    rng = np.random.default_rng(size)
    x = np.arange(size) % 11
    y = np.round(0.03 * x + rng.normal(size=size), 1)
    assert compute_spearman(x, y) == pytest.approx(tuple(stats.spearmanr(x, y)), abs=1e-7)


@pytest.mark.parametrize(("x", "y"), [([], []), ([1, 2], [1, 2]), ([1, 2, 3], [5, 5, 5])])
def test_spearman_is_zero_for_short_or_constant_samples(x, y):
    assert compute_spearman(x, y) == (0, 1)


@given(st.permutations(range(1, 9)))
def test_correlation_of_two_orders_matches_scipy(ranks):
    expected = stats.spearmanr(ranks, range(8)).statistic
    assert correlate_ranks(range(1, 9), ranks) == pytest.approx(expected, abs=1e-12)


def test_correlation_of_two_orders_is_defined_for_two_items():
    assert correlate_ranks([1, 2], [1, 2]) == 1
    assert correlate_ranks([1, 2], [2, 1]) == -1
