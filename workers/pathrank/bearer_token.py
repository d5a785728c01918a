"""The token check of the dashboard and the API."""

import hmac

from aiohttp import hdrs, web


def has_bearer_token(request: web.BaseRequest, token: str) -> bool:
    """Return whether the request's `Authorization` header has `token`, which is compared in constant time."""
    scheme, _, credentials = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    # A token is ASCII, and the header can contain any bytes.
    is_token_equal = credentials.isascii() and hmac.compare_digest(credentials.strip(), token)
    return is_token_equal and scheme.lower() == "bearer"
