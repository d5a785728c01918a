"""Encodes a caller's Python values, including those of numpy and pandas, as the JSON of a message."""

import math
import os
import uuid
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import msgspec

from pathrank_schemas.errors import InvalidMessage, UnknownFieldWarning, format_excerpt
from pathrank_schemas.inbound import Edge, Event, Feedback, Node, Request
from pathrank_schemas.topics import InboundKind
from pathrank_schemas.unknown_fields import find_unknown_fields, format_unknown_field_warning

RequestLike = Request | Mapping[str, Any]

# Encoding can change the meaning of these types: bytes become base64, and a naive datetime is later read as UTC.
_LOSSY_TYPES = (bytes, bytearray, memoryview, datetime)
# The key "" stands for the top level of a message.
_KNOWN_FIELDS_BY_PARENT = {
    "": (*Event.__struct_fields__, *Feedback.__struct_fields__, *Request.__struct_fields__),
    "nodes": Node.__struct_fields__,
    "edges": Edge.__struct_fields__,
}
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


def encode_message(message: object, kind: InboundKind | None = None) -> bytes:
    """Return `message` as JSON. NaN and pandas' missing values become null, which means that the field is absent.

    If `kind` is given, each field that such a message does not have issues an UnknownFieldWarning. Raises
    InvalidMessage if a value cannot be encoded, or if encoding would change its meaning.
    """
    try:
        builtin_message = msgspec.to_builtins(
            message, builtin_types=(*_LOSSY_TYPES, Decimal), enc_hook=_convert_to_builtin
        )
        raw = _JSON_ENCODER.encode(builtin_message)
        # Most messages contain no lossy type and no infinity. These two tests are much faster than a traversal.
        has_lossy_type = builtin_message != msgspec.to_builtins(builtin_message, builtin_types=(Decimal,))
        if has_lossy_type or (b"null" in raw and "inf" in repr(builtin_message)):
            validate_json_value(builtin_message, "")
    except InvalidMessage:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidMessage("message", str(error)) from None
    if kind:
        for field, suggested_name in find_unknown_fields(kind, builtin_message):
            warn_about_unknown_field(format_unknown_field_warning(field, suggested_name))
    return raw


def warn_about_unknown_field(description: str) -> None:
    """Issue an UnknownFieldWarning that points to the caller's code. Python shows it once for each calling line."""
    warnings.warn(description, UnknownFieldWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))


def convert_to_json_value(value: object) -> Any:
    """Return `value` as a worker would see it after JSON encoding and decoding. Raises InvalidMessage."""
    return msgspec.json.decode(encode_message(value))


def validate_json_value(value: object, field: str) -> None:
    """Raise InvalidMessage if `value` contains bytes, an infinity or a datetime without a time zone.

    `field` is the path of `value` in its message, or "" for the message itself. Unknown fields are not validated,
    because the workers ignore them.
    """
    if isinstance(value, dict):
        parent_name = field.partition("[")[0]
        known_fields = _KNOWN_FIELDS_BY_PARENT.get(parent_name, ())
        has_arbitrary_keys = field.endswith(("features", "signals"))
        for key, child in value.items():
            validate_json_value(key, field or "message")
            if has_arbitrary_keys or key in known_fields:
                validate_json_value(child, f"{field}.{key}" if field else key)
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            validate_json_value(child, f"{field}[{index}]")
    elif isinstance(value, datetime):
        if value.tzinfo is None and not _is_missing_value(value):
            raise InvalidMessage(field, "has no time zone: use datetime.now(UTC), or .astimezone() for a local time")
    elif isinstance(value, float) and math.isinf(value):
        raise InvalidMessage(field, "is infinite, which JSON cannot represent")
    elif isinstance(value, _LOSSY_TYPES):
        raise InvalidMessage(field, f"{format_excerpt(value)} is bytes, not text: decode it")


def format_id(value: object, field: str) -> str:
    """Return the id that a worker would decode from `value` in a message.

    A tuple of strings and numbers, as in a networkx grid, is formatted with `str`. Raises InvalidMessage for `field` if
    `str` would produce an unintended id, such as "7.0", "nan" or the `repr` of an object.
    """
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(int(value))
    if type(value) is tuple and all(isinstance(item, str | Real | tuple) for item in value):
        return str(value)
    json_value = value
    with suppress(InvalidMessage):
        json_value = convert_to_json_value(value)
    if type(json_value) in (str, int):
        return str(json_value)
    if json_value is None or isinstance(json_value, float):
        description = "a missing value" if json_value is None else format_excerpt(json_value)
        advice = "give text or an integer; pandas converts integers to floats next to a missing value or a float"
        raise InvalidMessage(field, f"{description} is not an id: {advice}")
    advice = "give text or an integer, such as the node's id property"
    raise InvalidMessage(field, f"{format_excerpt(value)} is not an id: {advice}")


def copy_request_fields(request: RequestLike) -> dict[str, Any]:
    """Return a shallow copy of `request` as a dictionary, without the fields that are None."""
    fields = msgspec.structs.asdict(request) if isinstance(request, Request) else request
    return {name: value for name, value in fields.items() if value is not None}


def generate_request_id() -> str:
    return uuid.uuid4().hex


def _is_missing_value(value: object) -> bool:
    """Return whether `value` is NaN, or pandas' NaT or NA. None of them compares equal to itself."""
    return (value == value) is not True


def _convert_to_builtin(value: Any) -> Any:
    """Convert a value that msgspec does not support to one that it does. Raises TypeError if there is none."""
    # Embeddings and similarities are usually numpy arrays and scalars. Duck typing avoids importing numpy.
    if hasattr(value, "tolist"):
        dtype = getattr(value, "dtype", None)
        is_datetime64 = getattr(dtype, "kind", None) == "M"
        if not is_datetime64:
            return value.tolist()
        if value.ndim:
            return list(value)
        # `tolist` would return an integer for some units. A datetime64 is UTC, and NaT converts to None.
        utc_datetime = value.astype("M8[us]").item()
        return utc_datetime and str(utc_datetime)
    # The temporal types of the Neo4j driver.
    if hasattr(value, "to_native"):
        return value.to_native()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not isinstance(value, str):
        return list(value)
    if _is_missing_value(value):
        return None
    # msgspec does not encode subclasses of datetime, such as pandas' Timestamp.
    if isinstance(value, datetime):
        return datetime.fromisoformat(value.isoformat())
    raise TypeError(f"a {type(value).__name__} cannot be encoded as JSON")
