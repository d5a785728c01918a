"""The coverage of the confidence intervals, on seeded simulations."""

import numpy as np
import pytest

from pathrank.experiments.estimates import estimate_difference, estimate_mean, estimate_win_rate
from pathrank_models.rollout.sequential import Moments

TRIAL_COUNT = 1000


def compute_moments(values):
    return Moments(len(values), float(values.sum()), float((values**2).sum()))


def simulate_mean(rng):
    return estimate_mean(compute_moments(rng.normal(0.1, 1, 100))), 0.1


def simulate_small_holdback(rng):
    treatment, control = (compute_moments(rng.binomial(1, 0.1, count)) for count in (760, 40))
    return estimate_difference(treatment, control), 0


def simulate_win_rate(rng):
    wins = int(rng.binomial(80, 0.7))
    return estimate_win_rate(wins, 80 - wins), 0.7


@pytest.mark.parametrize("simulate", [simulate_mean, simulate_small_holdback, simulate_win_rate])
def test_interval_covers_the_true_value_in_about_95_percent_of_trials(simulate):
    rng = np.random.default_rng(0)
    trials = [simulate(rng) for _ in range(TRIAL_COUNT)]
    covered_count = sum(estimate.low <= true_value <= estimate.high for estimate, true_value in trials)
    assert 0.925 < covered_count / TRIAL_COUNT < 0.985


def test_conclusion_needs_enough_sessions_and_an_interval_without_the_null_value():
    assert estimate_difference(Moments(1, 1, 1), Moments(1, 0.5, 0.25)).conclusion == "too_few"
    assert estimate_win_rate(0, 0).value is None
    conclusions = [estimate_win_rate(wins, 100 - wins).conclusion for wins in (35, 55, 65)]
    assert conclusions == ["worse", "inconclusive", "better"]
