"""The client for asyncio applications."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Self

from pathrank.client.encoding import RequestLike
from pathrank.client.messages import build_event, build_feedback, build_request
from pathrank.client.transport import DEFAULT_RANK_TIMEOUT_SECONDS, DEFAULT_SEND_TIMEOUT_SECONDS
from pathrank.client.transport_factory import create_transport
from pathrank.settings import Settings, load_settings
from pathrank_schemas.inbound import Id, Time
from pathrank_schemas.outbound import Ranking, Result


class AsyncClient:
    """`Client` with coroutines as methods. Its arguments, results and errors are the same.

    Use it on one event loop, from any number of tasks. The constructor does not block: it connects on entering
    `async with`, or on the first call.
    """

    def __init__(
        self, servers: str | None = None, *, token: str | None = None, settings: Settings | None = None
    ) -> None:
        settings = settings or load_settings()
        self._limits = settings.limits
        self._transport = create_transport(servers, token, settings, is_async=True)
        self._event_weights = None if self._transport.reports_invalid_messages else settings.affinity.event_weights

    async def send_event(
        self,
        agent_id: Id,
        type: str,
        item_id: Id | None = None,
        features: Collection[str] | Mapping[str, float] | None = None,
        timestamp: Time | datetime | None = None,
        *,
        request_id: Id | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Send an event, as `Client.send_event` does."""
        event = build_event(
            self._limits,
            self._event_weights,
            agent_id=agent_id,
            type=type,
            item_id=item_id,
            features=features,
            timestamp=timestamp,
            request_id=request_id,
        )
        await self._transport.send_message(event, timeout)

    async def merge_agents(
        self,
        source_id: Id,
        target_id: Id,
        *,
        timestamp: Time | datetime | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Merge `source_id` into `target_id`, as `Client.merge_agents` does."""
        event = build_event(
            self._limits,
            self._event_weights,
            agent_id=target_id,
            type="merge",
            source_id=source_id,
            timestamp=timestamp,
        )
        await self._transport.send_message(event, timeout)

    async def send_feedback(
        self,
        ranking: Ranking | None = None,
        result: Result | None = None,
        rating: float | None = None,
        *,
        agent_id: Id | None = None,
        request_id: Id | None = None,
        item_id: Id | None = None,
        shown: Sequence[Id] | None = None,
        timeout: float = DEFAULT_SEND_TIMEOUT_SECONDS,
    ) -> None:
        """Send feedback on a ranking, as `Client.send_feedback` does."""
        feedback = build_feedback(
            self._limits,
            ranking=ranking,
            result=result,
            rating=rating,
            agent_id=agent_id,
            request_id=request_id,
            item_id=item_id,
            shown=shown,
        )
        await self._transport.send_message(feedback, timeout)

    async def rank(self, request: RequestLike, timeout: float = DEFAULT_RANK_TIMEOUT_SECONDS) -> Ranking:
        """Return the ranking of `request`, as `Client.rank` does."""
        return await self._transport.fetch_ranking(build_request(self._limits, request), timeout)

    async def close(self) -> None:
        """Close the connections. It is idempotent."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        await self._transport.connect()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()
