"""The e-values of the sequential tests, and their false positive rate."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

from pathrank_models.rollout.sequential import Moments, compute_paired_e_value, compute_two_sample_e_value

EFFECT_SIZE = 0.25


def accumulate_moments(values):
    """Return the moments of every prefix of `values`."""
    running_sums = np.cumsum([values, values**2], axis=1).T.tolist()
    return [Moments(count, total, sum_of_squares) for count, (total, sum_of_squares) in enumerate(running_sums, 1)]


def draw_rare_successes(rng):
    return (rng.random(400) < 0.05).astype(float)


def draw_reciprocal_ranks(rng):
    return 1 / rng.integers(1, 20, 400)


@pytest.mark.parametrize("total", [-20, 0, 15, 40])
def test_e_value_equals_likelihood_ratio_integrated_over_prior(total):
    def compute_integrand(effect):
        likelihood_ratio = math.exp(effect * total - 100 * effect**2 / 2)
        return likelihood_ratio * stats.halfnorm.pdf(effect, scale=EFFECT_SIZE)

    expected, _ = integrate.quad(compute_integrand, 0, 3)
    differences = Moments(count=100, total=total, sum_of_squares=100)
    assert compute_paired_e_value(differences, EFFECT_SIZE) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("draw_sample", [draw_rare_successes, draw_reciprocal_ranks])
def test_checking_after_every_session_does_not_inflate_false_positive_rate(draw_sample):
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(100):
        first_arm = accumulate_moments(draw_sample(rng))
        second_arm = accumulate_moments(draw_sample(rng))
        e_values = [
            compute_two_sample_e_value(first, second, EFFECT_SIZE)
            for first, second in zip(first_arm, second_arm, strict=True)
        ]
        false_positive_count += max(e_values) >= 20
    assert false_positive_count <= 5
