"""The fourth step of the pipeline: apply the agent's profile, then sort the candidates and bound their paths."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, make_filled_array, mark_run_starts
from pathrank_models.config import AffinityConfig
from pathrank_models.graph.paths import Paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.graph.traversal import Traversal
from pathrank_models.profile.affinity import Interests, compute_affinity_and_mutes
from pathrank_models.scoring.base_scores import BaseScores
from pathrank_models.scoring.filtering import filter_candidates
from pathrank_models.scoring.selection import Selection, select_results
from pathrank_schemas.outbound import Stats


@dataclass(slots=True)
class ScoredRequest:
    """A request with its static scores. Filters and `bounds.max_paths` are applied to all of its arrays."""

    traversal: Traversal
    graph: RequestGraph
    # The maximum number of results in each list of the ranking.
    limit: int
    stats: Stats
    # Node indexes, sorted by descending score. `primaries` are the roots, and `related` are the end nodes of paths.
    primaries: IntArray
    related: IntArray
    # The results of the static ranking, after `diversity` and `limit`, among `primaries` and among `related`.
    served_primaries: Selection
    served_related: Selection
    # The candidate paths, grouped by end node in the order of `related`. The best path of each node is first.
    paths: Paths
    # For each path: the index of its end node in `related`, and its hub factor.
    end_node_indexes: IntArray
    hub_factors: FloatArray
    # For each node of `related`: the row of its best path.
    best_path_rows: IntArray
    # The remaining arrays have an entry for each node of `graph`.
    # The similarity that relevance was computed from, or NaN if there was none.
    similarity: FloatArray
    structure: FloatArray
    relevance: FloatArray
    affinity: FloatArray
    freshness: FloatArray
    # It excludes the hub factor, which depends on the path.
    dampening: FloatArray
    # The static score, including the hub factor of the node's best path.
    score: FloatArray

    def release_unused_paths(self) -> None:
        """Drop the references to the paths that are not in `paths`, to free memory before the request is queued.

        A walk can find far more paths than `bounds.max_paths` keeps.
        """
        self.traversal.walk.paths = self.paths
        self.traversal.request.paths = None
        self.traversal.request.path_starts = None


def personalize_scores(base_scores: BaseScores, interests: Interests) -> ScoredRequest:
    """Multiply `base_scores` by the agent's affinity, remove the filtered nodes, and sort the remaining ones."""
    traversal = base_scores.traversal
    request = traversal.request
    graph = traversal.graph
    walk = traversal.walk
    config = traversal.config

    affinity, has_muted_feature = _apply_interests(graph, interests, config.affinity)
    score = (
        base_scores.relevance
        * affinity
        * base_scores.freshness
        * base_scores.dampening
        * base_scores.best_path_hub_factors
    )

    limit = config.bounds.limit if request.limit is None else request.limit
    filtered = filter_candidates(base_scores, interests, has_muted_feature, limit=limit, config=config.affinity)
    ranked_nodes = _sort_nodes(filtered.nodes, base_scores, score=score, affinity=affinity)
    is_root = graph.is_root[ranked_nodes]
    primaries = ranked_nodes[is_root]
    related = ranked_nodes[~is_root]

    # A node that is not in `related` gets the out-of-range index `len(related)`.
    related_index_by_node = make_filled_array(len(graph.node_ids), len(related))
    related_index_by_node[related] = np.arange(len(related))
    end_node_indexes = related_index_by_node[walk.paths.end_nodes[base_scores.rows_by_score]]

    selection, over_bound_count = _select_paths(
        end_node_indexes, related_count=len(related), limit=limit, max_paths=config.bounds.max_paths
    )
    path_rows = base_scores.rows_by_score[selection]
    end_node_indexes = end_node_indexes[selection]
    best_path_rows = mark_run_starts(end_node_indexes).nonzero()[0]
    paths = walk.paths[path_rows]
    # `max_paths` can leave the lowest-ranked nodes without a path.
    related = related[: len(best_path_rows)]

    is_primary_protected = is_related_protected = None
    if request.diversity and traversal.constraints:
        is_primary_protected = graph.is_constraint[primaries]
        is_related_protected = graph.is_constraint[paths.nodes[best_path_rows]].any(axis=1)
        is_primary_protected[limit:] = is_related_protected[limit:] = False

    stats = Stats(
        pruned_by_floor=walk.pruned_by_floor,
        too_long=walk.too_long,
        over_bound=over_bound_count,
        ends_at_start=walk.ends_at_start,
        suspended_mutes=filtered.suspended_mute_count,
        similarity_rescaled=graph.is_similarity_rescaled,
        **filtered.count_by_reason,
    )
    return ScoredRequest(
        traversal=traversal,
        graph=graph,
        limit=limit,
        stats=stats,
        primaries=primaries,
        related=related,
        served_primaries=select_results(
            traversal, primaries, score[primaries], limit=limit, is_protected=is_primary_protected
        ),
        served_related=select_results(
            traversal, related, score[related], limit=limit, is_protected=is_related_protected
        ),
        paths=paths,
        end_node_indexes=end_node_indexes,
        hub_factors=base_scores.hub_factors[path_rows],
        best_path_rows=best_path_rows,
        similarity=base_scores.similarity,
        structure=base_scores.structure,
        relevance=base_scores.relevance,
        affinity=affinity,
        freshness=base_scores.freshness,
        dampening=base_scores.dampening,
        score=score,
    )


