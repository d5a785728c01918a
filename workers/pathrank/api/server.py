"""The API's HTTP server: authentication, routing, and the mapping of errors to responses.

It uses aiohttp's low-level server, so that it can reject a request before its body is read or requested.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web

from pathrank.api.agent_routes import AGENTS_PREFIX, AgentRoutes
from pathrank.api.bodies import read_body
from pathrank.api.errors import ApiError, OverloadError, UnavailableError
from pathrank.api.listener import Listener
from pathrank.api.message_writer import MessageWriter
from pathrank.api.openapi import Accepted, build_openapi_document
from pathrank.api.overload import OverloadDetector
from pathrank.api.ranking_queue import RankingQueue
from pathrank.bearer_token import has_bearer_token
from pathrank.observability import metrics
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import InboundKind

logger = logging.getLogger(__name__)

# Percent-encoding expands one character of an agent id to at most this many bytes.
_MAX_ENCODED_CHARACTER_BYTES = 12
_DEFAULT_MAX_LINE_BYTES = 8190
_STOP_TIMEOUT_SECONDS = 4
_STOP_POLL_INTERVAL_SECONDS = 0.01


class _Route(NamedTuple):
    method: str
    # Called with the request and the monotonic time of its arrival. Returns the JSON body of the response.
    handler: Callable[[web.BaseRequest, float], Awaitable[bytes]]
    status: HTTPStatus = HTTPStatus.OK
    is_public: bool = False


class ApiServer:
    """Listens at `url` from its construction until `stop`. Raises PathrankError if the address cannot be bound."""

    def __init__(
        self,
        settings: Settings,
        *,
        token: str,
        detector: OverloadDetector,
        ranking_queue: RankingQueue,
        message_writer: MessageWriter,
        profile_store: ProfileStore,
    ) -> None:
        self._limits = settings.limits
        self._token = token
        self._detector = detector
        self._ranking_queue = ranking_queue
        self._message_writer = message_writer
        self._openapi_body = msgspec.json.encode(build_openapi_document())
        self._is_stopping = False
        agent_routes = AgentRoutes(settings, profile_store, message_writer)
        self._routes_by_template = {
            "/v1/rank": _Route("POST", self._handle_rank),
            "/v1/events": _Route("POST", partial(self._handle_messages, "events"), HTTPStatus.ACCEPTED),
            "/v1/feedback": _Route("POST", partial(self._handle_messages, "feedback"), HTTPStatus.ACCEPTED),
            "/v1/agents/{agent_id}": _Route("GET", agent_routes.handle_profile),
            "/v1/agents/{agent_id}/export": _Route("GET", agent_routes.handle_export),
            "/v1/agents/{agent_id}/merge": _Route("POST", agent_routes.handle_merge, HTTPStatus.ACCEPTED),
            "/openapi.json": _Route("GET", self._handle_openapi, is_public=True),
        }
        self._server = web.Server(
            self._handle_request,
            access_log=None,
            # Malformed requests are not logged, because they can contain a token or an agent id.
            logger=logging.Logger("api.http", logging.CRITICAL),
            auto_decompress=False,
            max_line_size=_DEFAULT_MAX_LINE_BYTES + _MAX_ENCODED_CHARACTER_BYTES * settings.limits.id_length,
        )
        self._listener = Listener(settings.api, self._server)
        self.url = self._listener.url

    async def stop(self) -> None:
        """Stop listening, give the requests in flight up to 4 seconds to finish, and close the connections."""
        self._is_stopping = True
        self._listener.close()
        timeout_at = time.monotonic() + _STOP_TIMEOUT_SECONDS
        # aiohttp's own shutdown would stop reading the bodies that are still arriving.
        while self._detector.in_flight_count and time.monotonic() < timeout_at:
            await asyncio.sleep(_STOP_POLL_INTERVAL_SECONDS)
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=0.25)

    async def _handle_request(self, request: web.BaseRequest) -> web.Response:
        template = _get_route_template(request.rel_url.raw_path)
        route = self._routes_by_template.get(template)
        self._detector.start_request()
        try:
            if route is None:
                template = "other"
                raise ApiError(HTTPStatus.NOT_FOUND, "path", "is not a route; see /openapi.json")
            body = await route.handler(request, self._admit_request(request, route))
            response = web.Response(body=body, status=route.status, content_type="application/json")
        except Exception as error:
            response = _build_error_response(error)
        finally:
            self._detector.finish_request()
        if self._is_stopping:
            response.force_close()
        metrics.API_RESPONSES.labels(template, response.status).inc()
        return response

    def _admit_request(self, request: web.BaseRequest, route: _Route) -> float:
        """Return the monotonic time of the request's arrival. Raises ApiError if it must not be processed."""
        if not (route.is_public or has_bearer_token(request, self._token)):
            reason = "the bearer token is missing or wrong (api.token)"
            raise ApiError(HTTPStatus.UNAUTHORIZED, "Authorization", reason, {"WWW-Authenticate": "Bearer"})
        if request.method != route.method:
            raise ApiError(HTTPStatus.METHOD_NOT_ALLOWED, "method", f"must be {route.method}", {"Allow": route.method})
        if self._is_stopping:
            raise UnavailableError("server", "is stopping, and did not process the request")
        now = time.monotonic()
        arrived_at = self._detector.estimate_arrival_time(now)
        if self._detector.should_shed(arrived_at, now):
            raise OverloadError
        return arrived_at

    async def _handle_rank(self, request: web.BaseRequest, arrived_at: float) -> bytes:
        is_body_received = request.content.is_eof()
        body = await read_body(request, self._limits.message_bytes)
        if not is_body_received:
            # The time that a client takes to send its body is no sign of overload.
            arrived_at = self._detector.estimate_arrival_time(time.monotonic())
        return await self._ranking_queue.submit_request(body, arrived_at)

    async def _handle_messages(self, kind: InboundKind, request: web.BaseRequest, _arrived_at: float) -> bytes:
        body = await read_body(request, self._limits.message_bytes)
        return msgspec.json.encode(Accepted(await self._message_writer.write_messages(kind, body)))

    async def _handle_openapi(self, _request: web.BaseRequest, _arrived_at: float) -> bytes:
        return self._openapi_body


def _get_route_template(raw_path: str) -> str:
    """Return `raw_path` with its agent id, if it has one, replaced by `{agent_id}`."""
    if not raw_path.startswith(AGENTS_PREFIX):
        return raw_path
    encoded_id, separator, suffix = raw_path.removeprefix(AGENTS_PREFIX).partition("/")
    return f"{AGENTS_PREFIX}{{agent_id}}{separator}{suffix}" if encoded_id else raw_path


def _build_error_response(error: Exception) -> web.Response:
    if isinstance(error, InvalidMessage):
        error = ApiError(HTTPStatus.BAD_REQUEST, error.field, error.reason)
    if not isinstance(error, ApiError):
        logger.error("could not process a request", exc_info=error)
        reason = f"internal error ({type(error).__name__}); see the worker's log"
        error = ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "server", reason)
    body = msgspec.json.encode(error.body)
    return web.Response(body=body, status=error.status, headers=error.headers, content_type="application/json")
