"""The routes of the JSON API: each validates its query parameters, and calls a view."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pathrank.dashboard.agent_profile import AgentQuery, build_agent_view
from pathrank.dashboard.errors import DashboardError
from pathrank.dashboard.explain.service import RequestExplorer
from pathrank.dashboard.health.collector import HealthCollector
from pathrank.dashboard.learning import LearningView
from pathrank.dashboard.overview import OverviewView
from pathrank.storage.experiment_store import TIME_SERIES, TimeSeries
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.decoding import convert_validation_error

_VIEW_TIMEOUT_SECONDS = 5

type Query = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class DashboardViews:
    """What the routes read from."""

    health: HealthCollector
    overview: OverviewView
    learning: LearningView
    requests: RequestExplorer
    profile_store: ProfileStore


class _RecentRequestsQuery(Struct):
    agent: Annotated[str, Meta(min_length=1)]
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class _RequestQuery(Struct):
    agent: Annotated[str, Meta(min_length=1)]
    id: Annotated[str, Meta(min_length=1)]
    at: Annotated[float, Meta(ge=0, le=1e11)] | None = None


async def _get_health(views: DashboardViews, query: Query) -> object:
    return views.health.build_report()


async def _get_overview(views: DashboardViews, query: Query) -> object:
    time_series = _parse_range(query)
    async with asyncio.timeout(_VIEW_TIMEOUT_SECONDS):
        return await views.overview.build_overview(query.get("model"), time_series)


async def _get_learning(views: DashboardViews, query: Query) -> object:
    time_series = _parse_range(query)
    async with asyncio.timeout(_VIEW_TIMEOUT_SECONDS):
        return await views.learning.build_view(time_series)


async def _get_agent(views: DashboardViews, query: Query) -> object:
    agent_query = _parse_query(query, AgentQuery)
    return await build_agent_view(views.profile_store, agent_query)


async def _get_recent_requests(views: DashboardViews, query: Query) -> object:
    parameters = _parse_query(query, _RecentRequestsQuery)
    return await views.requests.list_recent_requests(parameters.agent, parameters.limit)


async def _get_request(views: DashboardViews, query: Query) -> object:
    parameters = _parse_query(query, _RequestQuery)
    return await views.requests.explain_request(parameters.agent, parameters.id, parameters.at)


def _parse_range(query: Query) -> TimeSeries:
    time_range = query.get("range", "15m")
    if time_range not in TIME_SERIES:
        raise DashboardError(f"range must be one of {', '.join(TIME_SERIES)}", HTTPStatus.BAD_REQUEST)
    return TIME_SERIES[time_range]


def _parse_query[T](query: Query, query_type: type[T]) -> T:
    """Convert `query`, in which an empty parameter counts as absent."""
    try:
        return msgspec.convert({name: value for name, value in query.items() if value}, query_type, strict=False)
    except msgspec.ValidationError as error:
        invalid = convert_validation_error(error)
        raise DashboardError(f"{invalid.field} {invalid.reason}", HTTPStatus.BAD_REQUEST) from None


# A route returns a JSON value. It raises DashboardError, or one of `REDIS_ERRORS` while Redis is unavailable.
ROUTES: dict[str, Callable[[DashboardViews, Query], Awaitable[object]]] = {
    "/api/health": _get_health,
    "/api/overview": _get_overview,
    "/api/learning": _get_learning,
    "/api/agent": _get_agent,
    "/api/requests": _get_recent_requests,
    "/api/request": _get_request,
}
