"""Combines the records of one request into its explanation."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from pathrank.dashboard.descriptions import JsonObject
from pathrank.dashboard.explain.feedback import RequestFeedback
from pathrank.dashboard.explain.filtered_nodes import describe_filtered_nodes
from pathrank.dashboard.explain.lookup import RelatedRecords
from pathrank.experiments.agent_records import get_request_time
from pathrank.kafka.topic_reader import Record
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileQuery
from pathrank_models.pipeline import Interests, ParsedRequest, parse_message
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.outbound import Ranking, Result, ShadowPath, ShadowRecord
from pathrank_schemas.topics import SERVED_HEADER

_MAX_LIST_LENGTH = 200
_CONTROL_FIELDS = (
    *("preset", "limit", "diversity", "exclude", "exclude_seen", "exclude_features", "result_types"),
    *("max_hops", "walk", "direction", "alpha", "min_score"),
)
_SUMMARY_FIELDS = ("request_id", "session_id", "arm", "group", "model", "personalised", "error")


def summarize_rankings(records: Iterable[Record]) -> list[JsonObject]:
    """Return one line of the list of recent requests for each valid ranking in `records`."""
    summaries = []
    for record, ranking in _decode_records(records, Ranking):
        results = ranking.related + ranking.primaries
        summary = {name: getattr(ranking, name) for name in _SUMMARY_FIELDS}
        summary |= {"at": record.timestamp / 1000, "result_count": len(results)}
        summaries.append(summary | {"top_result": results[0].id if results else None})
    return summaries


class _ModelOrder:
    """What one shadow record says about each result."""

    def __init__(self, record: ShadowRecord) -> None:
        self._model = record.model
        self._static_ranks = {node_id: rank for rank, node_id in enumerate(record.static_order, 1)}
        self._model_ranks = {node_id: rank for rank, node_id in enumerate(record.model_order, 1)}
        self._best_paths = {path.path[-1]: path for path in sorted(record.paths, key=lambda path: path.score)}

    def describe_node(self, node_id: str) -> JsonObject | None:
        """Describe the model's best path to the node, or return None if the model did not score one."""
        path = self._best_paths.get(node_id)
        if path is None:
            return None
        return {
            "model": self._model,
            "rank": self._model_ranks.get(node_id),
            "static_rank": self._static_ranks.get(node_id),
            "score": path.score,
            "path": path.path,
            "relations": path.relations,
            "dominant_edge": _describe_dominant_edge(path),
            "dominant_feature": path.explanation.dominant_feature,
        }


class RequestExplanation:
    """Decodes a ranking and its related records. Those dated up to `forgotten_at`, and invalid ones, are left out."""

    def __init__(
        self, settings: Settings, ranking_record: Record, related: RelatedRecords, forgotten_at: float
    ) -> None:
        self._served_at = ranking_record.timestamp / 1000
        self._ranking = msgspec.json.decode(ranking_record.value or b"", type=Ranking)
        self._incomplete_kinds = related.incomplete_kinds
        shadow_records = [record for record in related.by_kind["shadow"] if get_request_time(record) > forgotten_at]
        # Of the records of a redelivered request, the first applies.
        decoded_records = _decode_records(reversed(shadow_records), ShadowRecord)
        self._shadow_records = list({shadow.model: shadow for _, shadow in decoded_records}.values())[::-1]
        self._feedback = RequestFeedback(settings, related, forgotten_at)

        self._parsed: ParsedRequest | None = None
        self._is_http = False
        request_records = [record for record in related.by_kind["requests"] if record.timestamp / 1000 > forgotten_at]
        if request_records:
            record = min(request_records, key=lambda record: abs(record.timestamp - ranking_record.timestamp))
            self._is_http = SERVED_HEADER in dict(record.headers)
            with suppress(InvalidMessage):
                self._parsed = parse_message(record.value, settings, self._served_at)

    def build_profile_query(self, agent_id: str, now: float) -> ProfileQuery:
        """Return the query for the `interests` that `build_view` takes."""
        if self._parsed is None:
            return ProfileQuery(agent_id, now, features=[], item_ids=[])
        graph = self._parsed.graph
        features = list(set(graph.features.names))
        return ProfileQuery(agent_id, now, features, graph.node_ids, seen_kinds=self._parsed.seen_kinds)

    def build_view(self, interests: Interests) -> JsonObject:
        """Return the explanation, given the agent's current `interests`."""
        ranking = self._ranking
        orders = list(map(_ModelOrder, self._shadow_records))
        parsed = self._parsed
        ranking_view = msgspec.structs.asdict(ranking) | {
            "at": self._served_at,
            "primaries": self._describe_results(ranking.primaries, []),
            "related": self._describe_results(ranking.related, orders),
        }
        return {
            "incomplete_topics": self._incomplete_kinds,
            "ranking": ranking_view,
            "models": list(map(_describe_shadow_record, self._shadow_records)),
            "request": parsed and self._describe_request(parsed),
            "filtered": parsed and describe_filtered_nodes(parsed, ranking, self._shadow_records, interests),
            "feedback": self._feedback.messages[-_MAX_LIST_LENGTH:],
        }

    def _describe_results(self, results: list[Result], orders: list[_ModelOrder]) -> list[JsonObject]:
        return [
            msgspec.to_builtins(result)
            | {
                "rank": rank,
                "rating": self._feedback.get_rating(result.id),
                "shown_rank": self._feedback.get_shown_rank(result.id),
                "models": list(filter(None, (order.describe_node(result.id) for order in orders))),
            }
            for rank, result in enumerate(results, 1)
        ]

    def _describe_request(self, parsed: ParsedRequest) -> JsonObject:
        request = parsed.request
        controls = {name: getattr(request, name) for name in _CONTROL_FIELDS}
        return {
            "query": request.query,
            "transport": "http" if self._is_http else "kafka",
            "node_count": len(parsed.graph.node_ids),
            "edge_count": parsed.graph.edge_count,
            "path_count": None if request.paths is None else len(request.paths),
            "roots": list(map(str, request.roots or ()))[:_MAX_LIST_LENGTH],
            "controls": {name: value for name, value in controls.items() if value is not None},
        }


def _decode_records[T](records: Iterable[Record], message_type: type[T]) -> Iterator[tuple[Record, T]]:
    for record in records:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield record, msgspec.json.decode(record.value or b"", type=message_type)


def _describe_shadow_record(record: ShadowRecord) -> JsonObject:
    return {
        "model": record.model,
        "fallback": record.fallback,
        "latency_ms": record.latency_ms,
        "candidate_count": len(record.model_order),
        "order": record.model_order[:_MAX_LIST_LENGTH],
    }


def _describe_dominant_edge(path: ShadowPath) -> JsonObject | None:
    index = path.explanation.dominant_edge
    if not 0 <= index < len(path.relations):
        return None
    return {
        "index": index,
        "source": path.path[index],
        "relation": path.relations[index],
        "target": path.path[index + 1],
    }
