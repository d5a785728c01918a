"""Baselines without a learned model. Each one is tuned by a grid search on the training questions."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from benchmarks.locomo.labels import LabeledQuestion
from benchmarks.locomo.results import TurnRanking, compute_mrr

TurnRanker = Callable[[LabeledQuestion], TurnRanking]

_WEIGHT_GRID = np.linspace(0, 1, 21)


def tune_static_ranker(training_questions: list[LabeledQuestion]) -> TurnRanker:
    """Return a variant of the static scorer whose structure score is the sum of the path scores over the roots.

    The search selects the fusion alpha, and whether to apply dampening.
    """
    rankers = [
        partial(_rank_by_summed_paths, alpha=alpha, use_dampening=use_dampening)
        for alpha, use_dampening in product(_WEIGHT_GRID, (False, True))
    ]
    return _select_best_ranker(rankers, training_questions)


def tune_hybrid_ranker(training_questions: list[LabeledQuestion]) -> TurnRanker:
    """Return a ranker that mixes BM25 and embedding similarity over all turns of the conversation, without the graph.

    The search selects the mixing weight.
    """
    rankers = [partial(_rank_by_hybrid_search, similarity_weight=weight) for weight in _WEIGHT_GRID]
    return _select_best_ranker(rankers, training_questions)


def _select_best_ranker(rankers: list[TurnRanker], questions: list[LabeledQuestion]) -> TurnRanker:
    return max(rankers, key=lambda ranker: compute_mrr(questions, [ranker(labeled) for labeled in questions]))


def _rank_by_summed_paths(labeled: LabeledQuestion, *, alpha: float, use_dampening: bool) -> TurnRanking:
    scored = labeled.example.scored
    # A request has one path per root and turn, so the sum over a turn's paths is the sum over the roots.
    summed_path_scores = np.bincount(scored.end_node_indexes, weights=scored.paths.score)
    scores = scored.similarity[scored.related] ** alpha * summed_path_scores ** (1 - alpha)
    if use_dampening:
        scores = scores * scored.dampening[scored.related] * scored.hub_factors[scored.best_path_rows]
    return TurnRanking.from_scores(labeled.candidate_ids, scores)


def _rank_by_hybrid_search(labeled: LabeledQuestion, *, similarity_weight: float) -> TurnRanking:
    similarities = labeled.retrieval.similarities
    bm25_scores = labeled.retrieval.bm25_scores
    # Dividing each score by its standard deviation puts both on the same scale.
    similarity_term = similarity_weight * similarities / (similarities.std() or 1)
    bm25_term = (1 - similarity_weight) * bm25_scores / (bm25_scores.std() or 1)
    return TurnRanking.from_scores(labeled.turn_ids, similarity_term + bm25_term)
