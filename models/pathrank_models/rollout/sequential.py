"""One-sided sequential tests, which remain valid however often they are evaluated.

Each test returns an e-value: the likelihood ratio of "there is an effect", averaged over a half-normal prior on the
effect size, against "there is no effect". Under the null hypothesis that ratio is a martingale, so the probability
that it ever reaches 1 / alpha is at most alpha (Ville's inequality). Variances are estimated under the null
hypothesis, which is conservative.

`effect_size` is the scale of the prior, in standard deviations of one observation.
"""

import math

import msgspec
from msgspec import Struct

# E-values are capped above every practical threshold, so that they remain finite JSON numbers.
_MAX_LOG_E_VALUE = math.log(1e12)
# Sums are stored in millionths, so a smaller variance cannot be told from rounding error.
_MIN_VARIANCE = 1e-6


class Moments(Struct, frozen=True):
    """The sufficient statistics of a sample that has one observation for each session."""

    count: int = 0
    total: float = 0.0
    sum_of_squares: float = msgspec.field(default=0.0, name="squares")

    @property
    def mean(self) -> float:
        """The sample mean, or 0 for an empty sample."""
        return self.total / self.count if self.count else 0.0

    def __add__(self, other: Moments) -> Moments:
        return Moments(self.count + other.count, self.total + other.total, self.sum_of_squares + other.sum_of_squares)


def compute_paired_e_value(differences: Moments, effect_size: float) -> float:
    """Return the e-value for the hypothesis that the paired `differences` have a positive mean."""
    if differences.sum_of_squares <= 0:
        return 1.0
    z_score = differences.total / math.sqrt(differences.sum_of_squares)
    return _compute_mixture_e_value(z_score, differences.count, effect_size)


def compute_two_sample_e_value(first: Moments, second: Moments, effect_size: float) -> float:
    """Return the e-value for the hypothesis that `first` has a greater mean than `second`."""
    if not (first.count and second.count):
        return 1.0
    pooled = first + second
    variance = pooled.sum_of_squares / pooled.count - pooled.mean**2
    if variance < _MIN_VARIANCE:
        return 1.0
    effective_sample_size = first.count * second.count / pooled.count
    z_score = (first.mean - second.mean) * math.sqrt(effective_sample_size / variance)
    return _compute_mixture_e_value(z_score, effective_sample_size, effect_size)


def compute_sign_test_e_value(
    first_count: int, second_count: int, effect_size: float, null_share: float = 0.5
) -> float:
    """Return the e-value for the hypothesis that the first of two outcomes has a probability above `null_share`."""
    trial_count = first_count + second_count
    deviations = Moments(
        count=trial_count,
        total=first_count - null_share * trial_count,
        sum_of_squares=trial_count * null_share * (1 - null_share),
    )
    return compute_paired_e_value(deviations, effect_size)


def _compute_mixture_e_value(z_score: float, sample_size: float, effect_size: float) -> float:
    """Return the normal likelihood ratio of `z_score`, integrated in closed form over the half-normal prior."""
    information = sample_size * effect_size**2
    shrunk_z_score = z_score * math.sqrt(information / (1 + information))
    one_sided_factor = math.erfc(-shrunk_z_score / math.sqrt(2))
    if not one_sided_factor:
        return 0.0
    log_e_value = shrunk_z_score**2 / 2 + math.log(one_sided_factor) - math.log1p(information) / 2
    return math.exp(min(log_e_value, _MAX_LOG_E_VALUE))
