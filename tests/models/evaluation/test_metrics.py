"""Ranking metrics, checked against values calculated by hand."""

import numpy as np
import pytest

from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examples import LabeledExample, RankedExample, get_static_ranking
from tests.support.ranking import score_static


def test_metrics_match_worked_example():
    edges = [{"source": source, "target": target} for source, target in ("ab", "bc", "cd", "de")]
    scored = score_static({"roots": ["a"], "edges": edges, "max_hops": 4})
    example = LabeledExample(scored, path_memory=None, feedback=[], ratings=np.array([-1, 0.5, np.nan, 1]))
    static = get_static_ranking(scored)
    reversed_ranking = RankedExample(static.order[::-1], static.shown_paths, static.path_scores, static.node_scores)

    assert metrics.measure_reciprocal_rank(example, static, metrics.ANY_HOPS) == (1 / 2, 1)
    assert metrics.measure_reciprocal_rank(example, static, range(1, 2)) == (0, 0)
    assert metrics.measure_reciprocal_rank(example, static, metrics.MULTI_HOP) == (1 / 2, 1)
    assert metrics.measure_reciprocal_rank(example, reversed_ranking, metrics.MULTI_HOP) == (1, 1)
    ideal_dcg = 1 + 0.5 / np.log2(3)
    ndcg, _ = metrics.measure_ndcg(example, reversed_ranking, metrics.ANY_HOPS)
    assert ndcg == pytest.approx((1 + 0.5 / 2) / ideal_dcg)
    assert metrics.measure_precision(example, static, metrics.MULTI_HOP) == (1, 2)
    assert metrics.count_distinct_entities(example, static, range(2, 3)) == (3, 1)


def test_reciprocal_rank_counts_only_ranked_results_with_positive_rating():
    assert metrics.compute_reciprocal_rank([(1, -1), (2, 0), (None, 1), (5, 1), (4, 0.1)]) == 1 / 4
    assert metrics.compute_reciprocal_rank([(1, -1)]) == 0


@pytest.mark.parametrize(
    ("static_rank", "model_rank", "rating", "expected"),
    [(1, 5, -1, 1), (5, 1, 1, 1), (1, 5, 1, -1), (2, 2, 1, 0), (1, 5, 0, 0)],
)
def test_model_advantage_is_positive_when_rank_moves_with_rating(static_rank, model_rank, rating, expected):
    assert metrics.compute_model_advantage(static_rank, model_rank, rating) == expected
