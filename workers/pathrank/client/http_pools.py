"""Pools of keep-alive HTTP connections: urllib3 for `Client`, and aiohttp for `AsyncClient`.

Neither follows redirects or uses a proxy, so the token goes only to the given URL. Both verify certificates against
the system's CAs, or those in the file that `SSL_CERT_FILE` names.
"""

import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol
from urllib.parse import urlsplit

import urllib3

if TYPE_CHECKING:
    import aiohttp

_MAX_CONNECTIONS = 100


class HttpResponse(NamedTuple):
    status: int
    retry_after: str | None
    body: bytes


class ConnectionPool(Protocol):
    async def post(self, route: str, body: bytes, headers: Mapping[str, str], timeout_seconds: float) -> HttpResponse:
        """Send `body` to `route` under the pool's URL.

        Raises TimeoutError, ConnectionResetError if an open connection breaks, and OSError for any other failure.
        """

    async def close(self) -> None:
        """Close the connections."""


class BlockingPool:
    """A thread-safe pool whose coroutines block instead of suspending."""

    def __init__(self, url: str) -> None:
        self._base_path = urlsplit(url).path
        self._pool = urllib3.connection_from_url(url, maxsize=_MAX_CONNECTIONS, retries=False)

    async def post(self, route: str, body: bytes, headers: Mapping[str, str], timeout_seconds: float) -> HttpResponse:
        timeout = urllib3.Timeout(total=timeout_seconds)
        try:
            response = self._pool.urlopen(
                "POST", self._base_path + route, body=body, headers=headers, timeout=timeout, redirect=False
            )
        # This class derives from urllib3's TimeoutError, although it is raised for a rejected connection.
        except urllib3.exceptions.NewConnectionError as error:
            raise OSError(str(error.__cause__ or error)) from None
        except urllib3.exceptions.TimeoutError:
            raise TimeoutError from None
        except urllib3.exceptions.ProtocolError as error:
            raise ConnectionResetError(str(error)) from None
        except urllib3.exceptions.HTTPError as error:
            raise OSError(str(error)) from None
        return HttpResponse(response.status, response.headers.get("Retry-After"), response.data)

    async def close(self) -> None:
        self._pool.close()


class AsyncPool:
    """A pool for the event loop that first uses it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._ssl_context = ssl.create_default_context() if url.startswith("https:") else None
        self._session: aiohttp.ClientSession | None = None

    async def post(self, route: str, body: bytes, headers: Mapping[str, str], timeout_seconds: float) -> HttpResponse:
        # Imported here so that a blocking client does not load it.
        import aiohttp

        if self._session is None:
            connector = aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, ssl=self._ssl_context or True)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        # By default, aiohttp rounds a timeout of 5 seconds or more up to a whole second.
        timeout = aiohttp.ClientTimeout(total=timeout_seconds, ceil_threshold=float("inf"))
        try:
            async with self._session.post(
                self._url + route, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                return HttpResponse(response.status, response.headers.get("Retry-After"), await response.read())
        except TimeoutError:
            raise TimeoutError from None
        # Only the text of an error is kept, because its `repr` can contain the request's headers.
        except aiohttp.ClientConnectorError as error:
            raise OSError(str(error)) from None
        except aiohttp.ClientError as error:
            raise ConnectionResetError(str(error)) from None

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
