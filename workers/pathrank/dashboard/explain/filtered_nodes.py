"""Derives why each candidate of a request is not among its results. A ranking only counts them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from pathrank.dashboard.descriptions import JsonObject
from pathrank_models.graph.normalization import normalize_name
from pathrank_models.pipeline import Interests, ParsedRequest, compute_base_scores, find_candidate_paths
from pathrank_models.profile.affinity import has_inferred_mute
from pathrank_models.scoring.controls import EXCLUDED_BY_FEATURE, OTHER_TYPE, find_control_reasons
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.outbound import Ranking, ShadowRecord

_MAX_NODES = 200
_BELOW_LIMIT = "below_limit"
_REASON_BY_CONTROL = {OTHER_TYPE: "result_types", EXCLUDED_BY_FEATURE: "exclude_features"}

# A reason, and the feature that it is about, if any.
type _Reason = tuple[str, str | None]


def describe_filtered_nodes(
    parsed: ParsedRequest, ranking: Ranking, shadow_records: Sequence[ShadowRecord], interests: Interests
) -> JsonObject:
    """Return the number of omitted candidates, and the first of them, with those below the limit last.

    `interests` are the current ones, which may differ from those that the ranking used.
    """
    nodes: list[JsonObject] = []
    if ranking.error is None:
        # The request is invalid here if the settings have changed since it was ranked.
        with suppress(InvalidMessage):
            nodes += _find_omitted_nodes(parsed, ranking, shadow_records, interests)
    nodes.sort(key=lambda node: node["reason"] == _BELOW_LIMIT)
    return {"total": len(nodes), "nodes": nodes[:_MAX_NODES]}


def _find_omitted_nodes(
    parsed: ParsedRequest, ranking: Ranking, shadow_records: Sequence[ShadowRecord], interests: Interests
) -> Iterator[JsonObject]:
    graph = parsed.graph
    served_ids = {normalize_name(result.id) for result in ranking.primaries + ranking.related}
    excluded_ids = {normalize_name(str(node_id)) for node_id in parsed.request.exclude or ()}
    # A shadow record lists every related node that passed the filters.
    eligible_ids = {normalize_name(node_id) for record in shadow_records for node_id in record.static_order}
    control_reasons = find_control_reasons(parsed, Interests())
    profile_filter = _ProfileFilter(parsed, ranking, interests)
    for node in compute_base_scores(find_candidate_paths(parsed)).candidates.tolist():
        node_id = graph.node_ids[node]
        if node_id in served_ids:
            continue
        detail = None
        if control_reasons is not None and control_reasons[node] in _REASON_BY_CONTROL:
            reason = _REASON_BY_CONTROL[control_reasons[node]]
        elif node_id in excluded_ids:
            reason = "exclude"
        elif node_id in eligible_ids:
            reason = _BELOW_LIMIT
        else:
            reason, detail = profile_filter.find_reason(node)
        yield {"id": node_id, "reason": reason, "detail": detail}


class _ProfileFilter:
    """Applies the agent's current mutes and interactions, but only the kinds that the ranking's `stats` counted."""

    def __init__(self, parsed: ParsedRequest, ranking: Ranking, interests: Interests) -> None:
        self._graph = parsed.graph
        self._config = parsed.config.affinity
        self._stats = ranking.stats
        self._interests = interests
        self._feature_offsets = list(accumulate(parsed.graph.features.counts, initial=0))

    def find_reason(self, node: int) -> _Reason:
        stats = self._stats
        interests = self._interests
        node_id = self._graph.node_ids[node]
        features = self._graph.features.names[self._feature_offsets[node] : self._feature_offsets[node + 1]]
        if stats.seen and node_id in interests.seen_items:
            return "seen", None
        if stats.explicitly_muted:
            muted_feature = next((name for name in features if name in interests.muted_features), None)
            if muted_feature or node_id in interests.muted_items:
                return "muted", muted_feature
        if stats.muted:
            if node_id in interests.disliked_items:
                return "disliked", None
            for name in features:
                if has_inferred_mute(interests, name, self._config):
                    return "muted", name
        return "unknown" if stats.seen or stats.explicitly_muted or stats.muted else _BELOW_LIMIT, None
