"""The gates that a model must pass before a rollout."""

from random import Random

import pytest
from msgspec.structs import replace

from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.gates import (
    HoldoutMetrics,
    PairedMrr,
    ShadowMetrics,
    ShownResult,
    check_gates,
    find_holdout_regression,
)

CONFIG = RolloutConfig()
PASSING_HOLDOUT = HoldoutMetrics(request_count=100, static_mrr=0.5, model_mrr=0.6)
PASSING_SHADOW = ShadowMetrics(
    request_count=100,
    timed_request_count=100,
    latency_p95_ms=1.0,
    rated_sessions=[[(0.9, 1.0)], [(0.1, -1.0)]] * 10,
)


def get_failure_summaries(holdout, shadow):
    return {gate.name: gate.summary for gate in check_gates(holdout, shadow, CONFIG) if not gate.passed}


@pytest.mark.parametrize(
    ("holdout_changes", "shadow_changes", "gate_name", "expected_text"),
    [
        ({"model_mrr": 0.55}, {}, "multi_hop_gain", "+10.0%"),
        ({"request_count": 19}, {}, "multi_hop_gain", "19 requests"),
        ({"request_count": 0, "static_mrr": 0, "model_mrr": 0}, {}, "multi_hop_gain", "not measurable"),
        ({"overall": {"old": PairedMrr(100, 0.64, 0.6, 0.1)}}, {}, "live_model", "against old, -6.2%"),
        ({"suppressed_constraints": 2}, {}, "constraints", "2 suppressed"),
        ({}, {"suppressed_constraints": 1}, "constraints", "1 suppressed"),
        ({}, {"latency_p95_ms": 5.0}, "latency", "5.00 ms"),
        ({}, {"latency_p95_ms": None}, "latency", "fell back"),
        ({}, {"timed_request_count": 49}, "latency", "49 requests"),
        ({}, {"rated_sessions": [[(0.1, 1.0)], [(0.9, -1.0)]] * 10}, "correlation", "Spearman -1.000"),
        (
            {},
            {"rated_sessions": [[(0.9, 1.0), (0.1, -1.0)] * 5] * 2},
            "correlation",
            "p = 1.000, on 20 ratings in 2 sessions",
        ),
        ({}, {"rated_sessions": [[(0.9, 1.0)], [(0.1, 1.0)]] * 10}, "correlation", "not measurable: 20 of 20"),
    ],
)
def test_each_gate_fails_independently_and_reports_its_value(holdout_changes, shadow_changes, gate_name, expected_text):
    assert not get_failure_summaries(PASSING_HOLDOUT, PASSING_SHADOW)
    holdout = replace(PASSING_HOLDOUT, **holdout_changes)
    shadow = replace(PASSING_SHADOW, **shadow_changes)
    failures = get_failure_summaries(holdout, shadow)
    assert list(failures) == [gate_name]
    assert expected_text in failures[gate_name]


def get_gate(name, holdout=PASSING_HOLDOUT, shadow=PASSING_SHADOW):
    return next(gate for gate in check_gates(holdout, shadow, CONFIG) if gate.name == name)


@pytest.mark.parametrize(("model_mrr", "expected"), [(0.52, True), (0.5, False)])
def test_gain_over_all_hops_stands_in_without_multi_hop_results(model_mrr, expected):
    holdout = HoldoutMetrics(0, 0, 0, overall={"static": PairedMrr(100, 0.5, model_mrr, 0.01)})
    gate = get_gate("multi_hop_gain", holdout)
    assert (gate.passed, gate.stand_in) == (expected, True)


@pytest.mark.parametrize(("model_mrr", "expected"), [(0.52, True), (0.49, False)])
def test_any_gain_suffices_among_the_results_of_a_live_model(model_mrr, expected):
    holdout = HoldoutMetrics(100, 0.5, model_mrr, incumbent_mrrs={"old": 0.52})
    assert get_gate("multi_hop_gain", holdout).passed is expected


@pytest.mark.parametrize(
    ("relevance_weight", "expected"), [(1, (True, False)), (0, (False, True)), (-1, (False, False))]
)
def test_correlation_at_equal_positions_stands_in_for_positive_only_ratings(relevance_weight, expected):
    """The scores follow the positions, as the clicks do. That alone must not pass."""
    rng = Random(0)

    def draw_result(position):
        is_relevant = rng.random() < 0.3
        score = relevance_weight * is_relevant + rng.gauss(-position, 1)
        return ShownResult(position, score, rating=float(is_relevant and rng.random() < 1 / (position + 1)))

    displays = [list(map(draw_result, range(10))) for _ in range(300)]
    shadow = replace(PASSING_SHADOW, rated_sessions=[[(0.5, 1.0)]] * 300, displays=displays)
    gate = get_gate("correlation", shadow=shadow)
    assert gate.stand_in
    assert (gate.passed, gate.waiting) == expected


@pytest.mark.parametrize(
    ("paired", "expected"),
    [
        (PairedMrr(100, 0.6, 0.4, 0.02), True),
        (PairedMrr(100, 0.6, 0.4, 0.06), False),
        (PairedMrr(500, 0.6, 0.58, 0.001), False),
        (PairedMrr(19, 0.6, 0.4, 0.02), False),
    ],
)
def test_holdout_regression_needs_a_large_and_significant_loss(paired, expected):
    holdout = HoldoutMetrics(0, 0, 0, overall={"static": paired})
    assert bool(find_holdout_regression(holdout, CONFIG)) is expected


def test_all_gates_wait_without_evidence():
    gates = check_gates("not published", ShadowMetrics(), CONFIG)
    assert [(gate.passed, gate.waiting) for gate in gates] == [(False, True)] * 5
