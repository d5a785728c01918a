"""Converts shadow records, rankings and feedback to fields in the Redis row of their request.

Most requests never receive feedback, so a row stores compact hashes and ranks. Only the served paths are text, which
is compressed.

A stored struct only gains trailing fields with defaults, so that workers of two versions can share the rows.

In the `build_*` functions, `timestamp` is the time of the Kafka record, and `requested_at` is the time of the request
that it belongs to. Both are in epoch seconds.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from unicodedata import normalize

import msgspec
from msgspec import Struct

from pathrank.experiments import counters
from pathrank.storage.experiment_store import (
    REPEATED_FIELD_PREFIX,
    Counts,
    RetentionClass,
    VersionedField,
    build_row_id,
    compute_digest,
)
from pathrank_models.evaluation.statistics import correlate_ranks
from pathrank_models.rollout.arms import get_session_key
from pathrank_models.ssm.fallback import FallbackReason
from pathrank_schemas.decoding import AnyFeedback, ValidatedFeedback
from pathrank_schemas.feedback import EXPLICIT_SOURCE, DisplayReport, ItemSignal
from pathrank_schemas.outbound import Arm, Group, Ranking, ShadowRecord, Team

RANKING_FIELD = "ranking"
DISPLAY_FIELD = "shown"
# Followed by a model version.
SHADOW_FIELD_PREFIX = "shadow:"

_MAX_DISPLAY_LENGTH = 80
_SERVED_PATHS_DECODER = msgspec.msgpack.Decoder(list[tuple[list[str], list[str]]])
_encode_msgpack = msgspec.msgpack.Encoder().encode


class PartialShadowPath(Struct, gc=False):
    """A path of a shadow record, with its explanation left as undecoded JSON."""

    path: list[str]
    relations: list[str]
    score: float
    explanation: msgspec.Raw


class PartialShadowRecord(ShadowRecord):
    """A shadow record that is faster to decode, because it skips the large parts that are not compared."""

    paths: list[PartialShadowPath] = msgspec.field(default_factory=list)  # type: ignore[assignment]
    signals: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


class _PartialResult(Struct, gc=False):
    id: str
    path: list[str]
    relations: list[str]
    team: Team | None = None


class PartialRanking(Ranking):
    """A ranking that is faster to decode, because it skips the scores of the related results."""

    related: list[_PartialResult] = msgspec.field(default_factory=list)  # type: ignore[assignment]


class StoredShadow(Struct, array_like=True):
    """One model's shadow result for a request. Hashes are packed by `_pack_hashes`."""

    # The hashes of the node ids, in each scorer's order.
    static_order: bytes
    model_order: bytes
    path_hashes: bytes
    # The model's score for each of `path_hashes`, as little-endian float32.
    path_scores: bytes


class StoredRanking(Struct, array_like=True):
    """The ranking that was served for a request."""

    session_digest: str
    # The hashes of the node ids, in the served order.
    served_order: bytes
    rollout_id: str | None
    blend: float
    arm: Arm
    timestamp: float
    group: Group | None = None
    # The 1-based ranks of the results of the control team and of the candidate team.
    control_ranks: list[int] = []
    candidate_ranks: list[int] = []
    # See `unpack_served_paths`.
    compressed_paths: bytes = b""


class StoredRating(Struct, array_like=True):
    """The rating of one path of a request, or the latest `ItemSignal` of one source on one of its results."""

    # 0 for an item signal, whose path is the served one.
    path_hash: int
    end_node_hash: int
    relations: list[str]
    rating: float
    timestamp: float
    source: str = EXPLICIT_SOURCE
    is_withdrawn: bool = False
    # Set only for an item signal, from which path feedback is derived.
    request_id: str | None = None


def build_shadow_field(record: PartialShadowRecord, timestamp: float, requested_at: float) -> VersionedField | None:
    """Return the field for a shadow record, which also counts it in its model's table. None if it names no model.

    The field's value is empty if the model fell back to static.
    """
    if record.model is None:
        return None
    counts = {"requests": 1, "suppressed": record.suppressed_constraints}
    if record.fallback is None:
        if record.latency_ms is not None:
            counts[counters.format_latency_counter(record.latency_ms)] = 1
        if len(record.static_order) > 1:
            counts |= _count_order_agreement(record)
        value = _encode_shadow(record)
    else:
        counts[counters.FALLBACK_COUNTER_PREFIX + record.fallback] = 1
        # Each ranker reports `model_loading` once for each model, which says nothing about its inference latency.
        if record.latency_ms is not None and record.fallback != FallbackReason.MODEL_LOADING:
            counts[counters.TIMED_FALLBACKS_COUNTER] = 1
        value = b""
    return _build_response_field(
        agent_id=record.agent_id,
        request_id=record.request_id,
        name=SHADOW_FIELD_PREFIX + record.model,
        value=value,
        timestamp=timestamp,
        requested_at=requested_at,
        counts={counters.MODEL_TABLE_PREFIX + record.model: counts},
    )


