"""Finds every error in a message, where the decoder stops at the first."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.lenient import parse_json

MAX_ERRORS_PER_MESSAGE = 100

# Valid values that replace invalid ones, so that decoding reaches the next error. Other fields are set to null.
_PLACEHOLDER_BY_FIELD: dict[str, Any] = {
    **dict.fromkeys(("agent_id", "request_id", "item_id", "id", "source", "target"), "?"),
    "type": "open",
    "timestamp": 1,
    "rating": 0,
    "roots": [],
}
# Matches one index or key of a field path such as `edges[3].confidence`.
_FIELD_PATH_SEGMENT = re.compile(r"\[(\d+)\]|(\w+)")


def find_all_errors(
    raw: bytes, first_error: InvalidMessage, validate: Callable[[bytes], object]
) -> Iterator[InvalidMessage]:
    """Yield `first_error` and then the other errors of the message `raw`, up to MAX_ERRORS_PER_MESSAGE.

    Each invalid field is replaced by a placeholder in a copy of the message, and the copy is passed to `validate`
    again. All errors therefore come from the same validation code that the workers run.
    """
    message = _parse_json_object(raw)
    error = first_error
    reported_fields = set()
    while error.field not in reported_fields:
        reported_fields.add(error.field)
        yield error
        if len(reported_fields) == MAX_ERRORS_PER_MESSAGE:
            return
        if message is None or not _replace_invalid_field(message, error.field):
            return
        try:
            # Of the values that `parse_json` returns, only an infinity has no JSON encoding.
            validate(json.dumps(message, default=lambda _: math.inf).encode())
            return
        except InvalidMessage as next_error:
            error = next_error


def _replace_invalid_field(message: dict[str, Any], field_path: str) -> bool:
    """Replace the value at `field_path` in `message` by a placeholder. Return False if validation cannot continue."""
    name, *segments = [int(index) if index else key for index, key in _FIELD_PATH_SEGMENT.findall(field_path)]
    assert isinstance(name, str)
    if name == "message" or "[]" in field_path:
        return False
    if name in ("path", "relations"):
        message.update(path=["?"], relations=[])
    elif name == "shown":
        # A rating excludes `shown`, and a display report requires it.
        message["shown"] = [] if message.get("rating") is None else None
    elif name == "paths" and segments:
        # The path is replaced and not removed, so that later paths keep their indexes.
        message["paths"][segments[0]] = [0]
        return bool(message.get("edges"))
    elif name in ("nodes", "edges") and segments:
        _replace_invalid_element(message, name, *segments[:2])
    else:
        if name == "type" and "item_id" not in message:
            # The intended type may be `forget`, which has no item, so the missing `item_id` is not reported.
            message["item_id"] = "?"
        message[name] = _PLACEHOLDER_BY_FIELD.get(name)
        if name == "item_id" and str(message.get("type")).strip().lower() == "forget":
            del message[name]
        if name == "edges":
            message.pop("paths", None)
    return True


def _replace_invalid_element(message: dict[str, Any], list_name: str, index: Any, field: Any = None) -> None:
    """Replace `field` of a node or an edge by a placeholder, or the entire element if `field` is None."""
    elements = message[list_name]
    if field is None:
        elements[index] = {"id": f"?{index}"} if list_name == "nodes" else {"source": "?", "target": "?"}
    elif field == "id":
        elements[index]["id"] = f"?{index}"
    else:
        elements[index][field] = _PLACEHOLDER_BY_FIELD.get(field)
    if list_name == "edges" and field in (None, "source", "target") and "paths" in message:
        # Paths through a placeholder endpoint would be reported as disconnected, although they may be valid.
        message["paths"] = []


def has_nested_messages(raw: bytes) -> bool:
    """Return whether `raw` is an object that wraps messages: by column, by row number, or under a key."""
    if b'"agent_id"' not in raw:
        return False
    wrapper = _parse_json_object(raw)
    if not wrapper:
        return False
    return all(isinstance(value, dict | list) for value in wrapper.values())


def _parse_json_object(raw: bytes) -> dict[str, Any] | None:
    """Return the decoded object, or None if `raw` is invalid JSON or another type of value."""
    try:
        message = parse_json(raw)
    except InvalidMessage:
        return None
    return message if isinstance(message, dict) else None
