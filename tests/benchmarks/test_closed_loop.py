"""The closed loop, from simulated ratings to a completed rollout, on generated queries."""

from random import Random

import pytest

from benchmarks.closed_loop import deployment
from benchmarks.closed_loop.simulation import run_simulation
from benchmarks.closed_loop.users import USERS
from benchmarks.closed_loop.workload import Workload
from pathrank_models.rollout.config import RolloutConfig
from tests.support.click_traffic import draw_query

pytestmark = pytest.mark.apache_kafka


@pytest.fixture
def simulate_user(short_training, monkeypatch):
    # The latency gate would make the outcome depend on the machine.
    monkeypatch.setattr(deployment, "_ROLLOUT_CONFIG", RolloutConfig(max_latency_ms=1000))

    def simulate(user_kind, request_count):
        rng = Random(1)
        workload = Workload(lambda: draw_query(rng), [draw_query(rng) for _ in range(100)], agent_count=None)
        return run_simulation(workload, USERS[user_kind], request_count, seed=0)

    return simulate


def test_clicks_lead_to_a_completed_rollout_of_a_better_model(simulate_user):
    report = simulate_user("position", 3000)
    last_window = report["windows"][-1]
    assert report["rollouts_completed"] >= 1
    assert report["model_share_after_completion"] > 0.9
    assert last_window["served_mrr"] > 1.3 * last_window["static_mrr"]


def test_coin_toss_ratings_promote_nothing(simulate_user):
    actions = {event["action"] for event in simulate_user("coin", 1000)["events"]}
    assert "train" in actions
    assert not actions & {"step", "complete"}
