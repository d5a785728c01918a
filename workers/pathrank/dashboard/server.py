"""The dashboard's HTTP server. The static files contain no data and are public; the JSON API requires the token."""

import asyncio
import errno
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import msgspec
from aiohttp import web

from pathrank.bearer_token import has_bearer_token
from pathrank.dashboard.errors import DashboardError
from pathrank.dashboard.routes import ROUTES, DashboardViews
from pathrank.dashboard.session_cookie import SessionCookie
from pathrank.settings import DashboardSettings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_TYPE_BY_SUFFIX = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_BIND_RETRY_SECONDS = 2

type Handler = Callable[[web.Request], Awaitable[web.Response]]


class DashboardServer:
    """Serves the page and its API. If `settings.token` is unset, a random token is generated and logged."""

    def __init__(self, settings: DashboardSettings, views: DashboardViews) -> None:
        self._settings = settings
        self._views = views
        self._token = settings.token.get_secret_value() if settings.token else secrets.token_urlsafe(24)
        self._cookie = SessionCookie(self._token)
        app = web.Application()
        for path in _STATIC_DIRECTORY.rglob("*"):
            if path.suffix in _CONTENT_TYPE_BY_SUFFIX:
                route = "/" + path.relative_to(_STATIC_DIRECTORY).as_posix().removesuffix("index.html")
                app.router.add_get(route, _create_file_handler(path))
        for route in ROUTES:
            app.router.add_get(route, self._handle_api_request)
        app.router.add_post("/api/session", self._handle_sign_in)
        app.router.add_delete("/api/session", self._handle_sign_out)
        app.on_response_prepare.append(_add_security_headers)
        # Requests are not logged, not even malformed ones, because they can contain a token or an agent id.
        silent_logger = logging.Logger("dashboard.http", logging.CRITICAL)
        self._runner = web.AppRunner(
            app, access_log=None, logger=silent_logger, shutdown_timeout=1, max_line_size=16_384, max_field_size=32_768
        )

    async def start(self) -> None:
        """Start to listen. Raises PathrankError if the address is invalid.

        A port that is in use is only logged, since another evaluate worker may be serving the dashboard there. Run
        `wait_for_port` in the background to take over when that worker stops.
        """
        await self._runner.setup()
        is_listening = await self._bind_port()
        if not is_listening:
            port = self._settings.port
            logger.warning("port %d (dashboard.port) is taken; the dashboard starts when it is free", port)

    async def wait_for_port(self) -> None:
        """Retry binding the port until the server listens. Returns at once if it already does."""
        while not self._runner.addresses:
            await asyncio.sleep(_BIND_RETRY_SECONDS)
            await self._bind_port()

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _bind_port(self) -> bool:
        """Listen on the configured address and log the URL. Return False if the port is in use."""
        host = self._settings.host
        port = self._settings.port
        is_ipv6 = ":" in host
        try:
            server_socket = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
            raise PathrankError(f"cannot listen on {host}:{port} (dashboard.host, .port): {error.strerror}") from None
        await web.SockSite(self._runner, server_socket).start()
        # Browsers do not send the URL fragment, so a token in it cannot reach a proxy's log.
        fragment = "" if self._settings.token else f"#token={self._token}"
        url_host = f"[{host}]" if is_ipv6 else host
        _, bound_port, *_ = server_socket.getsockname()
        logger.info("dashboard at http://%s:%d/%s", url_host, bound_port, fragment)
        return True

    async def _handle_sign_in(self, request: web.Request) -> web.Response:
        # A cookie cannot renew itself, so that a copy of it expires.
        if not has_bearer_token(request, self._token):
            return _build_unauthorized_response()
        response = web.Response(status=HTTPStatus.NO_CONTENT)
        self._cookie.add_to_response(request, response)
        return response

    async def _handle_sign_out(self, request: web.Request) -> web.Response:
        response = web.Response(status=HTTPStatus.NO_CONTENT)
        self._cookie.expire_in_response(request, response)
        return response

    async def _handle_api_request(self, request: web.Request) -> web.Response:
        """Authenticate the request, call its route, and convert an exception to a JSON error."""
        if not (has_bearer_token(request, self._token) or self._cookie.is_valid(request)):
            return _build_unauthorized_response()
        try:
            return _build_json_response(await ROUTES[request.path](self._views, request.query))
        except DashboardError as error:
            return _build_error_response(str(error), error.status)
        except REDIS_ERRORS:
            return _build_error_response("Redis is unavailable", HTTPStatus.SERVICE_UNAVAILABLE)
        except Exception:
            logger.exception("a dashboard request failed")
            return _build_error_response("internal error; see the worker's log", HTTPStatus.INTERNAL_SERVER_ERROR)


def _build_unauthorized_response() -> web.Response:
    response = _build_error_response("the token is missing or wrong", HTTPStatus.UNAUTHORIZED)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _build_json_response(value: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _build_error_response(message: str, status: HTTPStatus) -> web.Response:
    return _build_json_response({"error": message}, status)


def _create_file_handler(path: Path) -> Handler:
    """Read the file at `path` once, and return a handler that serves it from memory."""
    body = path.read_bytes()
    content_type = _CONTENT_TYPE_BY_SUFFIX[path.suffix]

    async def handle_request(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    return handle_request


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
