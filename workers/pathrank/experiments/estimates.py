"""Estimates with 95% confidence intervals, for display.

An interval holds for one look at the data. Rollouts are decided by sequential tests, which hold for any number.
"""

import math
from typing import Literal

from msgspec import Struct

from pathrank_models.rollout.sequential import Moments

_Z_SCORE = 1.96
# The normal approximation is not used for a smaller sample.
_MIN_SAMPLE_SIZE = 30


class Estimate(Struct):
    """A measured value and its interval. `conclusion` says on which side of "no effect" the entire interval lies."""

    value: float | None
    sample_size: int
    low: float | None = None
    high: float | None = None
    conclusion: Literal["better", "worse", "inconclusive", "too_few"] = "too_few"


def estimate_mean(differences: Moments) -> Estimate:
    """Estimate the mean of paired `differences`."""
    count = differences.count
    if count < _MIN_SAMPLE_SIZE:
        return Estimate(differences.mean if count > 0 else None, count)
    margin = _Z_SCORE * math.sqrt(_compute_variance(differences) / count)
    return _build_estimate(differences.mean, count, center=differences.mean, margin=margin)


def estimate_difference(treatment: Moments, control: Moments) -> Estimate:
    """Estimate the mean of `treatment` minus that of `control`. The sample size is that of the smaller arm."""
    count = min(treatment.count, control.count)
    difference = treatment.mean - control.mean
    if count < _MIN_SAMPLE_SIZE:
        return Estimate(difference if count > 0 else None, count)
    # A small holdback can have no rating at all, and so no variance of its own. The pooled variance covers that case.
    pooled_variance = _compute_variance(treatment + control)
    squared_error = sum(max(_compute_variance(arm), pooled_variance) / arm.count for arm in (treatment, control))
    return _build_estimate(difference, count, center=difference, margin=_Z_SCORE * math.sqrt(squared_error))


def estimate_win_rate(wins: int, losses: int) -> Estimate:
    """Estimate the share of wins among wins and losses, with Wilson's interval. No effect is a rate of 0.5."""
    count = wins + losses
    if count < _MIN_SAMPLE_SIZE:
        return Estimate(wins / count if count > 0 else None, count)
    squared_z = _Z_SCORE**2
    center = (wins + squared_z / 2) / (count + squared_z)
    margin = _Z_SCORE * math.sqrt(wins * losses / count + squared_z / 4) / (count + squared_z)
    return _build_estimate(wins / count, count, center=center, margin=margin, null_value=0.5)


def _compute_variance(sample: Moments) -> float:
    return max(sample.sum_of_squares - sample.total * sample.mean, 0) / (sample.count - 1)


def _build_estimate(value: float, count: int, *, center: float, margin: float, null_value: float = 0) -> Estimate:
    estimate = Estimate(value, count, low=center - margin, high=center + margin, conclusion="inconclusive")
    if abs(center - null_value) > margin:
        estimate.conclusion = "better" if center > null_value else "worse"
    return estimate