def _apply_interests(graph: RequestGraph, interests: Interests, config: AffinityConfig) -> tuple[FloatArray, BoolArray]:
    """Return two arrays with an entry per node: its affinity, and whether it has a muted feature."""
    if interests.weights:
        return compute_affinity_and_mutes(graph.features, interests, config)
    return make_filled_array(len(graph.node_ids), 1.0), np.zeros(len(graph.node_ids), bool)


def _sort_nodes(nodes: IntArray, base_scores: BaseScores, *, score: FloatArray, affinity: FloatArray) -> IntArray:
    """Sort `nodes`, which are in id order, by descending score, then by descending structure, then by id.

    A missing or negative similarity makes a score 0. Such nodes are sorted by their unclamped similarity, with the
    missing ones last, and then by the product of their other factors.
    """
    sorted_nodes: IntArray = nodes[np.lexsort((-base_scores.structure[nodes], -score[nodes]))]
    if not len(nodes) or score[sorted_nodes[-1]] > 0:
        return sorted_nodes
    zero_nodes = sorted_nodes[np.count_nonzero(score[nodes]) :]
    other_factors = (
        base_scores.structure ** (1 - base_scores.alpha)
        * affinity
        * base_scores.freshness
        * base_scores.dampening
        * base_scores.best_path_hub_factors
    )
    similarity = np.nan_to_num(base_scores.traversal.graph.unclamped_similarity[zero_nodes], nan=-np.inf)
    # This is a view, so the assignment reorders the end of `sorted_nodes`.
    zero_nodes[:] = zero_nodes[np.lexsort((-other_factors[zero_nodes], -similarity))]
    return sorted_nodes


def _select_paths(
    end_node_indexes: IntArray, *, related_count: int, limit: int, max_paths: int
) -> tuple[IntArray, int]:
    """Select at most `max_paths` of the paths that end at a related node.

    `end_node_indexes` has the rank of each path's end node, or `related_count` if that node is not ranked. Returns the
    indexes of the selected paths, stably sorted by that rank, and the number of paths that exceeded `max_paths`.
    """
    eligible_count = np.count_nonzero(end_node_indexes < related_count)
    selection = end_node_indexes.argsort(kind="stable")[:eligible_count]
    over_bound_count = max(len(selection) - max_paths, 0)
    if over_bound_count:
        # The best path of each of the first `limit` nodes has priority. Otherwise, one node with very many paths could
        # displace the other nodes from the ranking.
        sorted_ranks = end_node_indexes[selection]
        has_priority = mark_run_starts(sorted_ranks) & (sorted_ranks < limit)
        priority_order = (~has_priority).argsort(kind="stable")
        selection = selection[np.sort(priority_order[:max_paths])]
    return selection, over_bound_count
