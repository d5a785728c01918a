"""The parameters of affinity and mutes."""

import math
import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from pathrank_models.config.base import SECONDS_PER_DAY, BaseConfig
from pathrank_schemas.feedback import EXPLICIT_SOURCE
from pathrank_schemas.inbound import EVENT_TYPE_PATTERN, EVENT_TYPES, MAX_CUSTOM_EVENT_TYPES, REVERSAL_PREFIX


class AffinityConfig(BaseConfig):
    """How interactions are weighted and decayed, and how they result in affinity and mutes."""

    half_life_days: float = Field(
        default=14, gt=0, le=3650, description="The weight of an interaction or a rating halves in this many days."
    )
    horizon_half_lives: float = Field(
        default=20,
        ge=10,
        le=100,
        description="Sets the horizon: interactions and ratings older than this many half-lives are discarded.",
    )
    open: float = Field(default=0.3, ge=0, le=1000, description="An `open` adds this weight to the item's features.")
    save: float = Field(default=3, ge=0, le=1000, description="A `save` adds this weight to the item's features.")
    share: float = Field(default=3, ge=0, le=1000, description="A `share` adds this weight to the item's features.")
    dislike: float = Field(
        default=-4, ge=-1000, lt=0, description="A `dislike` adds this negative weight to the item's features."
    )
    event_weights: dict[str, Annotated[float, Field(ge=-1000, le=1000)]] = Field(
        default={},
        max_length=MAX_CUSTOM_EVENT_TYPES,
        description="Defines custom event types, with the weight that each adds to the item's features, as in "
        '`{"click": 0.3, "purchase": 5}`. Each has the reversal `un<type>`.',
    )
    mute_threshold: float = Field(
        default=-3.5, lt=0, description="A feature is muted only while its weight is below this value."
    )
    mute_ratio: float = Field(
        default=2.5,
        ge=1,
        le=1000,
        description="A feature is muted only if its dislike weight is at least this many times its positive weight.",
    )
    mute_suspension_candidates: int = Field(
        default=50,
        ge=1,
        description="In a list with at least this many candidates, the weakest inferred mutes are suspended until "
        "`limit` results remain.",
    )
    max_factor: float = Field(
        default=2, ge=1, description="Bounds the affinity multiplier to [1 / max_factor, max_factor]."
    )
    prior: float = Field(
        default=3,
        gt=0,
        description="Sets the base of the normalizer. A feature whose weight equals the normalizer has half its "
        "maximum effect.",
    )
    history_share: float = Field(
        default=0.1,
        ge=0,
        description="Adds this fraction of the agent's total absolute interaction weight to the normalizer.",
    )

    @property
    def half_life_seconds(self) -> float:
        return self.half_life_days * SECONDS_PER_DAY

    @property
    def horizon_seconds(self) -> float:
        """The age beyond which an interaction or a rating is discarded."""
        return self.half_life_seconds * self.horizon_half_lives

    @field_validator("event_weights")
    @classmethod
    def _validate_event_types(cls, event_weights: dict[str, float]) -> dict[str, float]:
        """Reject a name that is malformed, or that would make the type of an event ambiguous."""
        for name in event_weights:
            reversal = REVERSAL_PREFIX + name
            if not (re.fullmatch(EVENT_TYPE_PATTERN, name) and re.fullmatch(EVENT_TYPE_PATTERN, reversal)):
                raise ValueError(
                    f"{name!r} must be a lowercase letter and up to 61 lowercase letters, digits or underscores"
                )
            if name in EVENT_TYPES or name.removeprefix(REVERSAL_PREFIX) in EVENT_TYPES or name == EXPLICIT_SOURCE:
                raise ValueError(f"{name!r} is reserved; open, save, share and dislike have settings of their own")
            if reversal in event_weights:
                raise ValueError(f"{reversal!r} is the reversal of {name!r}, so it cannot be a type of its own")
        return event_weights

    @model_validator(mode="after")
    def _validate_mute_threshold(self) -> Self:
        """Reject a threshold that equals a multiple of a negative weight, with or without one open."""
        for event_type, weight in {"dislike": self.dislike, **self.event_weights}.items():
            for open_weight, message_suffix in ((0.0, ""), (self.open, " plus one open")) if weight < 0 else ():
                ratio = (self.mute_threshold - open_weight) / weight
                event_count = round(ratio)
                if event_count >= 1 and math.isclose(ratio, event_count, abs_tol=1e-9):
                    raise ValueError(
                        f"mute_threshold {self.mute_threshold:g} equals {event_count} x the {event_type} weight"
                        f"{message_suffix}; decay raises that sum above the threshold immediately, so it would never "
                        "mute. Choose a threshold between the sums that interactions produce"
                    )
        return self
