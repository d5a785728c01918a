"""Converts results to plain Python values."""

from typing import Any

import msgspec


def to_dict(value: msgspec.Struct) -> dict[str, Any]:
    """Return a `Ranking`, a `Result` or another result type as nested dictionaries and lists that `json` can encode.

    For a ranking or a shadow record, this equals its decoded JSON message.
    """
    fields: dict[str, Any] = msgspec.to_builtins(value)
    return fields