def build_ranking_field(ranking: PartialRanking, timestamp: float, requested_at: float) -> VersionedField | None:
    """Return the field for a served ranking, or None if it has no agent or no related results to rate."""
    if ranking.agent_id is None or not ranking.related:
        return None
    related = ranking.related
    served_paths = _encode_msgpack([(result.path, result.relations) for result in related])
    stored = StoredRanking(
        session_digest=_compute_session_digest(ranking, requested_at),
        served_order=_pack_hashes([result.id for result in related]),
        rollout_id=ranking.rollout,
        blend=ranking.blend or 0.0,
        arm=ranking.arm,
        timestamp=timestamp,
        group=ranking.group,
        control_ranks=[rank for rank, result in enumerate(related, 1) if result.team == "control"],
        candidate_ranks=[rank for rank, result in enumerate(related, 1) if result.team == "candidate"],
        compressed_paths=zlib.compress(served_paths, level=1),
    )
    counts = None
    # A control ranking is blended if an incumbent serves it, but the rollout's model has no part in it.
    if ranking.rollout and ranking.arm == "blended" and ranking.group != "control":
        rollout_counts = {"served": 1, "fallbacks": int(ranking.fallback is not None)}
        counts = {counters.ROLLOUT_TABLE_PREFIX + ranking.rollout: rollout_counts}
    return _build_response_field(
        agent_id=ranking.agent_id,
        request_id=ranking.request_id,
        name=RANKING_FIELD,
        value=_encode_msgpack(stored),
        timestamp=timestamp,
        requested_at=requested_at,
        counts=counts,
    )


def build_session_fields(ranking: PartialRanking, timestamp: float, requested_at: float) -> Iterator[VersionedField]:
    """Yield the fields that count the session of a ranking in its rollout, once for each period, rated or not.

    Their row is retained with the requests. The latest write wins, which keeps the row while the session is active.
    """
    if ranking.agent_id is None or not (ranking.related and ranking.rollout and ranking.group):
        return
    session_digest = _compute_session_digest(ranking, requested_at)
    row_id = build_row_id(ranking.agent_id, RetentionClass.REQUESTS, session_digest, ranking.rollout, "")
    for period in counters.list_periods(ranking.group, ranking.blend or 0.0):
        counter_name = counters.format_session_counter(period, ranking.group)
        yield VersionedField(
            agent_id=ranking.agent_id,
            row_id=row_id,
            name=counter_name,
            value=b"",
            version=(timestamp, 0),
            timestamp=timestamp,
            oldest_timestamp=requested_at,
            counts={counters.ROLLOUT_TABLE_PREFIX + ranking.rollout: {counter_name: 1}},
        )


def build_feedback_field(feedback: AnyFeedback, timestamp: float) -> VersionedField | None:
    """Return the field for any form of feedback, or None for a rating of a primary's path, which no model ranks.

    Of several ratings of one path, or signals of one source on one item, Redis keeps the latest. On equal timestamps
    it keeps a withdrawal, and then the lowest rating.
    """
    counts: Counts | None = {counters.FEEDBACK_TABLE: {"received": 1}}
    tiebreak: float
    match feedback:
        case DisplayReport():
            name = DISPLAY_FIELD
            value = _pack_hashes(feedback.shown)
            tiebreak = zlib.crc32(value)
            counts = None
        case ValidatedFeedback(relations=[]):
            return None
        case ValidatedFeedback():
            stored = _convert_path_feedback(feedback)
            name = f"{REPEATED_FIELD_PREFIX}{stored.path_hash:x}"
            value = _encode_msgpack(stored)
            tiebreak = -stored.rating
        case ItemSignal():
            stored = _convert_item_signal(feedback)
            name = f"{REPEATED_FIELD_PREFIX}{stored.end_node_hash:x}:{stored.source}"
            value = _encode_msgpack(stored)
            tiebreak = math.inf if stored.is_withdrawn else -stored.rating
    return VersionedField(
        agent_id=feedback.agent_id,
        row_id=build_row_id(feedback.agent_id, RetentionClass.REQUESTS, feedback.request_id),
        name=name,
        value=value,
        version=(feedback.timestamp, tiebreak),
        timestamp=timestamp,
        oldest_timestamp=feedback.timestamp,
        counts=counts,
    )


