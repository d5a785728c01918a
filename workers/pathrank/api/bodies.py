"""Reads request bodies, with bounds on their size and on the time that they take to arrive."""

import asyncio
import zlib
from http import HTTPStatus

from aiohttp import HttpVersion11, hdrs, web
from aiohttp.http import HttpProcessingError

from pathrank.api.errors import ApiError, MessageTooLargeError
from pathrank_schemas.errors import InvalidMessage

_READ_TIMEOUT_SECONDS = 30
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


async def read_body(request: web.BaseRequest, max_bytes: int) -> bytes:
    """Return the decompressed body. Raises ApiError or InvalidMessage, as soon as it is known to exceed `max_bytes`."""
    if (request.content_length or 0) > max_bytes:
        raise MessageTooLargeError("message", max_bytes)
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise ApiError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Content-Encoding", "must be gzip, identity or absent")
    try:
        body = request.content.read_nowait() if request.content.is_eof() else await _receive_body(request, max_bytes)
    except web.RequestPayloadError, HttpProcessingError, ConnectionError:
        raise InvalidMessage("message", "is truncated, or its transfer encoding is invalid") from None
    if encoding == "gzip" and len(body) <= max_bytes:
        body = _decompress_gzip(body, max_bytes)
    if len(body) > max_bytes:
        raise MessageTooLargeError("message", max_bytes)
    if not body:
        raise InvalidMessage("message", "is empty")
    return body


async def _receive_body(request: web.BaseRequest, max_bytes: int) -> bytes:
    """Wait for the body, and return all of it or a prefix that is longer than `max_bytes`."""
    if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
            while len(body) <= max_bytes and (chunk := await request.content.readany()):
                body += chunk
    except TimeoutError:
        reason = f"did not arrive within {_READ_TIMEOUT_SECONDS} s"
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, "message", reason) from None
    return bytes(body)


def _decompress_gzip(compressed: bytes, max_bytes: int) -> bytes:
    """Return all of the content, or a prefix that is longer than `max_bytes`."""
    decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)
    try:
        body = decompressor.decompress(compressed, max_bytes + 1)
    except zlib.error as error:
        raise InvalidMessage("message", f"is not valid gzip ({error})") from None
    if len(body) <= max_bytes and (not decompressor.eof or decompressor.unused_data):
        raise InvalidMessage("message", "is not exactly one complete gzip member")
    return body
