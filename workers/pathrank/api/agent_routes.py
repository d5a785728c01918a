"""The routes under `/v1/agents/{agent_id}`: the profile, the export and the merge."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote_to_bytes

import msgspec
from aiohttp import web

from pathrank.api.bodies import read_body
from pathrank.api.errors import UnavailableError
from pathrank.api.message_writer import MessageWriter
from pathrank.api.openapi import Accepted, AgentProfile, Merge
from pathrank.experiments.agent_export import export_agent
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS, REPLY_TIMEOUT_SECONDS
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.decoding import convert_validation_error
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import Event
from pathrank_schemas.lenient import decode_leniently
from pathrank_schemas.timestamps import format_expiries

AGENTS_PREFIX = "/v1/agents/"
# Each read holds a connection of the Redis pool, which rankings also need.
_MAX_CONCURRENT_READS = 8
_EXPORT_TIMEOUT_SECONDS = 120


class AgentRoutes:
    """Each handler takes the request and the time of its arrival, and returns the JSON body of the response."""

    def __init__(self, settings: Settings, profile_store: ProfileStore, message_writer: MessageWriter) -> None:
        self._settings = settings
        self._profile_store = profile_store
        self._message_writer = message_writer
        self._reads = asyncio.Semaphore(_MAX_CONCURRENT_READS)

    async def handle_profile(self, request: web.BaseRequest, _arrived_at: float) -> bytes:
        agent_id = self._parse_agent_id(request)
        async with self._limit_read(REPLY_TIMEOUT_SECONDS):
            now = time.time()
            profile = await self._profile_store.read_profile(agent_id, now, now)
        return msgspec.json.encode(AgentProfile(profile.weights, format_expiries(profile.muted), profile.muted_items))

    async def handle_export(self, request: web.BaseRequest, _arrived_at: float) -> bytes:
        agent_id = self._parse_agent_id(request)
        async with self._limit_read(_EXPORT_TIMEOUT_SECONDS):
            return msgspec.json.encode(await export_agent(self._profile_store, self._settings, agent_id))

    async def handle_merge(self, request: web.BaseRequest, _arrived_at: float) -> bytes:
        """Write the `merge` event that the path and the body describe."""
        target_id = self._parse_agent_id(request)
        body = await read_body(request, self._settings.limits.message_bytes)
        try:
            merge = decode_leniently(body, Merge)
        except msgspec.ValidationError as error:
            raise convert_validation_error(error) from None
        event = Event(agent_id=target_id, type="merge", source_id=merge.source_id, timestamp=merge.timestamp)
        return msgspec.json.encode(
            Accepted(await self._message_writer.write_messages("events", msgspec.json.encode(event)))
        )

    def _parse_agent_id(self, request: web.BaseRequest) -> str:
        encoded_id, _, _ = request.rel_url.raw_path.removeprefix(AGENTS_PREFIX).partition("/")
        try:
            agent_id = unquote_to_bytes(encoded_id).decode()
        except UnicodeError:
            raise InvalidMessage("agent_id", "is not percent-encoded UTF-8") from None
        self._settings.limits.check_size("id_length", "agent_id", len(agent_id))
        return agent_id

    @asynccontextmanager
    async def _limit_read(self, timeout_seconds: float) -> AsyncIterator[None]:
        """Bound the duration and the concurrency of a read. Raises UnavailableError if Redis fails."""
        try:
            async with asyncio.timeout(timeout_seconds), self._reads:
                yield
        except REDIS_ERRORS as error:
            raise UnavailableError("redis", f"cannot read the profile ({type(error).__name__})") from None
