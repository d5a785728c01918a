"""The third step of the pipeline: compute the factors of the static score that do not depend on the agent."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import (
    FloatArray,
    IntArray,
    compute_geometric_mean,
    make_filled_array,
    select_first_per_group,
)
from pathrank_models.config import SECONDS_PER_DAY, FreshnessConfig
from pathrank_models.graph.paths import Paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.graph.traversal import Traversal
from pathrank_models.scoring.dampening import compute_hub_factors, compute_node_dampening


@dataclass(slots=True)
class BaseScores:
    """Every factor of a request's static scores except affinity. Path rows refer to `traversal.walk.paths`."""

    traversal: Traversal
    # All path rows, sorted by descending score and then by length. Later sorts are stable, so this order breaks ties.
    rows_by_score: IntArray
    # The indexes of the nodes to rank, in ascending order: the roots and the end nodes of paths.
    candidates: IntArray
    # For each path, its hub factor.
    hub_factors: FloatArray
    # For each node, the hub factor of its best path.
    best_path_hub_factors: FloatArray
    # The weight of similarity against structure in relevance.
    alpha: float
    # For each node, as in `ScoredRequest`.
    similarity: FloatArray
    structure: FloatArray
    relevance: FloatArray
    freshness: FloatArray
    dampening: FloatArray


def compute_base_scores(traversal: Traversal) -> BaseScores:
    """Compute relevance, freshness and dampening for each node. This step does not need the agent's profile."""
    request = traversal.request
    graph = traversal.graph
    config = traversal.config
    paths = traversal.walk.paths

    rows_by_score = np.lexsort((paths.hop_counts, -paths.score))
    best_path_rows = select_first_per_group(paths.end_nodes, rows_by_score)
    end_nodes = paths.end_nodes[best_path_rows]
    is_candidate = graph.is_root.copy()
    is_candidate[end_nodes] = True
    candidates = is_candidate.nonzero()[0]

    structure = _compute_structure(
        graph, paths, rows_by_score=rows_by_score, best_path_rows=best_path_rows, end_nodes=end_nodes
    )
    has_missing_similarity = bool(np.count_nonzero(np.isnan(graph.similarity)))
    similarity = graph.similarity
    if has_missing_similarity:
        similarity = _impute_similarity(graph, end_nodes, request.min_score or 0.0)

    alpha = config.decay.fusion_alpha if request.alpha is None else request.alpha
    relevance = np.where(graph.is_root, similarity, compute_geometric_mean(similarity, structure, alpha))
    if has_missing_similarity:
        relevance = np.where(np.isnan(similarity), structure, relevance)

    hub_factors = compute_hub_factors(graph, paths, config.dampening)
    best_path_hub_factors = make_filled_array(len(graph.node_ids), 1.0)
    best_path_hub_factors[end_nodes] = hub_factors[best_path_rows]
    return BaseScores(
        traversal=traversal,
        rows_by_score=rows_by_score,
        candidates=candidates,
        hub_factors=hub_factors,
        best_path_hub_factors=best_path_hub_factors,
        alpha=alpha,
        similarity=similarity,
        structure=structure,
        relevance=relevance,
        freshness=_compute_freshness(graph.published_at, traversal.timestamp, config.freshness),
        dampening=compute_node_dampening(graph, candidates, query=request.query, config=config.dampening),
    )


def _compute_structure(
    graph: RequestGraph, paths: Paths, *, rows_by_score: IntArray, best_path_rows: IntArray, end_nodes: IntArray
) -> FloatArray:
    """Return each node's structure score: the noisy-OR of the best path score from each start node. A root has 1.

    `best_path_rows` has the row of the best path to each of `end_nodes`.
    """
    node_count = len(graph.node_ids)
    structure = np.zeros(node_count)
    structure[end_nodes] = paths.score[best_path_rows]
    if len(best_path_rows) < len(paths):
        start_nodes = paths.nodes[:, 0]
        pair_keys = paths.end_nodes * node_count + start_nodes
        best_rows_per_pair = select_first_per_group(pair_keys, rows_by_score)
        complement_products = make_filled_array(node_count, 1.0)
        np.multiply.at(complement_products, paths.end_nodes[best_rows_per_pair], 1 - paths.score[best_rows_per_pair])
        # The best path's score is a lower bound, which matters because 1 - (1 - x) rounds a very small x to 0.
        structure = np.maximum(1 - complement_products, structure)
    structure[graph.roots] = 1.0
    return structure


def _impute_similarity(graph: RequestGraph, end_nodes: IntArray, min_score: float) -> FloatArray:
    """Replace missing similarities with `min_score`, or with the request's lowest similarity if that is lower.

    The end nodes and the roots are handled as separate groups. A group without any similarity keeps its NaN values.
    """
    similarity = graph.similarity.copy()
    for nodes in (end_nodes, graph.roots):
        is_missing = np.isnan(graph.similarity[nodes])
        if not is_missing.all():
            similarity[nodes[is_missing]] = np.fmin.reduce(graph.similarity, initial=min_score)
    return similarity


def _compute_freshness(published_at: FloatArray, timestamp: float, config: FreshnessConfig) -> FloatArray:
    """Return each node's freshness multiplier at `timestamp`. A future publication time counts as an age of 0."""
    negative_age_seconds = np.minimum(published_at - timestamp, 0)
    decay = np.exp2(negative_age_seconds / (config.half_life_days * SECONDS_PER_DAY))
    # `fmax` replaces the NaN of a missing publication time with 0, which gives no boost.
    return 1 + config.boost * np.fmax(decay, 0)
