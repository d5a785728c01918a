"""Accounts for the nodes, edges and bytes of a sample as paths are added to it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from pathrank.client.encoding import encode_message
from pathrank.client.sampling.candidates import CandidatePath
from pathrank_schemas.inbound import Request
from pathrank_schemas.limits import Limits

# The capacity that is left for the fields that are added later, such as `request_id` and `session_id`.
RESERVED_BYTES = 1024
_SAMPLED_FIELDS = ("nodes", "edges", "paths", "path_starts")


class _RawElements(msgspec.Struct):
    nodes: list[msgspec.Raw] | None = None
    edges: list[msgspec.Raw] | None = None


class SizeBudget:
    """The nodes and edges of a growing sample, and the capacity that `limits` leaves for more."""

    def __init__(self, request: Mapping[str, Any], decoded: Request, raw: bytes, limits: Limits) -> None:
        """`decoded` and `raw` are `request` as a struct and as JSON. Raises InvalidMessage if its roots do not fit."""
        elements = msgspec.json.decode(raw, type=_RawElements)
        # Each size includes a comma. A node may be listed several times, or not at all.
        self._edge_sizes = [len(edge) + 1 for edge in elements.edges or ()]
        self._node_sizes: Counter[str] = Counter()
        self._node_entry_counts: Counter[str] = Counter()
        for node, raw_node in zip(decoded.nodes or (), elements.nodes or (), strict=True):
            self._node_sizes[str(node.id)] += len(raw_node) + 1
            self._node_entry_counts[str(node.id)] += 1
        self._has_paths = decoded.paths is not None
        self._has_path_starts = decoded.path_starts is not None
        self._max_index_size = len(f"{len(self._edge_sizes)},")
        self._limits = limits

        self._node_ids = set(map(str, decoded.roots or ()))
        self._edge_indexes: set[int] = set()
        other_fields: dict[str, Any] = {
            name: [] if name in _SAMPLED_FIELDS else value for name, value in request.items()
        }
        self._byte_count = len(encode_message(other_fields)) + RESERVED_BYTES
        self._byte_count += sum(self._node_sizes[root] for root in self._node_ids)
        self._node_count = sum(self._node_entry_counts.get(root, 1) for root in self._node_ids)
        limits.check_size("message_bytes", "roots", self._byte_count)
        limits.check_size("nodes", "roots", self._node_count)

    def try_add_path(self, path: CandidatePath) -> bool:
        """Add the nodes and edges of `path` if the request then stays within the limits. Return whether it does."""
        new_edges = set(path.edge_indexes) - self._edge_indexes
        new_nodes = set(path.node_ids) - self._node_ids
        byte_count = self._byte_count + sum(map(self._edge_sizes.__getitem__, new_edges))
        node_count = self._node_count
        for node_id in new_nodes:
            byte_count += self._node_sizes.get(node_id, 0)
            node_count += self._node_entry_counts.get(node_id, 1)
        if self._has_paths:
            byte_count += len(path.edge_indexes) * self._max_index_size + len("[]")
        if self._has_path_starts:
            byte_count += len(msgspec.json.encode(path.node_ids[0])) + 1
        limits = self._limits
        edge_count = len(self._edge_indexes) + len(new_edges)
        if byte_count > limits.message_bytes or node_count > limits.nodes or edge_count > limits.edges:
            return False
        self._byte_count = byte_count
        self._node_count = node_count
        self._edge_indexes |= new_edges
        self._node_ids |= new_nodes
        return True