def hash_path(node_ids: list[str], relations: list[str]) -> int:
    """Return the hash that identifies a path among those of its request."""
    return _hash_name(_format_path(node_ids, relations))


def unpack_served_paths(ranking: StoredRanking) -> list[tuple[list[str], list[str]]]:
    """Return the node ids and the relations of each served path, in order, or none if they were not stored."""
    if not ranking.compressed_paths:
        return []
    return _SERVED_PATHS_DECODER.decode(zlib.decompress(ranking.compressed_paths))


def unpack_ranks(packed_order: bytes) -> dict[int, int]:
    """Return the 1-based rank of each node hash in a stored order."""
    return {node_hash: rank for rank, (node_hash,) in enumerate(struct.iter_unpack("<I", packed_order), 1)}


def unpack_path_scores(shadow: StoredShadow) -> dict[int, float]:
    """Return the model's score by path hash."""
    path_hashes = struct.iter_unpack("<I", shadow.path_hashes)
    scores = struct.iter_unpack("<f", shadow.path_scores)
    return {path_hash: score for (path_hash,), (score,) in zip(path_hashes, scores, strict=True)}


def truncate_names(names: Sequence[str]) -> list[str]:
    """Truncate names that are stored only for display, ending each truncated one with an ellipsis."""
    return [name if len(name) <= _MAX_DISPLAY_LENGTH else name[: _MAX_DISPLAY_LENGTH - 1] + "…" for name in names]


def _compute_session_digest(ranking: PartialRanking, requested_at: float) -> str:
    """Return the digest that identifies the session of a ranking among those of its agent."""
    if ranking.session_id is not None:
        return compute_digest(ranking.session_id)
    # The extra parts prevent collisions with an equal session id.
    if ranking.group:
        return compute_digest(str(get_session_key(None, requested_at)), "", "")
    # Outside a rollout, the request is a session of its own.
    return compute_digest(ranking.request_id, "")


def _convert_path_feedback(feedback: ValidatedFeedback) -> StoredRating:
    return StoredRating(
        path_hash=hash_path(feedback.path, feedback.relations),
        end_node_hash=_hash_name(feedback.path[-1]),
        relations=truncate_names(feedback.relations),
        rating=feedback.rating,
        timestamp=feedback.timestamp,
    )


def _convert_item_signal(signal: ItemSignal) -> StoredRating:
    return StoredRating(
        path_hash=0,
        end_node_hash=_hash_name(signal.item_id),
        relations=[],
        rating=signal.rating or 0.0,
        timestamp=signal.timestamp,
        source=signal.source,
        is_withdrawn=signal.rating is None,
        request_id=signal.request_id,
    )


def _count_order_agreement(record: PartialShadowRecord) -> dict[str, int]:
    """Return the counter increments that describe how similar the model's order is to the static order."""
    model_rank_by_node = {node_id: rank for rank, node_id in enumerate(record.model_order, 1)}
    model_ranks = [model_rank_by_node[node_id] for node_id in record.static_order]
    static_ranks = list(range(1, len(model_ranks) + 1))
    return {
        "compared": 1,
        "same_top": int(model_ranks[0] == 1),
        "correlation": counters.encode_fixed_point(correlate_ranks(static_ranks, model_ranks)),
    }


def _encode_shadow(record: PartialShadowRecord) -> bytes:
    stored = StoredShadow(
        static_order=_pack_hashes(record.static_order),
        model_order=_pack_hashes(record.model_order),
        path_hashes=_pack_hashes([_format_path(path.path, path.relations) for path in record.paths]),
        path_scores=struct.pack(f"<{len(record.paths)}f", *[path.score for path in record.paths]),
    )
    return _encode_msgpack(stored)


def _build_response_field(
    *,
    agent_id: str,
    request_id: str,
    name: str,
    value: bytes,
    timestamp: float,
    requested_at: float,
    counts: Counts | None,
) -> VersionedField:
    """Return a field in which the earliest write wins.

    A redelivered request gets a second response, but the caller has used the first.
    """
    return VersionedField(
        agent_id=agent_id,
        row_id=build_row_id(agent_id, RetentionClass.REQUESTS, request_id),
        name=name,
        value=value,
        version=(-timestamp, 0),
        timestamp=timestamp,
        oldest_timestamp=requested_at,
        counts=counts,
    )


def _hash_name(name: str) -> int:
    return zlib.crc32(normalize("NFC", name).encode())


def _pack_hashes(names: Sequence[str]) -> bytes:
    """Return the hash of each name, as little-endian uint32."""
    return struct.pack(f"<{len(names)}I", *map(_hash_name, names))


def _format_path(node_ids: list[str], relations: list[str]) -> str:
    return "\0".join(node_ids + relations)
