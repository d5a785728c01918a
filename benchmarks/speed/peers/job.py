"""The ingest job of the framework peers: connection settings, an event schema and a Redis script for a batch."""

import gc
import os
import time
from datetime import datetime
from typing import Annotated, Literal

import orjson
from pydantic import BaseModel, Field
from redis import Redis

# pathrank's workers use the same garbage collection threshold.
gc.set_threshold(50_000)

KAFKA_SERVERS = os.environ.get("PATHRANK_KAFKA_SERVERS", "")
REDIS_URL = os.environ.get("PATHRANK_REDIS_URL", "")
EVENTS_TOPIC = os.environ.get("PATHRANK_KAFKA_TOPIC_PREFIX", "") + ".events"
BATCH_SIZE = 1000
EVENT_WEIGHTS = {"open": 0.3, "save": 3, "share": 3, "dislike": -4, "unsave": 0, "unshare": 0, "undislike": 0}
# The Redis key that counts the events written, which the benchmark polls.
EVENT_COUNT_KEY = "done"

# Sums are stored at their value at this fixed time (forward decay), so an update is a single increment.
_REFERENCE_TIMESTAMP = 1_798_761_600
_HALF_LIFE_SECONDS = 14 * 86400
_MAX_CLOCK_SKEW_SECONDS = 300

# Stores each agent's active interactions and decayed feature sums in one hash. KEYS holds the counter and then one
# hash per event. An interaction is the array {timestamp, weight, feature scales}, and a reversal has weight 0.
# Unlike pathrank, the script does not support `forget`, prune past the horizon, handle changed constants or store
# offsets. Each omission favors the peers.
WRITE_EVENTS_SCRIPT = f"""
local TIMESTAMP, WEIGHT, FEATURE_SCALES = 1, 2, 3

local function update_sums(key, interaction, sign)
  if interaction[WEIGHT] == 0 then return end
  local half_life_count = (interaction[TIMESTAMP] - {_REFERENCE_TIMESTAMP}) / {_HALF_LIFE_SECONDS}
  local amount = sign * interaction[WEIGHT] * 2 ^ half_life_count
  for feature, scale in pairs(interaction[FEATURE_SCALES]) do
    redis.call('HINCRBYFLOAT', key, 'f:' .. feature, amount * scale)
  end
end

local events = cjson.decode(ARGV[1])
for index, event in ipairs(events) do
  local key = KEYS[index + 1]
  local field, interaction = event[1], event[2]
  local packed = redis.call('HGET', key, field)
  local previous = packed and cmsgpack.unpack(packed)
  -- The later event wins, and a reversal wins a tie.
  if not previous or interaction[TIMESTAMP] > previous[TIMESTAMP]
      or (interaction[TIMESTAMP] == previous[TIMESTAMP] and interaction[WEIGHT] == 0) then
    if previous then update_sums(key, previous, -1) end
    update_sums(key, interaction, 1)
    redis.call('HSET', key, field, cmsgpack.pack(interaction))
    redis.call('EXPIRE', key, {20 * _HALF_LIFE_SECONDS})
  end
end
redis.call('INCRBY', KEYS[1], #events)
"""


class Event(BaseModel):
    """An interaction event or its reversal."""

    agent_id: str | int
    type: Literal["open", "save", "share", "dislike", "unsave", "unshare", "undislike"]
    item_id: str | int
    timestamp: datetime
    features: list[str] | dict[str, Annotated[float, Field(gt=0, le=1)]] = []


def build_script_arguments(events: list) -> dict:
    """Return the `keys` and `args` of WRITE_EVENTS_SCRIPT for `events`, skipping those dated in the future.

    An event is an `Event`, or a record with the same fields and a timestamp in epoch seconds.
    """
    keys = [EVENT_COUNT_KEY]
    updates = []
    max_timestamp = time.time() + _MAX_CLOCK_SKEW_SECONDS
    for event in events:
        timestamp = event.timestamp if isinstance(event.timestamp, float) else event.timestamp.timestamp()
        if timestamp <= max_timestamp:
            scales = event.features if isinstance(event.features, dict) else dict.fromkeys(event.features or (), 1)
            field = f"{event.type.removeprefix('un')}:{event.item_id}"
            keys.append(f"agent:{event.agent_id}")
            updates.append((field, (timestamp, EVENT_WEIGHTS[event.type], scales)))
    return {"keys": keys, "args": [orjson.dumps(updates)]}


def read_feature_weights(redis: Redis, agent_id: str, now: float) -> dict[str, float]:
    """Return the feature weights that the script stored for `agent_id`, decayed to `now`."""
    decay = 0.5 ** ((now - _REFERENCE_TIMESTAMP) / _HALF_LIFE_SECONDS)
    weights = {}
    for field, value in redis.hgetall(f"agent:{agent_id}").items():
        if field.startswith(b"f:"):
            weights[field.removeprefix(b"f:").decode()] = float(value) * decay
    return weights
