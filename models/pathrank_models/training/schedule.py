"""Decides when a model is retrained."""

from pydantic import Field

from pathrank_models.config import BaseConfig

# The smallest number of rated requests that a model can be trained on.
MIN_RATED_REQUESTS = 50


class RetrainingConfig(BaseConfig):
    """How much feedback continuous training waits for, and how much it learns from."""

    min_new_requests: int = Field(
        default=300, ge=MIN_RATED_REQUESTS, description="Minimum number of newly rated requests before a retraining."
    )
    min_growth: float = Field(
        default=0.5,
        ge=0,
        description="Minimum number of newly rated requests, as a share of those that the latest training used.",
    )
    max_requests: int = Field(
        default=10_000, ge=MIN_RATED_REQUESTS, description="Maximum number of rated requests to train on: the latest."
    )


def should_retrain(*, new_count: int, trained_count: int, is_testing: bool, config: RetrainingConfig) -> bool:
    """Return whether to train a model now.

    `trained_count` is the number of rated requests that the latest training used, or 0 if there was none, and
    `new_count` is the number that were rated since. Waiting for growth keeps the cost of all trainings proportional
    to the traffic. While a rollout `is_testing` its model, a successor could not start, so training waits for it.
    """
    # A model that an operator trained can have used more than `max_requests`.
    min_growth_count = config.min_growth * min(trained_count, config.max_requests)
    return not is_testing and new_count >= max(config.min_new_requests, min_growth_count)
