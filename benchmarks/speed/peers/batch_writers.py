"""The two ways in which a framework peer validates a batch of events and writes it to Redis.

The peer's first argument selects one: `script` for pydantic and the script in `job`, or `store` for pathrank's decoder
and profile store, which leaves the framework as the only difference from a pathrank worker.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence

from redis.asyncio import Redis

from benchmarks.speed.peers.job import EVENT_COUNT_KEY, REDIS_URL, WRITE_EVENTS_SCRIPT, Event, build_script_arguments
from pathrank.settings import Settings, load_settings
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.profile.entries import RegisterEntry, build_event_entry
from pathrank_schemas.decoding import decode_event

BatchWriter = Callable[[Sequence[bytes]], Awaitable[None]]


def create_batch_writer() -> BatchWriter:
    """Return the writer that the command line selects."""
    return {"script": _create_script_writer, "store": _create_store_writer}[sys.argv[1]]()


def build_entries(values: Iterable[bytes], settings: Settings, now: float) -> dict[str, list[RegisterEntry]]:
    """Decode events with pathrank's decoder, and return their profile entries by agent id."""
    limits = settings.limits
    entries_by_agent = defaultdict(list)
    for value in values:
        event = decode_event(value, limits, now)
        entries_by_agent[event.agent_id].append(build_event_entry(event))
    return entries_by_agent


def _create_script_writer() -> BatchWriter:
    write_events = Redis.from_url(REDIS_URL).register_script(WRITE_EVENTS_SCRIPT)

    async def write_batch(values: Sequence[bytes]) -> None:
        await write_events(**build_script_arguments([Event.model_validate_json(value) for value in values]))

    return write_batch


def _create_store_writer() -> BatchWriter:
    settings = load_settings()
    store = ProfileStore(settings)

    async def write_batch(values: Sequence[bytes]) -> None:
        now = time.time()
        await store.write_entries(build_entries(values, settings, now), now)
        await store.connection.client.incrby(EVENT_COUNT_KEY, len(values))

    return write_batch
