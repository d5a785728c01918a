"""Reduces a request that exceeds a limit to a sample of its paths."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from pathrank.client.encoding import PACKAGE_DIRECTORY, encode_message
from pathrank.client.sampling.budget import RESERVED_BYTES, SizeBudget
from pathrank.client.sampling.candidates import CandidatePath, expand_roots, orient_paths
from pathrank.client.sampling.priority import prioritize_paths
from pathrank_schemas.decoding import decode_request
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import Request
from pathrank_schemas.limits import Limits

_DEFAULT_LIMITS = Limits()


class PathSamplingWarning(UserWarning):
    """A request builder kept `sampled_path_count` of `path_count` paths.

    They have `sampled_pattern_count` of the `pattern_count` relation patterns.
    """

    def __init__(self, path_count: int, sampled_path_count: int, pattern_count: int, sampled_pattern_count: int):
        super().__init__(path_count, sampled_path_count, pattern_count, sampled_pattern_count)
        self.path_count = path_count
        self.sampled_path_count = sampled_path_count
        self.pattern_count = pattern_count
        self.sampled_pattern_count = sampled_pattern_count

    def __str__(self) -> str:
        return (
            f"sampled {self.sampled_path_count:,} of {self.path_count:,} paths, with {self.sampled_pattern_count:,} of "
            f"{self.pattern_count:,} relation patterns, to keep the request within `max_paths` and `limits`"
        )


def sample_request(
    request: dict[str, Any], *, max_paths: int | None = None, limits: Limits | None = None
) -> dict[str, Any]:
    """Return `request` if it is within `max_paths` and `limits`, or else a copy with a sample of its paths.

    The sample has at most `max_paths` paths, or else `bounds.max_paths`, which is as many as a worker scores.
    The copy has only the nodes and edges of those paths, and the roots. Dropping a path issues a PathSamplingWarning.
    A request without `paths` counts as having one path for each edge, and its copy has no `paths` either.

    Raises InvalidMessage if `max_paths` is not positive, if a request that needs sampling is invalid, or if not even
    one of its paths fits.
    """
    if max_paths is not None and max_paths < 1:
        raise InvalidMessage("max_paths", f"must be at least 1, not {max_paths}")
    if _is_within_limits(request, max_paths, limits or _DEFAULT_LIMITS):
        return request
    # Loading the settings takes longer than building a typical request.
    from pathrank.settings import load_settings

    settings = load_settings()
    if limits is None:
        limits = settings.limits
        if _is_within_limits(request, max_paths, limits):
            return request

    raw = encode_message(request | {"request_id": 0})
    no_size_limits = dict.fromkeys(("message_bytes", "nodes", "edges", "paths"), sys.maxsize)
    decoded = decode_request(raw, replace(limits, **no_size_limits))
    paths = list(expand_roots(decoded) if decoded.paths is None else orient_paths(decoded))
    if not paths and not decoded.roots:
        # A flat list of nodes has nothing to sample.
        return request
    indexes = prioritize_paths(decoded, paths)
    if _exceeds_element_limits(request, limits) or len(raw) + RESERVED_BYTES > limits.message_bytes:
        budget = SizeBudget(request, decoded, raw, limits)
        indexes = (index for index in indexes if budget.try_add_path(paths[index]))
    # Of a larger sample, a worker would keep the paths with the best static scores, and so lose the longer patterns.
    sample_size = max_paths or settings.bounds.max_paths
    if decoded.paths is not None:
        sample_size = min(sample_size, limits.paths)
    sampled_indexes = list(islice(indexes, sample_size))
    if paths and not sampled_indexes:
        raise InvalidMessage("paths", "none fits within `limits` beside the roots and the request's other fields")

    sample = [paths[index] for index in sorted(sampled_indexes)]
    if len(sample) < len(paths):
        pattern_counts = (len({path.pattern for path in group}) for group in (paths, sample))
        warning = PathSamplingWarning(len(paths), len(sample), *pattern_counts)
        warnings.warn(warning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
    return request | _build_sampled_fields(request, decoded, sample)


def _is_within_limits(request: Mapping[str, Any], max_paths: int | None, limits: Limits) -> bool:
    edge_count, path_count = (len(request.get(field) or ()) for field in ("edges", "paths"))
    if path_count > limits.paths or _exceeds_element_limits(request, limits):
        return False
    if max_paths is not None and (edge_count if request.get("paths") is None else path_count) > max_paths:
        return False
    try:
        return len(encode_message(request)) + RESERVED_BYTES <= limits.message_bytes
    except InvalidMessage:
        # The caller may still replace the invalid value. Otherwise, ranking the request raises this error.
        return True


def _exceeds_element_limits(request: Mapping[str, Any], limits: Limits) -> bool:
    """Return whether `request` has too many edges or nodes. A node that only an edge or `roots` names counts too."""
    nodes, edges, roots = (request.get(field) or () for field in ("nodes", "edges", "roots"))
    if len(nodes) > limits.nodes or len(edges) > limits.edges:
        return True
    if len(nodes) + 2 * len(edges) + len(roots) <= limits.nodes:
        return False
    node_ids = [node.get("id") if isinstance(node, Mapping) else node.id for node in nodes]
    endpoints = (edge[end] for edge in edges for end in ("source", "target"))
    return len(set(map(str, chain(node_ids, endpoints, roots)))) > limits.nodes


def _build_sampled_fields(request: Mapping[str, Any], decoded: Request, sample: list[CandidatePath]) -> dict[str, Any]:
    """Return the fields of `request` that change if it has only the paths in `sample`."""
    node_ids = set(map(str, decoded.roots or ())).union(*(path.node_ids for path in sample))
    edge_indexes = set[int]().union(*(path.edge_indexes for path in sample))
    new_index_by_edge = {edge_index: new_index for new_index, edge_index in enumerate(sorted(edge_indexes))}
    fields = {
        "nodes": [
            request["nodes"][index] for index, node in enumerate(decoded.nodes or ()) if str(node.id) in node_ids
        ],
        "edges": [request["edges"][edge_index] for edge_index in new_index_by_edge],
    }
    if decoded.paths is not None:
        fields["paths"] = [list(map(new_index_by_edge.__getitem__, path.edge_indexes)) for path in sample]
    if decoded.path_starts is not None:
        fields["path_starts"] = [path.node_ids[0] for path in sample]
    return fields
