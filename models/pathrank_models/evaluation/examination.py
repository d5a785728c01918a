"""Estimates the examination curve: the relative probability that a user looks at each position of a ranking.

The model is position-based: a result is rated if it is examined, which depends on its position alone, and if it
prompts a rating, which depends on the result alone. A conditional logit over the shown results of each request fits
both factors at once. Scores stand for the second factor, so the curve explains only what they do not: the difference
between results with like scores at different positions. Every rating counts, whatever its sign, so the curve of a
user who rates all results is flat.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray

# Later positions share the last value of the curve.
MAX_POSITIONS = 50
# The position of a candidate that was not shown, or whose request has no known display.
NO_POSITION = -1

# The prior standard deviation of the change in log examination from position k to k + 1 is this over the root of k.
_PRIOR_STEP_DEVIATION = 1.0
_SCORE_WEIGHT_PRECISION = 0.1
_MAX_ITERATIONS = 30
_MAX_PARAMETER_STEP = 1.0
_CONVERGED_PARAMETER_STEP = 1e-2
_MIN_PROBABILITY = 1e-6


class Display(NamedTuple):
    """The shown candidates of one request. Each array has one row for each of them."""

    # Counted from 0.
    positions: IntArray
    is_rated: BoolArray
    # Logarithms of the scores that determined the positions, with shape (candidate, score).
    log_scores: FloatArray


def compute_log_odds(probabilities: FloatArray) -> FloatArray:
    """Return the log odds of `probabilities`, which are clamped so that the result is finite."""
    clamped = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(clamped / (1 - clamped))


def get_examination(curve: FloatArray, positions: IntArray) -> FloatArray:
    """Return the value of `curve` at each of `positions`, and 1 for `NO_POSITION`."""
    return np.where(positions == NO_POSITION, 1.0, curve.take(positions, mode="clip"))


def estimate_examination(displays: Sequence[Display], model_log_odds: FloatArray) -> FloatArray:
    """Return the examination of each of `MAX_POSITIONS` positions, relative to the most examined one.

    `model_log_odds` has a model's estimate of relevance for each row of `displays`. The better it is, the less the
    curve mistakes relevance for examination. Without a rating in `displays`, the curve is flat.
    """
    sizes = np.array([len(display.positions) for display in displays if len(display.positions)], np.intp)
    if not sizes.size:
        return np.ones(MAX_POSITIONS)
    positions, is_rated, log_scores = map(np.concatenate, zip(*displays, strict=True))
    positions = np.minimum(positions, MAX_POSITIONS - 1)
    position_count = int(positions.max()) + 1

    # The log probability lets the fit saturate: a result that is certainly relevant is rated at most once.
    model_log_probabilities = -np.logaddexp(0, -model_log_odds)
    position_indicators = np.eye(position_count)[positions]
    features = np.column_stack((position_indicators, log_scores, model_log_odds, model_log_probabilities))

    precision = _SCORE_WEIGHT_PRECISION * np.eye(features.shape[1])
    steps = np.diff(np.eye(position_count), axis=0) * np.sqrt(np.arange(1, position_count))[:, None]
    precision[:position_count, :position_count] = steps.T @ steps / _PRIOR_STEP_DEVIATION**2
    # The likelihood does not depend on the curve's scale, so the first position fixes it.
    precision[0, 0] += 1

    log_curve = _fit_conditional_logit(features, is_rated, sizes, precision)[:position_count]
    return np.exp(np.pad(log_curve - log_curve.max(), (0, MAX_POSITIONS - position_count), mode="edge"))


def _fit_conditional_logit(
    features: FloatArray, is_chosen: BoolArray, group_sizes: IntArray, precision: FloatArray
) -> FloatArray:
    """Return the most probable weights of a softmax within consecutive groups of rows, by Newton's method.

    `precision` is that of a Gaussian prior with mean 0.
    """
    starts = group_sizes.cumsum() - group_sizes
    chosen_counts = np.add.reduceat(is_chosen.astype(float), starts)
    weights = np.zeros(features.shape[1])
    for _ in range(_MAX_ITERATIONS):
        logits = features @ weights
        odds = np.exp(logits - np.maximum.reduceat(logits, starts).repeat(group_sizes))
        probabilities = odds / np.add.reduceat(odds, starts).repeat(group_sizes)
        expected_counts = probabilities * chosen_counts.repeat(group_sizes)
        gradient = (is_chosen - expected_counts) @ features - precision @ weights
        group_means = np.add.reduceat(features * probabilities[:, None], starts)
        information = (features.T * expected_counts) @ features - (group_means.T * chosen_counts) @ group_means
        step = np.linalg.solve(information + precision, gradient)
        step_size = np.abs(step).max()
        weights += step / max(step_size / _MAX_PARAMETER_STEP, 1)
        if step_size < _CONVERGED_PARAMETER_STEP:
            break
    return weights
