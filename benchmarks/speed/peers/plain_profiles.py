"""The profiles of the FastAPI peer: one JSON value for each agent, with its sums at a stored time."""

import orjson
import redis
import redis.asyncio

from pathrank_models.pipeline import Interests

_HALF_LIFE_SECONDS = 14 * 86400


def write_interests(client: redis.Redis, agent_id: str, interests: Interests, now: float) -> None:
    """Store `interests`, which are decayed to `now`."""
    profile = {
        "timestamp": now,
        "weights": dict(interests.weights),
        "positive_weights": dict(interests.positive_weights),
        "history_weight": interests.history_weight,
        "disliked_items": list(interests.disliked_items),
    }
    client.set(f"profile:{agent_id}", orjson.dumps(profile))


async def read_interests(client: redis.asyncio.Redis, agent_id: str, now: float) -> Interests:
    """Return the agent's interests, decayed to `now`."""
    value = await client.get(f"profile:{agent_id}")
    if value is None:
        return Interests()
    profile = orjson.loads(value)
    decay = 0.5 ** ((now - profile["timestamp"]) / _HALF_LIFE_SECONDS)
    return Interests(
        weights={feature: decay * weight for feature, weight in profile["weights"].items()},
        positive_weights={feature: decay * weight for feature, weight in profile["positive_weights"].items()},
        history_weight=decay * profile["history_weight"],
        disliked_items=set(profile["disliked_items"]),
    )
