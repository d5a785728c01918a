"""Splits JSON arrays into messages, and sets the fields that the API generates, without decoding the other values."""

import codecs
import json
import math
import secrets
from contextlib import suppress

import msgspec
from msgspec import Raw

from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.lenient import parse_json

_ARRAY_DECODER = msgspec.json.Decoder(list[Raw])
_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Raw])
_STRICT_DECODING_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NULL = Raw(b"null")


def split_array(body: bytes) -> list[Raw] | None:
    """Return the JSON of each element of `body`, or None if it is not an array. Raises InvalidMessage."""
    if not body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return None
    try:
        return _ARRAY_DECODER.decode(body)
    except _STRICT_DECODING_ERRORS:
        return [_encode_lenient_value(element) for element in parse_json(body)]


def set_timestamp(message: bytes, timestamp: float) -> bytes:
    """Return `message` with its `timestamp` field set. Raises InvalidMessage if it is not a JSON object."""
    return msgspec.json.encode(_split_object(message) | {"timestamp": timestamp})


def ensure_request_id(message: bytes) -> bytes:
    """Return `message` with a random `request_id` if it has none. Raises InvalidMessage if it is not a JSON object."""
    fields = _split_object(message)
    if fields.get("request_id", _NULL) != _NULL:
        return message
    return msgspec.json.encode(fields | {"request_id": secrets.token_hex(16)})


def _split_object(message: bytes) -> dict[str, Raw]:
    """Return the JSON of each field of `message`, which may have any form that `parse_json` accepts."""
    with suppress(*_STRICT_DECODING_ERRORS):
        fields = _OBJECT_DECODER.decode(message)
        # Without this field, the object may be a Kafka Connect envelope.
        if "agent_id" in fields:
            return fields
    value = parse_json(message)
    if not isinstance(value, dict):
        raise InvalidMessage("message", "must be a JSON object")
    # Only the name of an unknown field can contain a lone surrogate.
    return {name.encode(errors="replace").decode(): _encode_lenient_value(item) for name, item in value.items()}


def _encode_lenient_value(value: object) -> Raw:
    """Encode a result of `parse_json`. Its infinities and lone surrogates are kept, for the decoders to validate."""
    try:
        return Raw(json.dumps(value, separators=(",", ":"), default=lambda _infinity: math.inf).encode())
    except RecursionError:
        raise InvalidMessage("message", "nesting is over the decoder's limit") from None
