"""Computes the filtered mean reciprocal rank (MRR) of tail prediction."""

import numpy as np

from benchmarks.triples.graph import TripleGraph
from benchmarks.triples.queries import EntityScorer, Query


def compute_filtered_mrr(graph: TripleGraph, queries: list[Query], scorer: EntityScorer, *, triple_count: int) -> float:
    """Return the sum of the target tails' reciprocal ranks, divided by `triple_count`.

    Each target tail is ranked only against entities that are not true tails. Tied entities share their mean rank. A
    tail that no path reaches contributes 0, as does a triple that has no query.
    """
    reciprocal_rank_sum = 0.0
    for query in queries:
        scores = scorer(query)
        target_indexes = [graph.entity_indexes[tail] for tail in query.target_tails if tail in graph.entity_indexes]
        negative_scores = np.delete(scores, target_indexes)
        for score in scores[target_indexes]:
            if score > -np.inf:
                higher_count = np.count_nonzero(negative_scores > score)
                tie_count = np.count_nonzero(negative_scores == score)
                reciprocal_rank_sum += 1 / (1 + higher_count + tie_count / 2)
    return reciprocal_rank_sum / triple_count
