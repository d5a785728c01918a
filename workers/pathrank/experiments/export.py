"""Decodes an agent's rows of the experiment store to JSON values."""

from typing import Any

import msgspec
from msgspec import msgpack

from pathrank.experiments.records import (
    DISPLAY_FIELD,
    RANKING_FIELD,
    SHADOW_FIELD_PREFIX,
    StoredRanking,
    StoredRating,
    StoredShadow,
    unpack_path_scores,
    unpack_ranks,
    unpack_served_paths,
)
from pathrank.experiments.sessions import SAMPLE_FIELD, RatedPath, SessionRequest
from pathrank.storage.experiment_store import REPEATED_FIELD_PREFIX, ExperimentStore, RetentionClass
from pathrank_schemas.timestamps import format_time


async def export_agent_rows(experiment_store: ExperimentStore, agent_id: str) -> list[dict[str, Any]]:
    """Return every row that a `forget` of the agent would erase, oldest first. Raises one of `REDIS_ERRORS`.

    Most node ids are stored as CRC-32 hashes, and are exported as such.
    """
    exported_rows = []
    for row in sorted(await experiment_store.read_agent_rows(agent_id), key=lambda row: row.timestamp):
        is_request = row.retention_class == RetentionClass.REQUESTS
        fields = {name: _name_fields(_decode_value(name, value, is_request)) for name, value in row.values.items()}
        kind = "request" if is_request else "session"
        exported_rows.append({"row": row.id, "kind": kind, "timestamp": format_time(row.timestamp), "fields": fields})
    return exported_rows


def _decode_value(name: str, value: bytes, is_request: bool) -> object:
    """Return the value of the field `name`, or None if the field only carries counts."""
    if not value:
        return None
    if name.startswith(REPEATED_FIELD_PREFIX):
        return msgpack.decode(value, type=StoredRating if is_request else SessionRequest)
    if name.startswith(SHADOW_FIELD_PREFIX):
        shadow = msgpack.decode(value, type=StoredShadow)
        return {
            "static_order": list(unpack_ranks(shadow.static_order)),
            "model_order": list(unpack_ranks(shadow.model_order)),
            "path_scores": list(unpack_path_scores(shadow).items()),
        }
    if name == RANKING_FIELD:
        ranking = msgpack.decode(value, type=StoredRanking)
        served_paths = [{"path": path, "relations": relations} for path, relations in unpack_served_paths(ranking)]
        return msgspec.structs.asdict(ranking) | {"served_paths": served_paths}
    if name == DISPLAY_FIELD:
        return list(unpack_ranks(value))
    if name == SAMPLE_FIELD:
        return msgpack.decode(value, type=list[RatedPath])
    return msgpack.decode(value)


def _name_fields(value: object) -> object:
    """Convert the structs in `value`, which would be encoded as arrays, to objects without their packed fields."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {name: _name_fields(item) for name, item in value.items() if not isinstance(item, bytes)}
    return list(map(_name_fields, value)) if isinstance(value, list) else value
