"""The thresholds of gates and rollouts: the `rollout` section of the settings."""

from typing import Annotated

from pydantic import Field, field_validator

from pathrank_models.config import BaseConfig


class RolloutConfig(BaseConfig):
    """The gate thresholds, the blend schedule and the error rates of the sequential tests."""

    min_multi_hop_gain: float = Field(
        default=0.1,
        ge=0,
        description="Gate: minimum relative MRR gain over static on the holdout set's candidates of 3 or more hops.",
    )
    min_benchmark_requests: int = Field(
        default=20,
        ge=1,
        description="Gate: minimum number of holdout requests that a comparison needs.",
    )
    max_holdout_loss: float = Field(
        default=0.05,
        ge=0,
        lt=1,
        description="Gate: maximum relative MRR loss against a live model on the holdout set. "
        "A running rollout is rolled back if its loss is significantly larger.",
    )
    max_latency_ms: float = Field(
        default=5, gt=0, description="Gate: maximum p95 latency that the model adds, measured in shadow."
    )
    min_shadow_requests: int = Field(
        default=50, ge=1, description="Gate: minimum number of shadow requests for the latency and constraints gates."
    )
    min_spearman: float = Field(
        default=0.3, ge=-1, lt=1, description="Gate: minimum Spearman correlation between model score and rating."
    )
    min_minority_ratings: float = Field(
        default=0.15,
        ge=0,
        le=0.5,
        description="Gate: minimum share of both positive and other ratings at which `min_spearman` applies. "
        "Below it, the gate instead compares results that were shown at the same position.",
    )
    max_spearman_p: float = Field(
        default=0.05, gt=0, le=1, description="Gate: maximum p-value of the Spearman correlation."
    )
    steps: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        default=(0.1, 0.25, 0.5, 1.0),
        min_length=1,
        description="The blend weight of each rollout step, strictly increasing; each above 0 and at most 1.",
    )
    min_sessions: int = Field(
        default=50, ge=10, description="Minimum number of sessions with feedback in each arm before a test can decide."
    )
    promotion_error: float = Field(
        default=0.025,
        gt=0,
        lt=0.5,
        description="Maximum probability that a model that is no better than its control ever steps up or completes.",
    )
    rollback_error: float = Field(
        default=0.05,
        gt=0,
        lt=0.5,
        description="Maximum probability that the guardrails ever roll back a model that is no worse than its control.",
    )
    expected_effect: float = Field(
        default=0.25,
        gt=0,
        le=10,
        description="The effect size, in standard deviations of one session, that the sequential tests detect soonest.",
    )
    min_win_rate: float = Field(
        default=0.55,
        ge=0.5,
        lt=1,
        description="A rollout stops once its model is shown to win less than this share of the interleaved sessions "
        "that have a winner.",
    )
    holdback: float = Field(
        default=0.05, ge=0, le=0.5, description="The share of sessions that stay static after a rollout completes."
    )
    auto_start: bool = Field(default=False, description="Starts the rollout of a published model once its gates pass.")
    max_shadow_hours: float = Field(
        default=24,
        gt=0,
        description="With `auto_start`: how long a model whose gates lack data stays in shadow ahead of newer models.",
    )

    @field_validator("steps")
    @classmethod
    def _validate_steps(cls, steps: tuple[float, ...]) -> tuple[float, ...]:
        if list(steps) != sorted(set(steps)):
            raise ValueError(f"steps must be strictly increasing, got {list(steps)}")
        return steps

    def get_next_step(self, blend: float) -> float | None:
        """Return the lowest step above `blend`, or None if `blend` has reached the last step."""
        return next((step for step in self.steps if step > blend), None)
