"""Spearman's rank correlation, standard errors and bootstrap confidence intervals."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pathrank_models.arrays import FloatArray, IntArray

RESAMPLE_COUNT = 1000
_MIN_PAIRS_FOR_P_VALUE = 3


class Correlation(NamedTuple):
    """A correlation coefficient and its two-sided p-value."""

    rho: float
    p_value: float


def compute_ranks(values: ArrayLike) -> FloatArray:
    """Return the 1-based ascending rank of each value. Equal values share the mean of their ranks."""
    _, tie_groups, group_sizes = np.unique(np.asarray(values, float), return_inverse=True, return_counts=True)
    mean_ranks: FloatArray = group_sizes.cumsum() - (group_sizes - 1) / 2
    return mean_ranks[tie_groups]


def correlate_ranks(first_ranks: Sequence[float], second_ranks: Sequence[float]) -> float:
    """Return Spearman's rho for two rankings of the same items, or 0 if either ranking has no variance.

    Each argument holds the ranks 1 to n in item order, with ties averaged as by `compute_ranks`. The evaluate worker
    calls this for every shadow record, whose lists are too short to pay for a conversion to numpy arrays.

    Raises ValueError if the lengths differ.
    """
    item_count = len(first_ranks)
    if item_count != len(second_ranks):
        raise ValueError(f"cannot correlate {item_count} values with {len(second_ranks)}")
    # Ranks are multiples of 0.5, so these sums are exact and the subtractions lose no precision.
    mean_correction = item_count * (item_count + 1) ** 2 / 4
    cross_products = math.sumprod(first_ranks, second_ranks) - mean_correction
    first_squares = math.sumprod(first_ranks, first_ranks) - mean_correction
    second_squares = math.sumprod(second_ranks, second_ranks) - mean_correction
    if not (first_squares and second_squares):
        return 0.0
    rho = cross_products / math.sqrt(first_squares * second_squares)
    return min(max(rho, -1.0), 1.0)


def compute_spearman(x: ArrayLike, y: ArrayLike) -> Correlation:
    """Return Spearman's correlation of two samples, which may contain ties.

    The result is rho 0 with p-value 1 if there are fewer than 3 pairs or if either sample is constant.

    Raises ValueError if the lengths differ.
    """
    x_ranks = compute_ranks(x).tolist()
    y_ranks = compute_ranks(y).tolist()
    rho = correlate_ranks(x_ranks, y_ranks)
    pair_count = len(x_ranks)
    if pair_count < _MIN_PAIRS_FOR_P_VALUE:
        return Correlation(rho=0.0, p_value=1.0)
    return Correlation(rho, _compute_two_sided_p_value(abs(rho), degrees_of_freedom=pair_count - 2))


def compute_stratified_spearman(displays: Sequence[FloatArray]) -> Correlation:
    """Return the rank correlation of score and rating among results at the same position.

    Each of `displays` has shape (3, result): the positions, scores and ratings of the results of one request, where
    an unrated result has the rating 0. Results at one position are examined equally often, so position bias cannot
    cause a correlation. The p-value treats each display as one observation.
    """
    if len(displays) < _MIN_PAIRS_FOR_P_VALUE:
        return Correlation(rho=0.0, p_value=1.0)
    positions, scores, ratings = np.concatenate(displays, axis=1)
    _, strata, stratum_sizes = np.unique(positions, return_inverse=True, return_counts=True)

    def compute_residual_ranks(values: FloatArray) -> FloatArray:
        ranks = compute_ranks(values)
        residuals: FloatArray = ranks - (np.bincount(strata, ranks) / stratum_sizes)[strata]
        return residuals

    score_residuals = compute_residual_ranks(scores)
    rating_residuals = compute_residual_ranks(ratings)
    display_indexes = np.arange(len(displays)).repeat([display.shape[1] for display in displays])
    products = np.bincount(display_indexes, score_residuals * rating_residuals)
    if not products.any():
        return Correlation(rho=0.0, p_value=1.0)
    rho = products.sum() / (np.linalg.norm(score_residuals) * np.linalg.norm(rating_residuals))
    z_score = products.sum() / np.linalg.norm(products)
    return Correlation(float(rho), p_value=math.erfc(abs(z_score) / math.sqrt(2)))


def compute_paired_standard_error(first_table: FloatArray, second_table: FloatArray) -> float:
    """Return the standard error of the difference of two weighted means, or 0 if there is no weight.

    Each table has one (total, weight) row for each request, and the weights of both are equal.
    """
    first_totals, weights = first_table.T
    second_totals, _ = second_table.T
    if not weights.any():
        return 0.0
    differences = first_totals - second_totals
    residuals = differences - weights * differences.sum() / weights.sum()
    return float(np.linalg.norm(residuals) / weights.sum())


def _compute_two_sided_p_value(rho: float, degrees_of_freedom: int) -> float:
    """Return the p-value of a non-negative `rho` under Student's t distribution.

    For integer degrees of freedom, the distribution function is a finite series in the angle whose sine is `rho`.
    """
    parity = degrees_of_freedom % 2
    cosine_squared = 1 - rho * rho
    numerators = np.arange(1 + parity, degrees_of_freedom - 2, 2)
    terms = np.cumprod(cosine_squared * numerators / (numerators + 1))
    series = 1 + float(terms.sum()) if degrees_of_freedom > 1 else 0.0
    if parity:
        central_probability = (math.asin(rho) + rho * math.sqrt(cosine_squared) * series) * 2 / math.pi
    else:
        central_probability = rho * series
    return max(1 - central_probability, 0.0)


def draw_resamples(size: int, seed: int, count: int = RESAMPLE_COUNT) -> Iterator[IntArray]:
    """Yield `count` bootstrap resamples, each an array of `size` indexes drawn with replacement.

    Apply each resample to both scorers to get a paired comparison.
    """
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield rng.integers(size, size=size)


def compute_confidence_interval(estimates: ArrayLike) -> tuple[float, float]:
    """Return the lower and upper bound of the central 95% of the bootstrap `estimates`."""
    lower, upper = np.quantile(np.asarray(estimates, float), [0.025, 0.975])
    return float(lower), float(upper)
