"""The learning loop on Apache Kafka, with real workers and commands."""

import json
import time
from collections import Counter
from functools import partial
from random import Random
from statistics import fmean

import pytest
from msgspec.structs import replace

from pathrank.embedded.processes import wait_until
from pathrank.rollout.service import read_status
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_schemas.errors import PathrankError
from tests.support.experiment_messages import wait_until_consumed
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.rollout_traffic import (
    ALTERNATIVE_RELATIONS,
    PREFERRED_RELATIONS,
    TrafficGenerator,
    click_on_pattern,
    rate_by_coin_toss,
)

pytestmark = pytest.mark.apache_kafka


@pytest.fixture(autouse=True)
def start_workers(stack):
    stack.configure(
        DASHBOARD_PORT=0,
        EVALUATE_LOOK_SECONDS=0.2,
        ROLLOUT_AUTO_START="true",
        ROLLOUT_MAX_LATENCY_MS=500,
        ROLLOUT_STEPS="[0.5, 1]",
    )
    stack.start_workers("ingest", "rank", "evaluate")
    stack.wait_until_ingested()


def read_actions(stack, version):
    """Return the actions of the decisions on the model `version`, in order."""
    key_prefixes = (b"decision/", b"completion/")
    records = (record for record in stack.read_records("control") if record.key.startswith(key_prefixes))
    decisions = (json.loads(record.value) for record in records)
    return [decision["action"] for decision in decisions if decision["model"] == version]


def measure_mrr(rankings, relevant_relations):
    relation_lists = ([result["relations"] for result in ranking["related"]] for ranking in rankings)
    return fmean(1 / (relations.index(relevant_relations) + 1) for relations in relation_lists)


@pytest.mark.timeout(900)
def test_clicks_complete_rollout_and_successor_and_harmful_model_is_rolled_back(stack, tmp_path):
    # Agents rarely return, so path memory cannot make up for a model that learned the wrong pattern.
    traffic = TrafficGenerator(stack, [f"agent{number}" for number in range(100_000)], Random(0))

    def train_and_publish(name, rate_ranking):
        started_at = time.time()
        traffic.run_sessions(700, rate_ranking)
        stack.run_command("train", "--pool", "--since", started_at, "--out", tmp_path / name)
        return stack.run_command("model", "publish", tmp_path / name).stdout.strip()

    def run_until_last_decision(version, rate_ranking):
        def run_batch():
            traffic.run_sessions(50, rate_ranking)
            actions = read_actions(stack, version)
            return actions if {"complete", "stop", "rollback"}.intersection(actions) else None

        try:
            return wait_until(f"the last decision on {version}", run_batch, timeout_seconds=240)
        except PathrankError as error:
            error.add_note(str(read_status(stack.settings, version)))
            raise

    def assert_serves_all_but_holdback(version, relevant_relations):
        def is_served():
            return any(
                (ranking["group"], ranking["model"]) == ("model", version) for ranking in traffic.run_sessions(5)
            )

        wait_until(f"a ranking of {version}", is_served)
        rankings = traffic.run_sessions(200)
        model_rankings = [ranking for ranking in rankings if ranking["group"] == "model"]
        holdback_rankings = [ranking for ranking in rankings if ranking["group"] == "holdback"]
        assert 0 < len(holdback_rankings) == len(rankings) - len(model_rankings) < 30
        assert {(ranking["model"], ranking["fallback"]) for ranking in model_rankings} == {(version, None)}
        assert measure_mrr(model_rankings, relevant_relations) > 0.8
        assert measure_mrr(holdback_rankings, relevant_relations) < 0.4

    click_on_preferred = partial(click_on_pattern, PREFERRED_RELATIONS)
    first_version = train_and_publish("first", click_on_preferred)
    assert run_until_last_decision(first_version, click_on_preferred) == ["start", "step", "complete"]
    assert_serves_all_but_holdback(first_version, PREFERRED_RELATIONS)
    earlier_ranking_count = len(stack.read_records("rankings"))

    # The users' preference changes, so a model that is trained on the latest clicks is better.
    click_on_alternative = partial(click_on_pattern, ALTERNATIVE_RELATIONS)
    successor_version = train_and_publish("successor", click_on_alternative)
    assert run_until_last_decision(successor_version, click_on_alternative) == ["start", "step", "complete"]
    assert_serves_all_but_holdback(successor_version, ALTERNATIVE_RELATIONS)

    # The first model's weights have become harmful. The gates would keep them out, so the start bypasses them.
    first_model = ModelArtifact.read(tmp_path / "first")
    harmful_card = replace(first_model.card, data={"name": "harmful"})
    harmful_model = ModelArtifact.with_checksums(harmful_card, first_model.onnx, first_model.holdout)
    harmful_version = publish_model(stack, harmful_model)
    publish_decision(stack, "harmful", "start", harmful_model, blend=1)
    assert run_until_last_decision(harmful_version, click_on_alternative) == ["start", "rollback"]
    assert "the blended arm is worse" in read_status(stack.settings, harmful_version).rollouts[0].reason
    assert_serves_all_but_holdback(successor_version, ALTERNATIVE_RELATIONS)

    later_rankings = [json.loads(record.value) for record in stack.read_records("rankings")[earlier_ranking_count:]]
    assert {ranking["incumbent"] for ranking in later_rankings} == {None, first_version, successor_version}
    static_groups = Counter(
        ranking["group"] for ranking in later_rankings if "model_score" not in ranking["related"][0]
    )
    assert static_groups.keys() == {"holdback"}


def test_coin_toss_feedback_promotes_nothing(stack):
    model = make_model_variant("pretrained")
    version = publish_model(stack, model)
    traffic = TrafficGenerator(stack, [f"agent{number}" for number in range(20)], Random(0))

    def is_in_shadow():
        traffic.run_sessions(1)
        return any(version.encode() in record.value for record in stack.read_records("shadow"))

    # Ratings can reach path memory before the shadow process scores their request. They must not inform its scores.
    wait_until("a shadow record of the model", is_in_shadow)
    shadow_record_count = len(stack.read_records("shadow"))
    for _ in range(60):
        traffic.run_sessions(1, rate_by_coin_toss)
    stack.wait_for_records("shadow", shadow_record_count + 60)
    wait_until_consumed(stack, "rankings", "shadow", "feedback")
    (failed_gate,) = (gate for gate in read_status(stack.settings, version).gates if not gate.passed)
    assert (failed_gate.name, failed_gate.waiting) == ("correlation", False)
    assert abs(failed_gate.value) < 0.15
    assert read_actions(stack, version) == []

    publish_decision(stack, "forced", "start", model, blend=0.5)
    for _ in range(10):
        traffic.run_sessions(25, rate_by_coin_toss)
    wait_until_consumed(stack, "rankings", "feedback")
    (status,) = read_status(stack.settings, version).rollouts
    first_step = status.steps[0]
    assert first_step.wins + first_step.losses >= stack.settings.rollout.min_sessions
    assert not any(test.decided for test in status.tests if test.name == "interleaving_gain")
    assert "step" not in read_actions(stack, version)
