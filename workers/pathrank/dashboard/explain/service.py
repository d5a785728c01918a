"""Builds the responses of `/api/requests` and `/api/request`. The keys are a documented interface."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from pathrank.dashboard.descriptions import JsonObject
from pathrank.dashboard.errors import DashboardError
from pathrank.dashboard.explain.explanation import RequestExplanation, summarize_rankings
from pathrank.dashboard.explain.lookup import open_agent_lookup
from pathrank.experiments.agent_records import get_request_time
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileQuery, ProfileSnapshot, ProfileStore
from pathrank_schemas.errors import PathrankError

_MAX_CONCURRENT_SEARCHES = 2
_SEARCH_TIMEOUT_SECONDS = 30
_REDIS_TIMEOUT_SECONDS = 5


class RequestExplorer:
    """Runs the searches in threads. Its methods raise DashboardError, or one of `REDIS_ERRORS`.

    Nothing is shown unless a `forget` can be ruled out: by the profile store, or else by the events topic.
    """

    def __init__(self, settings: Settings, profile_store: ProfileStore) -> None:
        self._settings = settings
        self._profile_store = profile_store
        self._running_tasks: set[asyncio.Task[object]] = set()

    async def list_recent_requests(self, agent_id: str, limit: int) -> JsonObject:
        """Return a summary of the agent's latest `limit` rankings."""
        snapshot = await self._read_snapshot(ProfileQuery(agent_id, time.time(), features=[], item_ids=[]))

        def search_topics() -> JsonObject:
            with open_agent_lookup(self._settings, agent_id) as lookup:
                records, coverage = lookup.find_rankings(limit=limit, since=snapshot.forgotten_at)
                if records and not snapshot.is_complete:
                    _check_forget_search(is_complete=lookup.find_forget_events(min(map(get_request_time, records))))
                forgotten_at = lookup.forgotten_at
            records = [record for record in records if get_request_time(record) > forgotten_at]
            return {"search": coverage, "requests": summarize_rankings(records)}

        return {"now": time.time(), "agent_id": agent_id} | await self._run_search(search_topics)

    async def explain_request(self, agent_id: str, request_id: str, served_at: float | None) -> JsonObject:
        """Return the explanation of a request. `served_at` is the epoch time at which its ranking is expected."""
        snapshot = await self._read_snapshot(ProfileQuery(agent_id, time.time(), features=[], item_ids=[]))

        def search_topics() -> tuple[object, RequestExplanation | None]:
            with open_agent_lookup(self._settings, agent_id) as lookup:
                records, coverage = lookup.find_rankings(
                    limit=1, since=snapshot.forgotten_at, request_id=request_id, served_at=served_at
                )
                if not records:
                    return coverage, None
                if not snapshot.is_complete:
                    _check_forget_search(is_complete=lookup.find_forget_events(get_request_time(records[0])))
                related = lookup.find_related_records(request_id, records[0])
                forgotten_at = max(snapshot.forgotten_at, lookup.forgotten_at)
            if get_request_time(records[0]) <= forgotten_at:
                return coverage, None
            return coverage, RequestExplanation(self._settings, records[0], related, forgotten_at)

        coverage, explanation = await self._run_search(search_topics)
        response: JsonObject = {"now": time.time(), "agent_id": agent_id, "request_id": request_id, "search": coverage}
        if explanation is None:
            empty_lists: JsonObject = {"incomplete_topics": [], "models": [], "feedback": []}
            return response | empty_lists | dict.fromkeys(("ranking", "request", "filtered"))
        profile = await self._read_snapshot(explanation.build_profile_query(agent_id, time.time()))
        return response | await asyncio.to_thread(explanation.build_view, profile.interests)

    async def _read_snapshot(self, query: ProfileQuery) -> ProfileSnapshot:
        async with asyncio.timeout(_REDIS_TIMEOUT_SECONDS):
            (snapshot,) = await self._profile_store.read_snapshots([query], time.time())
        return snapshot

    async def _run_search[T](self, search_topics: Callable[[], T]) -> T:
        """Return the result of `search_topics`, which counts as running until its thread ends, even after a timeout."""
        if len(self._running_tasks) >= _MAX_CONCURRENT_SEARCHES:
            raise DashboardError("other searches are running; try again", HTTPStatus.TOO_MANY_REQUESTS)
        task = asyncio.create_task(asyncio.to_thread(search_topics))
        self._running_tasks.add(task)
        task.add_done_callback(self._running_tasks.discard)
        try:
            return await asyncio.wait_for(asyncio.shield(task), _SEARCH_TIMEOUT_SECONDS)
        except DashboardError:
            raise
        except TimeoutError:
            raise DashboardError("Kafka is unavailable: no response", HTTPStatus.SERVICE_UNAVAILABLE) from None
        except PathrankError as error:
            raise DashboardError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from None


def _check_forget_search(*, is_complete: bool) -> None:
    if not is_complete:
        message = "cannot rule out that this agent is forgotten, until ingest has caught up with the events topic"
        raise DashboardError(message, HTTPStatus.SERVICE_UNAVAILABLE)
