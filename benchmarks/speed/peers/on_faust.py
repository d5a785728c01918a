"""Ingest with Faust one event at a time: a validated Record, and one awaited Redis call per event."""

from collections.abc import AsyncIterable

import faust
from redis.asyncio import Redis

from benchmarks.speed.peers.faust_app import app, run_worker
from benchmarks.speed.peers.job import (
    EVENT_WEIGHTS,
    EVENTS_TOPIC,
    REDIS_URL,
    WRITE_EVENTS_SCRIPT,
    build_script_arguments,
)


class Event(faust.Record, validation=True, coerce=True):
    """An interaction event or its reversal."""

    agent_id: str
    type: str
    item_id: str
    timestamp: float
    features: list[str] | None = None


write_events = Redis.from_url(REDIS_URL).register_script(WRITE_EVENTS_SCRIPT)


@app.agent(app.topic(EVENTS_TOPIC, value_type=Event))
async def ingest_events(events: AsyncIterable[Event]) -> None:
    async for event in events:
        if event.type in EVENT_WEIGHTS:
            await write_events(**build_script_arguments([event]))


if __name__ == "__main__":
    run_worker()
