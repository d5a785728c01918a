"""A client's transport over the HTTP API."""

import random
import time
from http import HTTPStatus
from typing import override
from urllib.parse import urlsplit

import msgspec
from pydantic import SecretStr, ValidationError

from pathrank.client.errors import RequestRefused
from pathrank.client.http_pools import ConnectionPool, HttpResponse
from pathrank.client.messages import OutgoingMessage, OutgoingRequest
from pathrank.client.transport import Transport, decode_ranking
from pathrank.client.waiting import Waiter
from pathrank.settings import ApiSettings, Settings
from pathrank_schemas.errors import InvalidMessage, PathrankError
from pathrank_schemas.outbound import Ranking

_DEFAULT_RETRY_DELAY_SECONDS = 1
# A retry waits up to this much longer than `Retry-After`, so that rejected callers do not all return at once.
_MAX_RETRY_JITTER_SECONDS = 0.25
# Unlike the functions of `random`, it does not advance the host application's seeded generator.
_JITTER_GENERATOR = random.SystemRandom()


class _ErrorDetail(msgspec.Struct):
    field: str
    reason: str


class _ErrorBody(msgspec.Struct):
    error: _ErrorDetail


class HttpTransport(Transport):
    """Calls the API at `url`. The API applies a message before it responds, so no offsets have to be remembered."""

    reports_invalid_messages = True

    def __init__(self, url: str, token: SecretStr, *, pool: ConnectionPool, waiter: Waiter) -> None:
        self._url = url
        self._token = token
        self._pool = pool
        self._waiter = waiter

    @override
    async def connect(self) -> None:
        """Do nothing, as the pool connects on demand."""

    @override
    async def close(self) -> None:
        self._is_closed = True
        await self._pool.close()

    @override
    async def _deliver_message(self, message: OutgoingMessage, timeout_at: float) -> None:
        await self._call_route(f"/v1/{message.kind}", message.raw, HTTPStatus.ACCEPTED, timeout_at)

    @override
    async def _exchange_request(self, request: OutgoingRequest, timeout_at: float) -> Ranking:
        try:
            return decode_ranking(await self._call_route("/v1/rank", request.raw, HTTPStatus.OK, timeout_at))
        except InvalidMessage as error:
            raise RequestRefused(str(error)) from None

    async def _call_route(self, route: str, body: bytes, expected_status: int, timeout_at: float) -> bytes:
        """Return the response body. A 503 is retried after its `Retry-After`, if that is before `timeout_at`."""
        while True:
            response = await self._post(route, body, timeout_at)
            if response.status == expected_status:
                return response.body
            detail = self._decode_error(response)
            description = f"the API at {self._url} responded with status {response.status}"
            if detail:
                description += f" ({detail.field}: {detail.reason})"

            if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
                delay_seconds = _parse_retry_after(response) + _JITTER_GENERATOR.uniform(0, _MAX_RETRY_JITTER_SECONDS)
                if time.monotonic() + delay_seconds >= timeout_at:
                    raise TimeoutError(f"{description}, and a retry would be too late")
                await self._waiter.sleep(delay_seconds)
            elif detail and response.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE):
                raise InvalidMessage(detail.field, detail.reason)
            elif response.status == HTTPStatus.UNAUTHORIZED:
                raise PathrankError(f"the API at {self._url} rejected the token: it must equal the server's api.token")
            else:
                raise PathrankError(description)

    async def _post(self, route: str, body: bytes, timeout_at: float) -> HttpResponse:
        """Send one request, and once more if its connection breaks: the server may have closed an idle one."""
        try:
            try:
                return await self._post_once(route, body, timeout_at)
            except ConnectionResetError:
                return await self._post_once(route, body, timeout_at)
        except TimeoutError:
            raise TimeoutError(f"no response from the API at {self._url}") from None
        except OSError as error:
            cause = self._redact_token(str(error))
        # Raised outside the handler, so that the exception keeps no reference to one that may contain the token.
        raise PathrankError(f"cannot use the API at {self._url}: {cause}")

    async def _post_once(self, route: str, body: bytes, timeout_at: float) -> HttpResponse:
        self._require_open()
        timeout_seconds = timeout_at - time.monotonic()
        if timeout_seconds <= 0:
            raise TimeoutError
        headers = {"Authorization": f"Bearer {self._token.get_secret_value()}", "Content-Type": "application/json"}
        return await self._pool.post(route, body, headers, timeout_seconds)

    def _decode_error(self, response: HttpResponse) -> _ErrorDetail | None:
        """Return the API's description of an error, or None if the body has another format, as from a proxy."""
        try:
            detail = msgspec.json.decode(response.body, type=_ErrorBody).error
        except msgspec.DecodeError, UnicodeDecodeError:
            return None
        return _ErrorDetail(detail.field, self._redact_token(detail.reason))

    def _redact_token(self, text: str) -> str:
        """Return `text` without the Authorization header's value, which a server or a proxy may have echoed."""
        return text.replace(f"Bearer {self._token.get_secret_value()}", f"Bearer {self._token}")


def parse_api_url(url: str) -> str:
    """Return `url` without a trailing slash. Raises PathrankError, which omits `url` as it may contain a secret."""
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0 and " " not in url
    except ValueError:
        has_address = False
    if not has_address or "@" in parts.netloc or parts.query or parts.fragment:
        raise PathrankError("the API's URL must be http://host:port or https://host:port, with at most a path after it")
    return parts.geturl().rstrip("/")


def resolve_token(token: str | None, settings: Settings) -> SecretStr:
    """Return `token`, or else `api.token`. Raises PathrankError if neither is set, or if `token` is malformed."""
    try:
        resolved_token = settings.api.token if token is None else ApiSettings(token=SecretStr(token)).token
    except ValidationError:
        raise PathrankError("the token must be printable ASCII, with no spaces") from None
    if resolved_token is None:
        raise PathrankError("the API needs a token: pass token=, or set PATHRANK_API_TOKEN")
    return resolved_token


def _parse_retry_after(response: HttpResponse) -> int:
    """Return the seconds in the `Retry-After` header, or a default if it is missing or holds a date."""
    value = response.retry_after or ""
    return int(value) if value.isdecimal() else _DEFAULT_RETRY_DELAY_SECONDS
