"""Samples the paths that a model would have promoted or demoted the most, for the dashboard."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from pathrank.experiments import counters
from pathrank.experiments.records import PartialShadowRecord, truncate_names
from pathrank.storage.experiment_store import ExperimentStore, RetentionClass, VersionedField, build_row_id
from pathrank_schemas.outbound import Explanation

_SAMPLE_INTERVAL_SECONDS = 1
_MAX_TRACKED_MODELS = 1000


class RankChange(Struct):
    """A node whose rank differs between the static and the model order, with the model's best path to it."""

    agent_id: str
    request_id: str
    path: list[str]
    relations: list[str]
    static_rank: int
    model_rank: int
    score: float
    explanation: Explanation


class RankChangeSampler:
    """Samples at most one request a second for each model, because a sample stores node ids as text."""

    def __init__(self) -> None:
        self._last_sample_times: dict[str, float] = {}

    def sample_record(
        self, record: PartialShadowRecord, timestamp: float, requested_at: float
    ) -> VersionedField | None:
        """Return a field with the record's largest promotion and demotion, or None if the record is not sampled."""
        version = record.model
        if version is None:
            return None
        # Records from different partitions are not in timestamp order.
        seconds_from_last_sample = abs(timestamp - self._last_sample_times.get(version, 0))
        if seconds_from_last_sample < _SAMPLE_INTERVAL_SECONDS or record.static_order == record.model_order:
            return None
        if len(self._last_sample_times) >= _MAX_TRACKED_MODELS:
            self._last_sample_times.clear()
        self._last_sample_times[version] = timestamp
        return VersionedField(
            agent_id=record.agent_id,
            row_id=build_row_id(record.agent_id, RetentionClass.REQUESTS, record.request_id, version),
            name="moves",
            value=msgspec.msgpack.encode(list(_find_largest_changes(record))),
            version=(-timestamp, 0),
            timestamp=timestamp,
            oldest_timestamp=requested_at,
            list_name=counters.RANK_CHANGE_LIST_PREFIX + version,
        )


async def read_rank_changes(experiment_store: ExperimentStore, version: str, record_limit: int) -> list[RankChange]:
    """Return the rank changes in the latest `record_limit` sampled records of the model `version`, newest first."""
    fields = await experiment_store.read_latest_fields(counters.RANK_CHANGE_LIST_PREFIX + version, record_limit)
    return [change for field in fields for change in msgspec.msgpack.decode(field.value, type=list[RankChange])]


def _find_largest_changes(record: PartialShadowRecord) -> Iterator[RankChange]:
    """Yield the largest promotion, then the largest demotion.

    A change is measured in reciprocal rank, so that changes near the top of the ranking weigh the most.
    """
    static_ranks = {node_id: rank for rank, node_id in enumerate(record.static_order, 1)}
    model_ranks = {node_id: rank for rank, node_id in enumerate(record.model_order, 1)}

    def compute_gain(node_id: str) -> float:
        return 1 / model_ranks[node_id] - 1 / static_ranks[node_id]

    (request_id,) = truncate_names([record.request_id])
    for node_id in max(static_ranks, key=compute_gain), min(static_ranks, key=compute_gain):
        paths_to_node = (path for path in record.paths if path.path[-1] == node_id)
        best_path = max(paths_to_node, key=lambda path: path.score)
        yield RankChange(
            agent_id=record.agent_id,
            request_id=request_id,
            path=truncate_names(best_path.path),
            relations=truncate_names(best_path.relations),
            static_rank=static_ranks[node_id],
            model_rank=model_ranks[node_id],
            score=best_path.score,
            explanation=msgspec.json.decode(best_path.explanation, type=Explanation),
        )
