"""Merges the nodes that a request lists several times. Graph databases export a node once for each of its paths."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict, replace

from pathrank_models.graph.item_features import get_normalized_scales
from pathrank_models.graph.normalization import are_names_normalized, normalize_name
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import Node
from pathrank_schemas.timestamps import parse_time

# These fields differ when several searches find the same node. The closest match is kept.
_REDUCER_BY_FIELD: dict[str, Callable[[float, float], float]] = {"similarity": max, "distance": min}
# For the fields that can express one value in several ways: the conversion after which equal values compare equal.
_CANONICALIZER_BY_FIELD: dict[str, Callable[[Any], object]] = {
    "features": get_normalized_scales,
    "published_at": parse_time,
    "community": str,
    "type": normalize_name,
    "text": normalize_name,
}


def index_nodes_by_id(nodes: list[Node]) -> tuple[dict[str, Node], dict[str, str]]:
    """Return the merged `nodes` by NFC id, and the caller's form of each id whose first listing is not in NFC.

    Raises InvalidMessage if two nodes have the same id and conflicting values in a field.
    """
    nodes_by_id = {str(node.id): node for node in nodes}
    if len(nodes_by_id) == len(nodes) and are_names_normalized(nodes_by_id):
        return nodes_by_id, {}

    nodes_by_id = {}
    for index, node in enumerate(nodes):
        node_id = normalize_name(str(node.id))
        previous = nodes_by_id.setdefault(node_id, node)
        if node != previous:
            nodes_by_id[node_id] = _merge_nodes(previous, node, index)
    caller_ids = {node_id: str(node.id) for node_id, node in nodes_by_id.items() if str(node.id) != node_id}
    return nodes_by_id, caller_ids


def _merge_nodes(previous: Node, node: Node, index: int) -> Node:
    """Return `previous` with the fields that `node` has. `index` is the position of `node` in the request."""
    updates = {}
    for field, value in asdict(node).items():
        previous_value = getattr(previous, field)
        if field == "id" or _is_missing(value) or value == previous_value:
            continue
        if _is_missing(previous_value) or _are_equivalent(field, previous_value, value):
            updates[field] = value
        elif field in _REDUCER_BY_FIELD:
            updates[field] = _REDUCER_BY_FIELD[field](previous_value, value)
        else:
            raise InvalidMessage(
                f"nodes[{index}].{field}",
                f"{format_excerpt(value)} conflicts with {format_excerpt(previous_value)} in an earlier node with the "
                f"id {format_excerpt(str(node.id))}",
            )
    return replace(previous, **updates)


def _is_missing(value: object) -> bool:
    return value in (None, "", [], {})


def _are_equivalent(field: str, first: object, second: object) -> bool:
    canonicalize = _CANONICALIZER_BY_FIELD.get(field)
    try:
        return canonicalize is not None and canonicalize(first) == canonicalize(second)
    except InvalidMessage:
        # An invalid time is reported as a conflict, which names the node.
        return False
