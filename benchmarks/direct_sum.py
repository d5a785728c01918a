"""A reference implementation of agents' feature weights, computed directly from their definition.

It shares no code with pathrank, so benchmarks and tests use it to verify the profiles that pathrank stores.
"""

from collections import defaultdict

# The default values of the `affinity` settings.
EVENT_WEIGHTS = {"open": 0.3, "save": 3, "share": 3, "dislike": -4}
HALF_LIFE_SECONDS = 14 * 86400
HORIZON_SECONDS = 20 * HALF_LIFE_SECONDS


def _get_feature_scales(event: dict) -> dict[str, float]:
    features = event.get("features") or {}
    return features if isinstance(features, dict) else dict.fromkeys(features, 1)


def _get_precedence(event: dict) -> tuple:
    """Return the sort key of `event`. Of two events for one register, that with the greater key is current."""
    scales_by_name = dict(sorted(_get_feature_scales(event).items()))
    has_scales = any(scale != 1 for scale in scales_by_name.values())
    scales = list(scales_by_name.values()) if has_scales else []
    is_reversal = event["type"].startswith("un")
    return event["timestamp"], is_reversal, list(scales_by_name), scales


def compute_direct_sums(events: list[dict], timestamp: float) -> dict[str, dict[str, float]]:
    """Return each agent's feature weights at `timestamp`. All times, including those of `events`, are epoch seconds."""
    current_events = {}
    forget_times = defaultdict(float)
    for event in events:
        agent_id = str(event["agent_id"])
        if event["type"] == "forget":
            forget_times[agent_id] = max(forget_times[agent_id], event["timestamp"])
            continue
        register = agent_id, str(event["item_id"]), event["type"].removeprefix("un")
        if register not in current_events or _get_precedence(event) > _get_precedence(current_events[register]):
            current_events[register] = event

    weights_by_agent = defaultdict(lambda: defaultdict(float))
    for (agent_id, _, _), event in current_events.items():
        age_seconds = timestamp - event["timestamp"]
        is_active = event["type"] in EVENT_WEIGHTS and event["timestamp"] > forget_times[agent_id]
        if is_active and age_seconds <= HORIZON_SECONDS:
            decay = 0.5 ** (age_seconds / HALF_LIFE_SECONDS)
            for name, scale in _get_feature_scales(event).items():
                weights_by_agent[agent_id][name] += EVENT_WEIGHTS[event["type"]] * scale * decay
    return {agent_id: dict(weights) for agent_id, weights in weights_by_agent.items()}


def compute_max_difference(actual: dict[str, float], expected: dict[str, float]) -> float:
    """Return the largest absolute difference between two sets of weights. A missing weight counts as 0."""
    names = actual.keys() | expected.keys()
    return max((abs(actual.get(name, 0) - expected.get(name, 0)) for name in names), default=0)
