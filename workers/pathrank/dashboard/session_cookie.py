"""The cookie that keeps a browser signed in. It holds a signed expiry time, so a worker stores nothing for it."""

import hmac
import time

from aiohttp import hdrs, web

_LIFETIME_SECONDS = 24 * 3600


class SessionCookie:
    """Every worker with the same `token` accepts the cookie, and a change of the token invalidates it."""

    def __init__(self, token: str) -> None:
        self._key = token.encode()
        # A browser shares its cookies among all ports of a host, so each token has a cookie name of its own.
        self._name = f"pathrank_{self._sign('name')[:12]}"

    def is_valid(self, request: web.BaseRequest) -> bool:
        """Return whether `request` has a cookie that `add_to_response` has set, and that has not expired."""
        value = request.cookies.get(self._name, "")
        expires_at, _, signature = value.partition(".")
        return (
            value.isascii() and hmac.compare_digest(signature, self._sign(expires_at)) and int(expires_at) > time.time()
        )

    def add_to_response(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        expires_at = str(int(time.time()) + _LIFETIME_SECONDS)
        self._set_cookie(request, response, f"{expires_at}.{self._sign(expires_at)}", _LIFETIME_SECONDS)

    def expire_in_response(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        self._set_cookie(request, response, "", 0)

    def _set_cookie(self, request: web.BaseRequest, response: web.StreamResponse, value: str, max_age: int) -> None:
        # Without `Path`, a browser uses the directory of the URL that it requested, which includes a proxy's prefix.
        cookie = f"{self._name}={value}; Max-Age={max_age}; HttpOnly; SameSite=Strict"
        # A browser sends `Origin` with a POST or a DELETE, so a TLS proxy needs no configuration.
        schemes = (request.headers.get(name, "") for name in (hdrs.ORIGIN, hdrs.X_FORWARDED_PROTO))
        is_secure = any(scheme.startswith("https") for scheme in schemes)
        response.headers.add(hdrs.SET_COOKIE, f"{cookie}; Secure" if is_secure else cookie)

    def _sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256").hex()
