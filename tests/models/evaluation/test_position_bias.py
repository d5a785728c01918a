"""Estimating position bias from ratings, and measuring quality despite it."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from benchmarks.closed_loop.users import USERS
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.comparison import estimate_examination_curve
from pathrank_models.evaluation.examples import get_static_ranking, rank_examples
from pathrank_models.evaluation.holdout import pack_holdout, unpack_holdout
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.gates import ShadowMetrics, check_gates, find_holdout_regression
from pathrank_models.rollout.holdout_metrics import measure_holdout
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.training.trainer import train_model
from tests.support.click_traffic import simulate_clicks
from tests.support.model_fixtures import limit_training_epochs
from tests.support.training_traffic import SCORING_CONFIG

RECIPROCAL_CURVE = 1 / np.arange(1, 11)


def rate_all_positively(relevance, rng):
    return {position: rating for position, rating in USERS["llm"](relevance, rng).items() if rating > 0}


def rate_top_five(relevance, rng):
    return USERS["llm"](relevance[:5], rng)


def train_on_traffic(traffic, **options):
    with limit_training_epochs():
        return train_model(traffic.build_history(), SCORING_CONFIG, agents=None, **options)


def replay_examples(traffic):
    return [example for _, example in traffic.build_history().replay(SCORING_CONFIG)]


def get_holdout_gates(holdout):
    return {gate.name: gate for gate in check_gates(holdout, ShadowMetrics(), RolloutConfig())}


@pytest.fixture(scope="module")
def click_model():
    return train_on_traffic(simulate_clicks(request_count=1000))


@pytest.mark.parametrize(
    ("rate_results", "request_count", "expected_curve", "tolerance"),
    [
        (USERS["position"], 600, RECIPROCAL_CURVE, 0.15),
        (USERS["llm"], 100, np.ones(10), 0.001),
        # Under one scorer, only the scatter of scores at each position identifies this curve, which takes more data.
        (rate_all_positively, 2000, np.ones(10), 0.4),
        (rate_top_five, 600, [1] * 5 + [0] * 5, 0.25),
    ],
)
def test_examination_curve_is_estimated_for_each_kind_of_user(
    click_model, rate_results, request_count, expected_curve, tolerance
):
    examples = replay_examples(simulate_clicks(rate_results, request_count, seed=1))
    curve = estimate_examination_curve(examples, rank_examples(examples, click_model))
    np.testing.assert_allclose(curve[:10], expected_curve, atol=tolerance)


def test_weighted_reciprocal_rank_does_not_favor_the_served_order():
    rng = Random(0)

    def rate_independently_of_order(relevance, _):
        return USERS["position"]([rng.random() < 0.3 for _ in relevance], rng)

    examples = replay_examples(simulate_clicks(rate_independently_of_order, request_count=1500))
    served = [get_static_ranking(example.scored) for example in examples]
    reversed_rankings = [replace(ranked, order=ranked.order[::-1]) for ranked in served]

    def compute_mrr_ratio(curve):
        weighted = [replace(example, examination_curve=curve) for example in examples]
        served_mrr, reversed_mrr = (
            metrics.compute_mean(metrics.tabulate_reciprocal_ranks(weighted, rankings)[0])
            for rankings in (served, reversed_rankings)
        )
        return reversed_mrr / served_mrr

    assert compute_mrr_ratio(None) < 0.5
    assert compute_mrr_ratio(RECIPROCAL_CURVE) == pytest.approx(1, abs=0.15)


def test_model_trained_on_clicks_passes_the_stand_in_for_multi_hop_gain(click_model):
    holdout = measure_holdout(click_model, [], SCORING_CONFIG)
    gate = get_holdout_gates(holdout)["multi_hop_gain"]
    assert gate.passed and gate.stand_in and gate.value > 0.3
    assert find_holdout_regression(holdout, RolloutConfig()) is None


def test_live_model_gate_rejects_a_worse_model_and_passes_a_better_one(click_model):
    # Without the relations in its vocabulary, a model can learn only from similarity.
    vocabulary = Vocabulary(node_types=[], relations=[], signals=[], embedding_size=0)
    for serving_model in None, click_model:
        weak_model = train_on_traffic(simulate_clicks(model=serving_model, seed=2), vocabulary=vocabulary)
        assert not get_holdout_gates(measure_holdout(weak_model, [click_model], SCORING_CONFIG))["live_model"].passed
    assert get_holdout_gates(measure_holdout(click_model, [weak_model], SCORING_CONFIG))["live_model"].passed


def test_holdout_stores_the_display_and_its_examination(click_model):
    examples = unpack_holdout(click_model.holdout, SCORING_CONFIG)
    restored = unpack_holdout(pack_holdout(examples), SCORING_CONFIG)[0]
    assert restored.shown == examples[0].shown
    np.testing.assert_allclose(restored.examination, [*RECIPROCAL_CURVE, 0, 0, 0, 0], atol=0.2)
