"""Fixtures for a profile store on a real server: the embedded Valkey and, if it is installed, redis-server."""

import asyncio
import json
import shutil

import pytest
import redis

from pathrank.embedded.processes import RedisServer
from pathrank.settings import Settings
from pathrank.storage.profile_store import OffsetRange, PathMemoryQuery, ProfileQuery, ProfileStore
from pathrank_models.config import SECONDS_PER_DAY, AffinityConfig
from pathrank_models.profile.entries import build_event_entry, build_feedback_entry
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_schemas.decoding import decode_event, decode_feedback
from pathrank_schemas.limits import Limits
from tests.support.messages import make_event
from tests.support.ranking import NOW, score_static

# None selects the embedded server.
SERVER_PROGRAMS = [None, "redis-server"] if shutil.which("redis-server") else [None]
# The custom types that `build_entries` accepts.
EVENT_WEIGHTS = {"click": 0.5, "unlock": 5, "skip": -1.5, "ignore": 0}
# The keys of the paths that `make_rating` rates.
MEMORY_KEYS = compute_memory_keys(
    score_static({"roots": ["r"], "edges": [{"source": "r", "target": target, "type": "uses"} for target in "abc"]})
)


def make_padding_events(event_count):
    """Return events with no weight. Once a profile has over 160 registers and names, Redis stores its sums."""
    return [
        make_event("ada", "unshare", f"padding {index}", timestamp=NOW - SECONDS_PER_DAY)
        for index in range(event_count)
    ]


def make_forget_event(timestamp):
    return make_event("ada", "forget", None, timestamp=timestamp)


def make_rating(target, rating, request_id=1, timestamp=NOW):
    path_fields = {"path": ["r", target], "relations": ["uses"]}
    return {"agent_id": "ada", "request_id": request_id, "rating": rating, "timestamp": timestamp} | path_fields


def build_entries(messages, now):
    """Validate event and feedback dictionaries, and return their entries by agent id."""
    entries_by_agent = {}
    for message in messages:
        encoded = json.dumps(message).encode()
        if "rating" in message:
            validated = decode_feedback(encoded, Limits(), now)
            entry = build_feedback_entry(validated)
        else:
            validated = decode_event(encoded, Limits(), now, event_weights=EVENT_WEIGHTS)
            entry = build_event_entry(validated)
        entries_by_agent.setdefault(validated.agent_id, []).append(entry)
    return entries_by_agent


def build_in_memory_store(messages, agent_id, now=NOW, config=None):
    in_memory_store = InMemoryProfileStore(config or AffinityConfig())
    for entry in build_entries(messages, now).get(agent_id, []):
        in_memory_store.apply_entry(entry, now)
    return in_memory_store


class BlockingStore:
    """A synchronous wrapper of `ProfileStore`. `run` runs a coroutine, and `redis` is a separate plain client."""

    def __init__(self, server, runner, lease_seconds=60, cluster=False, **settings):
        self.server = server
        self.run = runner.run
        self.redis = redis.Redis.from_url(server.url)
        self.profile_store = ProfileStore(
            Settings(redis={"url": server.url, "lease_seconds": lease_seconds, "cluster": cluster}, **settings)
        )

    def write_messages(self, messages, now, **options):
        return self.run(self.profile_store.write_entries(build_entries(messages, now), now, **options))

    def read_snapshot(self, agent_id, now, *, features=(), item_ids=(), **options):
        query = ProfileQuery(agent_id, now, features=features, item_ids=item_ids, **options)
        (snapshot,) = self.run(self.profile_store.read_snapshots([query], now))
        return snapshot

    def read_profile(self, agent_id, now):
        return self.run(self.profile_store.read_profile(agent_id, now, now))

    def read_path_memory(self, agent_id, revision=None, memory_keys=MEMORY_KEYS):
        query = PathMemoryQuery(agent_id, memory_keys, NOW, revision)
        (sums,) = self.run(self.profile_store.read_path_memories([query], NOW))
        return sums

    def write_offset_range(self, start_offset, end_offset, current_age_seconds=0):
        """Record a range of the only partition, and return the gap offsets."""
        offset_range = OffsetRange("events/0", start_offset, end_offset, current_age_seconds)
        return self.write_messages([], NOW, offset_ranges=[offset_range], partition_count=1).gap_offsets

    def finish_maintenance(self, now):
        while self.run(self.profile_store.maintain_profiles(now)):
            pass

    def list_profile_keys(self):
        return self.redis.keys("*}:*")


@pytest.fixture(scope="module", params=SERVER_PROGRAMS, ids=lambda program: program or "valkey")
def profile_redis_server(request, tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), program=request.param) as server:
        yield server.wait_until_ready()


@pytest.fixture
def open_profile_store(profile_redis_server):
    """Yield a function that opens a `BlockingStore` with the given settings. All of them share one server."""
    opened_stores = []
    with asyncio.Runner() as runner:

        def open_store(**settings):
            store = BlockingStore(profile_redis_server, runner, **settings)
            opened_stores.append(store)
            return store

        yield open_store
        for store in opened_stores:
            runner.run(store.profile_store.connection.close())


@pytest.fixture
def blocking_store(open_profile_store):
    """Return a store with the default settings, on an empty server."""
    store = open_profile_store()
    store.redis.flushall()
    return store
