"""Reads the forms of a message that the strict decoders reject, but whose meaning is clear.

The decoders use this module only after strict decoding has failed, so other messages do not pay for it.
"""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import RANGE_TOLERANCE

TIME_FIELDS = ("timestamp", "published_at", "created_at")
# A Schema Registry serializer writes a zero byte and a 4-byte schema id before the value.
_REGISTRY_PREFIX_BYTES = 5
# The first bytes of an Avro container file and of Avro's single-object encoding.
_AVRO_MARKERS = (b"Obj\x01", b"\xc3\x01")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Above this value, a float may have been rounded to a different integer.
_MAX_EXACT_INTEGER = 2**53


class Infinity:
    """Stands for an infinite number. No field accepts this type, so the validation error names the field."""


def remove_registry_prefix(raw: bytes) -> bytes:
    """Return `raw` without its Schema Registry prefix, if a JSON object follows one."""
    has_prefix = raw.startswith(b"\0") and raw[_REGISTRY_PREFIX_BYTES:].lstrip().startswith(b"{")
    return raw[_REGISTRY_PREFIX_BYTES:] if has_prefix else raw


def parse_json(raw: bytes) -> Any:
    """Return the JSON value in `raw`, without a Schema Registry prefix or a Kafka Connect envelope.

    NaN becomes None, and strings may contain lone surrogates. Raises InvalidMessage.
    """
    raw = remove_registry_prefix(raw)
    try:
        value = _JSON_DECODER.decode(raw.decode("utf-8-sig"))
        if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
            payload = value["payload"]
            # A connector that does not parse its source, such as the file connector, has the JSON text as payload.
            return _JSON_DECODER.decode(payload) if isinstance(payload, str) else payload
        return value
    except ValueError as error:
        raise InvalidMessage("message", _describe_syntax_error(raw, error)) from None
    except RecursionError:
        raise InvalidMessage("message", "nesting is over the decoder's limit") from None


def decode_leniently[T](raw: bytes, message_type: type[T]) -> T:
    """Decode `raw` as `message_type`. Raises InvalidMessage, or msgspec.ValidationError for an invalid field."""
    fields = parse_json(raw)
    _normalize_object(fields)
    if isinstance(fields, dict):
        for elements in (fields.get("nodes"), fields.get("edges")):
            for element in elements if isinstance(elements, list) else ():
                _normalize_object(element)
    return convert_fields(fields, message_type)


def convert_fields[T](fields: object, message_type: type[T]) -> T:
    """Validate a result of `parse_json` as `message_type`. The errors are those of `decode_leniently`."""
    try:
        message = msgspec.convert(fields, message_type)
        # Encoding finds a lone surrogate in a name or an id, where a replacement could make two of them equal.
        msgspec.json.encode(message, enc_hook=str)
    except UnicodeEncodeError as error:
        raise InvalidMessage("message", f"{format_excerpt(error.object)} contains a lone surrogate") from None
    return message


def _describe_syntax_error(raw: bytes, error: ValueError) -> str:
    if raw.startswith(_AVRO_MARKERS):
        return "is Avro: send JSON"
    if raw.startswith(b"\0") and len(raw) > _REGISTRY_PREFIX_BYTES:
        return "is Avro or Protobuf behind a Schema Registry prefix: use the JSON Schema serializer, or plain JSON"
    if not raw.lstrip().startswith(b"{") and _CONTROL_BYTE.search(raw):
        return "is not valid UTF-8 JSON, but binary data such as Avro or Protobuf"
    if isinstance(error, json.JSONDecodeError):
        byte_offset = len(error.doc[: error.pos].encode(errors="replace"))
        return f"is not valid UTF-8 JSON ({error.msg.removesuffix(' at')} (byte {byte_offset}))"
    return f"is not valid UTF-8 JSON ({error})"


def _parse_float(text: str) -> float | Infinity | None:
    number = float(text)
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else Infinity()


def _normalize_object(fields: object) -> None:
    """Normalize the fields of a message, a node or an edge in place. Invalid values are left for validation."""
    if isinstance(fields, dict):
        for name in fields.keys() & _NORMALIZER_BY_FIELD.keys():
            fields[name] = _NORMALIZER_BY_FIELD[name](fields[name])


def _normalize_integer(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return int(value)
    return value


def _normalize_paths(paths: object) -> object:
    if not isinstance(paths, list):
        return paths
    return [list(map(_normalize_integer, path)) if isinstance(path, list) else path for path in paths]


def _clamp_rounding_error(value: object, minimum: float = 0.0) -> object:
    if isinstance(value, float) and minimum - RANGE_TOLERANCE <= value <= 1 + RANGE_TOLERANCE:
        return min(max(value, minimum), 1.0)
    return value


def _normalize_features(features: object) -> object:
    """Convert integer names to strings, and a scale of 0 to None, which omits the feature."""
    if isinstance(features, list):
        return [str(name) if type(name) is int else name for name in map(_normalize_integer, features)]
    if isinstance(features, dict):
        scales = map(_clamp_rounding_error, features.values())
        return {
            name: None if scale == 0 and scale is not False else scale
            for name, scale in zip(features, scales, strict=True)
        }
    return features


def _normalize_time(value: object) -> object:
    return None if value == "" else value


def _replace_surrogates(text: object) -> object:
    """Replace lone surrogates, which remain when text is truncated in the middle of a UTF-16 pair."""
    return _SURROGATE.sub("\ufffd", text) if isinstance(text, str) else text


_JSON_DECODER = json.JSONDecoder(parse_float=_parse_float, parse_constant=_parse_float)
_NORMALIZER_BY_FIELD: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("community", "limit", "max_hops"), _normalize_integer),
    **dict.fromkeys(("confidence", "strength", "alpha", "min_score", "diversity"), _clamp_rounding_error),
    **dict.fromkeys(("association_weight", "rating"), partial(_clamp_rounding_error, minimum=-1.0)),
    **dict.fromkeys(TIME_FIELDS, _normalize_time),
    **dict.fromkeys(("text", "query"), _replace_surrogates),
    "features": _normalize_features,
    "paths": _normalize_paths,
}
