"""A request's nodes and edges, converted to one array per attribute."""

from collections.abc import Collection, Iterable, Sequence, Sized
from functools import cached_property
from itertools import compress, count, repeat
from typing import Any

import numpy as np
from msgspec.structs import astuple

from pathrank_models.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    ObjectArray,
    make_filled_array,
    to_float_array,
    to_int_array,
)
from pathrank_models.config import DecayConfig
from pathrank_models.graph.item_features import ItemFeatures
from pathrank_models.graph.node_merging import index_nodes_by_id
from pathrank_models.graph.normalization import normalize_names
from pathrank_models.graph.similarity import compute_similarity
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import UNKNOWN, Edge, Id, Node, Request, Time
from pathrank_schemas.limits import Limits
from pathrank_schemas.timestamps import EPOCH_MILLISECONDS_RANGE, EPOCH_SECONDS_RANGE, parse_time

# No valid id is empty, so these cannot collide with a node or an edge of a request.
_PADDING_NODE = Node(id="")
_PADDING_EDGE = Edge(source="", target="")


class RequestGraph:
    """The graph of one request, in columnar form.

    A node's index is its position among the sorted node ids, so sorting by index sorts by id. An edge's index is its
    position in the request. A missing number is NaN in a node array, and None in a sequence of raw values.

    Ids, relations and features are in NFC. `node_id_array` and `relation_array` have the caller's form, for responses.

    Paths are stored in fixed-width arrays that are padded with the index -1. The attributes marked "padded" therefore
    end with an extra, neutral entry, so they can be indexed with those arrays without a mask.

    Attributes:
        node_ids, node_index_by_id: The mapping between node indexes and ids.
        roots, is_root: The start nodes, as indexes and as a mask. In a request with only `nodes`, every node is a root.
        constraints: The indexes of the nodes that are constraints.
        similarity, published_at, features: By node. Similarity is clamped to [0, 1]; times are in epoch seconds.
        unclamped_similarity, is_similarity_rescaled: The result of `compute_similarity`.
        node_types, texts, signals, mentions, densities: The raw values by node (padded).
        source, target: The node indexes of each edge's endpoints (padded).
        relations: The type of each edge.
        edge_qualities: Confidence, strength and association weight (padded), with the shape `(3, edge_count + 1)`.
        decay, confidence, gain: The factors of a path's score, by edge (padded). Gain is strength times association.
        created_at, traversal_counts, edge_signals: Model inputs, by edge (padded).

    The constructor raises InvalidMessage if the request is inconsistent or exceeds a limit.
    """

    def __init__(self, request: Request, decay_config: DecayConfig, limits: Limits) -> None:
        edges = request.edges or []
        padded_edges = [*edges, _PADDING_EDGE]
        nodes_by_id, self._caller_ids = index_nodes_by_id(request.nodes or [])
        is_flat_list = request.paths is None and not request.roots and not edges
        root_ids = nodes_by_id if is_flat_list else request.roots or ()

        self.edge_count = len(edges)
        self._caller_relations = [edge.type or UNKNOWN for edge in edges]
        self.relations = normalize_names(self._caller_relations)
        self._build_topology(nodes_by_id, padded_edges, root_ids)

        # A node that only an edge or `roots` refers to has no attributes, like the padding node.
        padded_nodes = [*map(nodes_by_id.get, self.node_ids, repeat(_PADDING_NODE)), _PADDING_NODE]
        node_columns = _transpose_nodes(padded_nodes)
        self._build_node_attributes(node_columns)
        self._build_edge_attributes(padded_edges, decay_config)
        self._check_limits(limits)
        self._build_timestamps(request, node_columns.published_at, padded_edges)

    def _build_topology(self, declared_ids: Collection[str], padded_edges: list[Edge], root_ids: Iterable[Id]) -> None:
        # All references are resolved in one pass: the sources, then the targets, then the roots.
        referenced_ids = [edge.source for edge in padded_edges] + [edge.target for edge in padded_edges]
        referenced_ids += root_ids
        try:
            self.node_ids, self.node_index_by_id, node_indexes = _assign_node_indexes(declared_ids, referenced_ids)
        except KeyError:
            # The slow path: a referenced id is an integer, is not in NFC, or has no entry in `nodes`.
            string_ids = list(map(str, referenced_ids))
            normalized_ids = normalize_names(string_ids)
            if normalized_ids is not string_ids:
                for node_id, caller_id in zip(normalized_ids, string_ids, strict=True):
                    if node_id not in declared_ids:
                        self._caller_ids.setdefault(node_id, caller_id)
            all_ids = {*declared_ids, *normalized_ids} - {""}
            self.node_ids, self.node_index_by_id, node_indexes = _assign_node_indexes(all_ids, normalized_ids)
        targets_start = len(padded_edges)
        roots_start = 2 * len(padded_edges)
        self.source: IntArray = node_indexes[:targets_start]
        self.target: IntArray = node_indexes[targets_start:roots_start]
        self.is_root: BoolArray = np.zeros(len(self.node_ids), bool)
        self.is_root[node_indexes[roots_start:]] = True
        self.roots: IntArray = self.is_root.nonzero()[0]

    def _build_node_attributes(self, node_columns: Any) -> None:
        self.features = ItemFeatures(node_columns.features[:-1])
        self.node_types: Sequence[str | None] = node_columns.type
        self.texts: Sequence[str | None] = node_columns.text
        self.signals: Sequence[dict[str, float | None] | None] = node_columns.signals
        self.mentions: Sequence[float | None] = node_columns.mentions
        self.densities: Sequence[float | None] = node_columns.density
        self._communities: Sequence[str | int | None] = node_columns.community
        self.constraints: list[int] = list(compress(count(), node_columns.constraint))
        self.unclamped_similarity, self.is_similarity_rescaled = compute_similarity(
            node_columns.similarity[:-1], node_columns.distance[:-1]
        )
        self.similarity: FloatArray = np.minimum(np.maximum(self.unclamped_similarity, 0.0), 1.0)

    def _check_limits(self, limits: Limits) -> None:
        limits.check_size("nodes", "nodes", len(self.node_ids))
        limits.check_size("id_length", "nodes[].id", _get_max_length(self.node_ids))
        limits.check_size("id_length", "edges[].type", _get_max_length(self.relations))
        limits.check_size("id_length", "nodes[].features", _get_max_length(self.features.names))
        limits.check_size("features", "nodes[].features", self.features.max_count)
        limits.check_size("features", "nodes[].signals", _get_max_length(filter(None, self.signals)))
        limits.check_size("features", "edges[].signals", _get_max_length(filter(None, self.edge_signals)))

    def _build_edge_attributes(self, padded_edges: list[Edge], config: DecayConfig) -> None:
        self.traversal_counts = [edge.traversal_count for edge in padded_edges]
        self.edge_signals = [edge.signals for edge in padded_edges]

        qualities = [edge.confidence for edge in padded_edges]
        qualities += [edge.strength for edge in padded_edges]
        qualities += [edge.association_weight for edge in padded_edges]
        # No valid quality is above 1, so `fmin` only replaces the NaN of a missing value with the default, 1.
        self.edge_qualities: FloatArray = np.fmin(to_float_array(qualities), 1.0).reshape(3, -1)
        self.confidence: FloatArray = self.edge_qualities[0]
        strength = self.edge_qualities[1]
        association_weight = self.edge_qualities[2]
        self.gain: FloatArray = strength * np.maximum(association_weight, config.min_association)

        default_weight = config.default_weight
        weights_by_type = config.weights
        self.decay: FloatArray = make_filled_array(len(padded_edges), float(default_weight))
        if weights_by_type:
            self.decay[:-1] = [weights_by_type.get(relation, default_weight) for relation in self.relations]
        self.decay[-1] = 1.0

    def _build_timestamps(self, request: Request, node_times: Sequence[Time | None], padded_edges: list[Edge]) -> None:
        edge_times = [edge.created_at for edge in padded_edges]
        try:
            timestamps = _parse_timestamps([*node_times, *edge_times])
        except InvalidMessage:
            # Parse the values again in the order of the request, so that the error names the right field.
            _parse_timestamps([node.published_at for node in request.nodes or ()], "nodes[{}].published_at")
            _parse_timestamps(edge_times, "edges[{}].created_at")
            raise
        self.published_at: FloatArray = timestamps[: len(self.node_ids)]
        self.created_at: FloatArray = timestamps[len(node_times) :]

    @cached_property
    def node_id_array(self) -> ObjectArray:
        """The id of each node in the caller's form: that of its first entry in `nodes`, or of a reference to it."""
        node_ids = self.node_ids
        caller_ids = map(self._caller_ids.get, node_ids, node_ids, strict=True) if self._caller_ids else node_ids
        return np.fromiter(caller_ids, object, len(node_ids))

    @cached_property
    def relation_array(self) -> ObjectArray:
        """The type of each edge in the caller's form."""
        return np.fromiter(self._caller_relations, object, len(self.relations))

    @cached_property
    def is_constraint(self) -> BoolArray:
        """For each node (padded): whether it is a constraint."""
        is_constraint = np.zeros(len(self.node_ids) + 1, bool)
        is_constraint[self.constraints] = True
        return is_constraint

    @cached_property
    def crosses_community(self) -> BoolArray:
        """For each edge (padded): whether both endpoints have a community, and the two differ."""
        # Communities get codes from 1, and 0 means none. They are compared as strings, so 7 equals "7".
        code_by_name: dict[str, int] = {}
        code_by_community = {
            community: 0 if community is None else code_by_name.setdefault(str(community), len(code_by_name) + 1)
            for community in set(self._communities)
        }
        node_codes = to_int_array(map(code_by_community.__getitem__, self._communities))
        source_codes = node_codes[self.source]
        target_codes = node_codes[self.target]
        # The product is 0 if the codes are equal or either is 0.
        crosses_community: BoolArray = (source_codes - target_codes) * source_codes * target_codes != 0
        return crosses_community


