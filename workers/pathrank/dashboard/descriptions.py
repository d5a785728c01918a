"""The descriptions of models and rollouts that several responses share."""

import math
from typing import Any

from pathrank.rollout.control_state import ControlState, Rollout
from pathrank.rollout.status import get_recorded_state

# Adjacent buckets are merged into about this many points, because the metrics of small buckets are noisy.
MAX_CHART_POINTS = 45

type JsonObject = dict[str, Any]


def describe_model(control_state: ControlState, version: str) -> JsonObject:
    """Return the model's publication time and scope, which are null if it is not published."""
    entry = control_state.models.get(version)
    return {
        "version": version,
        "published_at": entry and entry.published_at,
        # A pooled model remains after one of its agents is forgotten, so its agents are counted but not named.
        "agents": len(entry.agents) if entry and entry.agents else None,
        "owner": entry and entry.card.owner,
    }


def describe_rollout(rollout: Rollout) -> JsonObject:
    """Return the rollout's state, with the reason and the time of its latest decision."""
    state_name, reason = get_recorded_state(rollout)
    return {
        "id": rollout.id,
        "model": rollout.model,
        "agents": len(rollout.agents) if rollout.agents else None,
        "state": state_name,
        "reason": reason,
        "at": rollout.decisions[-1].timestamp,
    }


def get_rollout_sort_key(rollout: Rollout) -> tuple[float, float]:
    """Order running rollouts first, from the most agents to the fewest, and break ties by the most recent decision."""
    agent_count = len(rollout.agents) if rollout.agents else math.inf
    scope_key = 0 if rollout.ended else -agent_count
    return scope_key, -rollout.decisions[-1].timestamp
