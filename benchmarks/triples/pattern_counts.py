"""The baseline scorer. For each query relation, it counts how often each relation pattern reaches a true tail."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from benchmarks.triples.graph import PathSet, TripleGraph
from benchmarks.triples.queries import EntityScorer, Query

_SMOOTHING_VALUES = (1, 5, 25)
# An entity's score is the sum of its patterns' precisions raised to this power: 1 sums them, and 16 approximates
# their maximum.
_EXPONENTS = (1, 2, 4, 16)


def fit_pattern_scorers(
    graph: TripleGraph, training_queries: list[Query], get_paths: Callable[[Query], PathSet]
) -> list[EntityScorer]:
    """Return one scorer per combination of smoothing and exponent, for selection on held-out queries.

    `get_paths` selects the paths of a query that are used, both for counting and for scoring.
    """

    def find_distinct_pairs(query: Query) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct (end entity, pattern id) pairs among the query's paths, as two parallel arrays."""
        paths = get_paths(query)
        pair_ids = np.unique(paths.end_entities * graph.pattern_count + paths.pattern_ids)
        return np.divmod(pair_ids, graph.pattern_count)

    total_counts: dict[str, Counter[int]] = {relation: Counter() for relation in graph.relations}
    hit_counts: dict[str, Counter[int]] = {relation: Counter() for relation in graph.relations}
    for query in training_queries:
        end_entities, pattern_ids = find_distinct_pairs(query)
        is_hit = np.isin(end_entities, [graph.entity_indexes[tail] for tail in query.target_tails])
        total_counts[query.relation].update(pattern_ids.tolist())
        hit_counts[query.relation].update(pattern_ids[is_hit].tolist())

    def score_entities(query: Query, *, smoothing: float, exponent: float) -> np.ndarray:
        end_entities, pattern_ids = find_distinct_pairs(query)
        hits = np.array([hit_counts[query.relation].get(pattern_id, 0) for pattern_id in pattern_ids.tolist()])
        totals = np.array([total_counts[query.relation].get(pattern_id, 0) for pattern_id in pattern_ids.tolist()])
        precisions = hits / (totals + smoothing)
        scores = np.bincount(end_entities, weights=precisions**exponent, minlength=len(graph.entities))
        is_reached = np.bincount(end_entities, minlength=len(graph.entities)) > 0
        return np.where(is_reached, scores, -np.inf)

    return [
        partial(score_entities, smoothing=smoothing, exponent=exponent)
        for smoothing, exponent in product(_SMOOTHING_VALUES, _EXPONENTS)
    ]