def _assign_node_indexes(
    all_ids: Collection[str], referenced_ids: Sequence[Id]
) -> tuple[list[str], dict[Id, int], IntArray]:
    """Return `all_ids` in sorted order, the index of each id, and the index of each entry of `referenced_ids`.

    The empty id of the padding edge's endpoints resolves to -1. Raises KeyError for any other id not in `all_ids`.
    """
    node_ids = sorted(all_ids)
    index_by_id: dict[Id, int] = dict(zip(["", *node_ids], count(-1), strict=False))
    node_indexes = to_int_array([index_by_id[node_id] for node_id in referenced_ids])
    del index_by_id[""]
    return node_ids, index_by_id, node_indexes


def _transpose_nodes(nodes: Iterable[Node]) -> Any:
    """Return one Node in which each field is the tuple of that field's values in `nodes`."""
    columns: Any = zip(*map(astuple, nodes), strict=True)
    return Node(*columns)


def _get_max_length(values: Iterable[Sized]) -> int:
    return len(max(values, key=len, default=""))


def _parse_timestamps(values: Sequence[Time | None], field_template: str = "time") -> FloatArray:
    """Convert `values` to epoch seconds, and None to NaN.

    Raises InvalidMessage, whose field is `field_template` formatted with the index of the invalid value.
    """
    if str not in set(map(type, values)):
        epoch_times = to_float_array(values)
        if _are_within_range(epoch_times, *EPOCH_SECONDS_RANGE):
            return epoch_times
        if _are_within_range(epoch_times, *EPOCH_MILLISECONDS_RANGE):
            return epoch_times / 1000
    seconds_by_value: dict[Time | None, float] = {None: np.nan}
    for index, value in enumerate(values):
        if value is not None and value not in seconds_by_value:
            try:
                seconds_by_value[value] = parse_time(value)
            except InvalidMessage as error:
                raise InvalidMessage(field_template.format(index), error.reason) from None
    return np.fromiter(map(seconds_by_value.__getitem__, values), float, len(values))


def _are_within_range(values: FloatArray, start: float, stop: float) -> bool:
    """Return whether every value other than NaN is in `[start, stop)`."""
    return not np.count_nonzero((values < start) | (values >= stop))
