"""Builds a request from the paths that a Cypher query returns through the neo4j driver or Ladybug."""

from collections.abc import Iterable, Mapping
from typing import Any
from unicodedata import normalize

from pathrank.client.encoding import format_id
from pathrank.client.requests import Attributes, convert_roots_to_list
from pathrank.client.sampling import sample_request
from pathrank.integrations.cypher_properties import FieldSources, convert_number, convert_properties, rescale_weights
from pathrank.integrations.cypher_results import CypherResult, Entity
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import UNKNOWN, Id
from pathrank_schemas.limits import Limits

# If several rows score one node, the closest match applies.
_REDUCER_BY_COLUMN = {"similarity": max, "distance": min}


def request_from_cypher(
    agent_id: Id,
    paths: Any,
    *,
    id_property: str | Mapping[str, str] = "id",
    qualify_ids: bool = False,
    node_fields: FieldSources | None = None,
    edge_fields: FieldSources | None = None,
    nodes: Iterable[Attributes] = (),
    max_paths: int | None = None,
    limits: Limits | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Return a request that ranks `paths`: a query's result, or a list of its rows or of its paths, from one database.

    A node's id is the value of `id_property`, which may be a dictionary of properties by label. With `qualify_ids`,
    it is "Label:value". A label is the `type` of a node or an edge, and a path of length 0 is a root. A column named
    `similarity` or `distance` applies to the end node of the path in its row.

    `node_fields` and `edge_fields` map a field to a property name, to a function of the properties, or, for `signals`,
    to a list of property names. Any other field comes from the property of the same name. Edge weights outside their
    range are mapped into it in order. `nodes` overrides the fields of the nodes with the same ids.

    `max_paths`, `limits` and `fields` are as in `request_from_paths`. Raises InvalidMessage if a row has no path, a
    node has no id, two nodes have the same id, or a property has an unusable type.
    """
    result = CypherResult(paths)
    node_ids = _compute_node_ids(result.nodes, id_property, qualify_ids)

    request_nodes = convert_properties(result.nodes, "nodes", node_fields or {})
    result_types = fields.get("result_types")
    preferred_labels = [*(() if result_types is None else result_types), *_get_key_labels(id_property)]
    for request_node, node_id, node in zip(request_nodes, node_ids, result.nodes, strict=True):
        request_node["id"] = node_id
        request_node.setdefault("type", _select_label(node, preferred_labels))
    _apply_scores(request_nodes, result.scores)
    node_by_id = dict(zip(node_ids, request_nodes, strict=True))
    for index, attributes in enumerate(nodes):
        node_id = format_id(attributes.get("id"), f"nodes[{index}].id")
        node_by_id.setdefault(node_id, {}).update(attributes, id=node_id)

    edges = convert_properties(result.relationships, "edges", edge_fields or {})
    for edge, relationship, (source, target) in zip(edges, result.relationships, result.endpoints, strict=True):
        edge["source"] = node_ids[source]
        edge["target"] = node_ids[target]
        edge.setdefault("type", relationship.labels[0])
    rescale_weights(edges)

    explicit_roots = fields.pop("roots", None)
    roots = [] if explicit_roots is None else convert_roots_to_list(explicit_roots)
    roots += [node_ids[start_node] for start_node, relationships in result.paths if not relationships]
    if result.has_reversed_hop:
        fields["direction"] = "both"
    if fields.get("direction") in ("in", "both"):
        fields["path_starts"] = [node_ids[start_node] for start_node, relationships in result.paths if relationships]
    request = {
        "agent_id": agent_id,
        "roots": roots,
        "nodes": list(node_by_id.values()),
        "edges": edges,
        "paths": [list(relationships) for _, relationships in result.paths if relationships],
        **fields,
    }
    return sample_request(request, max_paths=max_paths, limits=limits)


def _compute_node_ids(nodes: list[Entity], id_property: str | Mapping[str, str], qualify_ids: bool) -> list[str]:
    """Return the id of each node. Raises InvalidMessage if one is missing or is not unique."""
    key_labels = _get_key_labels(id_property)
    node_ids = []
    label_by_id: dict[str, str] = {}
    for node in nodes:
        label = _select_label(node, key_labels)
        property_name = id_property if isinstance(id_property, str) else id_property.get(label)
        if property_name is None:
            raise InvalidMessage("id_property", f"has no entry for the label {format_excerpt(label)}")
        key = node.properties.get(property_name)
        if key is None or key == "":
            names = [name for name, value in node.properties.items() if value is not None and name[:1] != "_"]
            raise InvalidMessage(
                "id_property",
                f"a node with the label {format_excerpt(label)} has no {format_excerpt(property_name)}, only "
                f"{format_excerpt(names)}: name a unique property, as the database's internal ids are not stable",
            )
        node_id = format_id(key, "id_property")
        if qualify_ids:
            node_id = f"{label}:{node_id}"
        # The workers compare ids in NFC.
        normalized_id = normalize("NFC", node_id)
        if (other_label := label_by_id.get(normalized_id)) is not None:
            advice = "name a unique property" if other_label == label else "pass qualify_ids=True"
            raise InvalidMessage(
                "id_property",
                f"two nodes, with the labels {format_excerpt(other_label)} and {format_excerpt(label)}, have the id "
                f"{format_excerpt(node_id)}: {advice}",
            )
        label_by_id[normalized_id] = label
        node_ids.append(node_id)
    return node_ids


def _get_key_labels(id_property: str | Mapping[str, str]) -> list[str]:
    return [] if isinstance(id_property, str) else list(id_property)


def _select_label(node: Entity, preferred_labels: list[str]) -> str:
    """Return the first of `preferred_labels` that `node` has, or else its first label."""
    for label in preferred_labels:
        if label in node.labels:
            return label
    return node.labels[0] if node.labels else UNKNOWN


def _apply_scores(request_nodes: list[dict[str, Any]], scores: list[tuple[int, str, Any]]) -> None:
    """Set the fields that the rows' columns give. They replace a property of the same name."""
    best_scores: dict[tuple[int, str], float] = {}
    for node_index, column, value in scores:
        if (score := convert_number(value, column)) is not None:
            best_score = _REDUCER_BY_COLUMN[column](score, best_scores.get((node_index, column), score))
            request_nodes[node_index][column] = best_scores[node_index, column] = best_score
