"""Turns the ratings of a session into its contribution to the statistics of a rollout."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from pathrank_models.rollout.sequential import Moments
from pathrank_schemas.outbound import Group, Team

CONTROL_GROUPS = ("control", "holdback")

_CREDIT_SIGNS: dict[Team | None, int] = {"candidate": 1, "control": -1, None: 0}
# Credits that cancel out must tie despite floating-point error.
_CREDIT_DECIMALS = 9


class RequestOutcome(NamedTuple):
    """What the ratings of one request say about its ranking."""

    # Of the first positively rated result, or 0 if there is none.
    reciprocal_rank: float
    # The sum of the ratings of the candidate team's results, minus that of the control team's.
    credit: float


class GroupStatistics(Struct, frozen=True):
    """The statistics of one arm."""

    # One observation for every session, rated or not.
    rewards: Moments = field(default_factory=Moments)
    rated_sessions: int = 0
    # The number of sessions that rated a served result positively.
    positive_sessions: int = 0

    def __add__(self, other: GroupStatistics) -> GroupStatistics:
        return GroupStatistics(
            rewards=self.rewards + other.rewards,
            rated_sessions=self.rated_sessions + other.rated_sessions,
            positive_sessions=self.positive_sessions + other.positive_sessions,
        )


class ArmStatistics(Struct, frozen=True):
    """The statistics of both arms of a rollout. They are additive over sessions."""

    control: GroupStatistics = field(default_factory=GroupStatistics)
    treatment: GroupStatistics = field(default_factory=GroupStatistics)
    # The number of interleaved sessions whose total credit is positive, and negative.
    wins: int = 0
    losses: int = 0

    def __add__(self, other: ArmStatistics) -> ArmStatistics:
        return ArmStatistics(
            control=self.control + other.control,
            treatment=self.treatment + other.treatment,
            wins=self.wins + other.wins,
            losses=self.losses + other.losses,
        )


def measure_request(rated_results: Iterable[tuple[int, Team | None, float]]) -> RequestOutcome:
    """Return the outcome of a request, given the 1-based rank, the team and the rating of each rated result."""
    reciprocal_rank = 0.0
    credit = 0.0
    for rank, team, rating in rated_results:
        credit += _CREDIT_SIGNS[team] * rating
        if rating > 0:
            reciprocal_rank = max(reciprocal_rank, 1 / rank)
    return RequestOutcome(reciprocal_rank, credit)


def summarize_session(group: Group, outcomes: Sequence[RequestOutcome]) -> ArmStatistics:
    """Return the statistics of one session. `outcomes` has its rated requests, and is empty if it has none.

    The session's reward is log2(1 + the sum of its reciprocal ranks). Unlike a mean over the rated requests, it falls
    when fewer requests have a result that gets a rating. The logarithm keeps a long session from dominating its arm.
    """
    reward = math.log2(1 + sum(outcome.reciprocal_rank for outcome in outcomes))
    statistics = GroupStatistics(
        rewards=Moments(count=1, total=reward, sum_of_squares=reward**2),
        rated_sessions=int(bool(outcomes)),
        positive_sessions=int(reward > 0),
    )
    if group in CONTROL_GROUPS:
        return ArmStatistics(control=statistics)
    credit = round(sum(outcome.credit for outcome in outcomes), _CREDIT_DECIMALS)
    return ArmStatistics(treatment=statistics, wins=int(credit > 0), losses=int(credit < 0))
