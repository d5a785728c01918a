"""The names and encodings of the experiment counters in Redis, shared by the code that writes and reads them.

Counters are integers, so that reverting a contribution is exact. They are grouped in tables, which are Redis hashes.
All string values here are stored names.
"""

import math
from collections.abc import Mapping

from pathrank_models.rollout.outcomes import CONTROL_GROUPS, ArmStatistics, GroupStatistics
from pathrank_models.rollout.sequential import Moments
from pathrank_schemas.outbound import Arm, Group

FEEDBACK_TABLE = "feedback"
# Followed by a rollout id.
ROLLOUT_TABLE_PREFIX = "rollout:"
# These three are followed by a model version.
MODEL_TABLE_PREFIX = "model:"
SESSION_LIST_PREFIX = "sessions:"
RANK_CHANGE_LIST_PREFIX = "examples:"

# Counters of a model's table. The prefixes are followed by a fallback reason and by a latency bucket's index.
FALLBACK_COUNTER_PREFIX = "fallback:"
LATENCY_COUNTER_PREFIX = "ms:"
TIMED_FALLBACKS_COUNTER = "timed_fallbacks"
# The period and the name of the sample of each session's model MRR minus its static MRR.
MRR_GAIN_SAMPLE = ("shadow", "mrr_gain")

# The counters of a rollout's table start with a period: one of these, or one step from `format_step_period`.
ALL_STEPS_PERIOD = "whole"
COMPLETED_PERIOD = "complete"

_FIXED_POINT_SCALE = 1_000_000
_LATENCY_BUCKETS_PER_DOUBLING = 16
_MIN_LATENCY_MS = 0.01


def encode_fixed_point(value: float) -> int:
    """Return `value` in millionths, so that it can be added to a counter."""
    return round(value * _FIXED_POINT_SCALE)


def decode_fixed_point(millionths: int) -> float:
    """Return the value of a counter that sums results of `encode_fixed_point`."""
    return millionths / _FIXED_POINT_SCALE


def format_step_period(blend: float) -> str:
    """Return the period name of the rollout step that serves `blend`."""
    return repr(float(blend))


def list_periods(group: Group | None, blend: float) -> list[str]:
    """Return the periods in which a ranking of `group` at `blend` counts."""
    if group in ("holdback", "model"):
        return [COMPLETED_PERIOD]
    return [ALL_STEPS_PERIOD, format_step_period(blend)]


def get_group_arm(group: Group) -> Arm:
    """Return the name under which the MRR of the rated sessions of `group` is counted, even if a model serves it."""
    return "static" if group in CONTROL_GROUPS else "blended"


def format_session_counter(period: str, group: Group) -> str:
    """Return the name of the counter of all sessions of `group`, rated or not."""
    return f"{period}:{'control' if group in CONTROL_GROUPS else 'treatment'}:sessions"


def encode_arm_statistics(period: str, arms: ArmStatistics) -> dict[str, int]:
    """Return the counter increments that add `arms` to a period, except for those of `format_session_counter`."""
    counts = {f"{period}:wins": arms.wins, f"{period}:losses": arms.losses}
    for arm_name, group in ("control", arms.control), ("treatment", arms.treatment):
        prefix = f"{period}:{arm_name}"
        counts |= {
            f"{prefix}:n": group.rated_sessions,
            f"{prefix}:sum": encode_fixed_point(group.rewards.total),
            f"{prefix}:squares": encode_fixed_point(group.rewards.sum_of_squares),
            f"{prefix}:pleased": group.positive_sessions,
        }
    return {name: amount for name, amount in counts.items() if amount}


def decode_arm_statistics(counts: Mapping[str, int], period: str) -> ArmStatistics:
    """Return the statistics of one `period` from the table of a rollout."""

    def decode_group(arm_name: str) -> GroupStatistics:
        rated = decode_moments(counts, period, arm_name)
        # The two counts come from different rows, which a `forget` event can erase separately.
        session_count = max(counts.get(f"{period}:{arm_name}:sessions", 0), rated.count)
        return GroupStatistics(
            rewards=Moments(session_count, rated.total, rated.sum_of_squares),
            rated_sessions=rated.count,
            positive_sessions=counts.get(f"{period}:{arm_name}:pleased", 0),
        )

    return ArmStatistics(
        control=decode_group("control"),
        treatment=decode_group("treatment"),
        wins=counts.get(f"{period}:wins", 0),
        losses=counts.get(f"{period}:losses", 0),
    )


def encode_observation(period: str, sample_name: str, value: float) -> dict[str, int]:
    """Return the counter increments that add `value` to a sample."""
    prefix = f"{period}:{sample_name}"
    return {
        f"{prefix}:n": 1,
        f"{prefix}:sum": encode_fixed_point(value),
        f"{prefix}:squares": encode_fixed_point(value * value),
    }


def decode_moments(counts: Mapping[str, int], period: str, sample_name: str) -> Moments:
    """Return the moments of a sample that was counted with `encode_observation`."""
    prefix = f"{period}:{sample_name}"
    return Moments(
        count=counts.get(f"{prefix}:n", 0),
        total=decode_fixed_point(counts.get(f"{prefix}:sum", 0)),
        sum_of_squares=decode_fixed_point(counts.get(f"{prefix}:squares", 0)),
    )


def format_latency_counter(latency_ms: float) -> str:
    """Return the name of the histogram bucket for `latency_ms`. Bucketing rounds a latency up by at most 4.4%."""
    bucket_index = math.ceil(_LATENCY_BUCKETS_PER_DOUBLING * math.log2(max(latency_ms, _MIN_LATENCY_MS)))
    return f"{LATENCY_COUNTER_PREFIX}{bucket_index}"


def parse_latency_counter(counter_name: str) -> float:
    """Return the upper bound, in milliseconds, of the histogram bucket named `counter_name`."""
    bucket_index = int(counter_name.removeprefix(LATENCY_COUNTER_PREFIX))
    return math.exp2(bucket_index / _LATENCY_BUCKETS_PER_DOUBLING)
