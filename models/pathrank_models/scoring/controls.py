"""Finds the nodes that a request's filters or the agent's explicit mutes remove. These are never restored."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pathrank_models.graph.normalization import normalize_name, normalize_names
from pathrank_models.graph.parsed_request import ParsedRequest
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.profile.affinity import Interests
from pathrank_schemas.inbound import UNKNOWN

# The fields of `Stats` that count the removed nodes. A node has the first reason that applies.
CONTROL_REASONS = ("other_type", "excluded_by_feature", "seen", "explicitly_muted")
OTHER_TYPE, EXCLUDED_BY_FEATURE, SEEN, EXPLICITLY_MUTED, NOT_REMOVED = range(len(CONTROL_REASONS) + 1)


def find_control_reasons(parsed: ParsedRequest, interests: Interests) -> NDArray[np.uint8] | None:
    """Return for each node an index into `CONTROL_REASONS`, or `NOT_REMOVED`. Returns None if no control is in use."""
    graph = parsed.graph
    result_types = parsed.request.result_types
    excluded_features = parsed.request.exclude_features
    if not (
        result_types or excluded_features or interests.seen_items or interests.muted_features or interests.muted_items
    ):
        return None

    if result_types:
        allowed_types = set(normalize_names(result_types))
        reason_by_type = {
            name: NOT_REMOVED if normalize_name(name or UNKNOWN) in allowed_types else OTHER_TYPE
            for name in set(graph.node_types)
        }
        reasons = bytearray(map(reason_by_type.__getitem__, graph.node_types[:-1]))
    else:
        reasons = bytearray([NOT_REMOVED]) * len(graph.node_ids)
    for reason, nodes in (
        (EXCLUDED_BY_FEATURE, graph.features.find_items(normalize_names(excluded_features or []))),
        (SEEN, find_nodes(graph, interests.seen_items)),
        (EXPLICITLY_MUTED, find_nodes(graph, interests.muted_items)),
        (EXPLICITLY_MUTED, graph.features.find_items(interests.muted_features)),
    ):
        for node in nodes:
            reasons[node] = min(reasons[node], reason)
    return np.frombuffer(reasons, np.uint8)


def find_nodes(graph: RequestGraph, node_ids: Iterable[str]) -> list[int]:
    """Return the indexes of those of the NFC `node_ids` that are in `graph`."""
    index_by_id = graph.node_index_by_id
    return [index_by_id[node_id] for node_id in node_ids if node_id in index_by_id]
