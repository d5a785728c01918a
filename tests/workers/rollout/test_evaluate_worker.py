"""Evaluate workers and the rollout commands, with the records that rankers would publish as input."""

import json
import time
from contextlib import ExitStack
from functools import cache

import pytest
from msgspec.structs import replace

from pathrank.embedded.processes import find_free_port, is_listening, wait_until
from pathrank.rollout.control_topic import read_control_state
from pathrank.rollout.service import read_status, start_rollout, stop_rollouts, withdraw_model
from pathrank.storage.experiment_store import ExperimentStore, compute_digest
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.examples import rank_examples
from pathrank_models.evaluation.holdout import pack_holdout, unpack_holdout
from pathrank_models.evaluation.metrics import MULTI_HOP, measure_reciprocal_rank
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.errors import PathrankError
from tests.support.experiment_messages import (
    build_rated_request,
    build_shadow_record,
    send_messages,
    wait_until_consumed,
)
from tests.support.messages import make_event, make_request
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.servers import suspend_process
from tests.support.stack import open_stack, read_metric

pytestmark = pytest.mark.apache_kafka


@pytest.fixture(scope="module")
def stack(request, broker, tmp_path_factory):
    """One stack for all tests in this module, which are isolated by using their own models and agents."""
    settings = {
        "EVALUATE_LOOK_SECONDS": 0.1,
        "DASHBOARD_PORT": find_free_port(),
        "ROLLOUT_MIN_SESSIONS": 20,
        "ROLLOUT_MIN_BENCHMARK_REQUESTS": 3,
    }
    # The embedded broker does not reliably support two members in a consumer group.
    worker_count = 2 if request.config.getoption("--kafka") else 1
    with open_stack(broker, tmp_path_factory.mktemp("evaluate"), **settings) as stack:
        stack.start_workers(*["evaluate"] * worker_count)
        yield stack


@cache
def build_holdout(model_wins):
    """Return a holdout set of 5 requests on which the pretrained model beats static, or loses also on all hops."""
    model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    examples = unpack_holdout(model.holdout, ScoringConfig())
    static_rankings = rank_examples(examples, None)
    model_rankings = rank_examples(examples, model)
    selected = []
    for example, static_ranking, model_ranking in zip(examples, static_rankings, model_rankings, strict=True):
        static_value, _ = measure_reciprocal_rank(example, static_ranking, MULTI_HOP)
        model_value, _ = measure_reciprocal_rank(example, model_ranking, MULTI_HOP)
        overall_static, _ = measure_reciprocal_rank(example, static_ranking, range(1, MULTI_HOP.stop))
        overall_model, _ = measure_reciprocal_rank(example, model_ranking, range(1, MULTI_HOP.stop))
        is_loss = model_value < static_value and overall_model < 0.9 * overall_static
        if model_value > static_value if model_wins else is_loss:
            selected.append(example)
    return pack_holdout(selected[:5] if model_wins else selected[:1] * 5)


def publish_agent_model(stack, agent_id, model_wins=True):
    """Publish a copy of the pretrained model that is scoped to `agent_id`, and return its artifact and version."""
    pretrained = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    card = replace(pretrained.card, agents=[agent_id], first_feedback_at={agent_id: time.time() - 100})
    artifact = ModelArtifact.with_checksums(card, pretrained.onnx, build_holdout(model_wins))
    return artifact, publish_model(stack, artifact)


def build_sessions(agent_id, version, session_count, *, id_prefix="s", positive_node="c", **rollout_fields):
    """Return the messages of single-request sessions, which alternate between the arms if they are in a rollout."""
    interleaved = {"arm": "blended", "group": "interleaved", "order": "cab"}
    arms = [{"group": "control"}, interleaved] if rollout_fields else [{}]
    messages = []
    for number in range(session_count):
        ranking_fields = arms[number % len(arms)] | rollout_fields
        request_id = f"{id_prefix}{number}"
        messages += build_rated_request(agent_id, request_id, version, positive_node=positive_node, **ranking_fields)
    return messages


def read_decisions(stack, rollout_id):
    key_prefix = f"decision/{rollout_id}/".encode()
    return [json.loads(record.value) for record in stack.read_records("control") if record.key.startswith(key_prefix)]


def wait_for_decision(stack, rollout_id, action):
    def read_matching_decisions():
        return [decision for decision in read_decisions(stack, rollout_id) if decision["action"] == action]

    return wait_until(action, read_matching_decisions)[-1]


def wait_for_count(stack, table, counter_name, expected):
    def read_totals(profile_store):
        return ExperimentStore(profile_store.connection, stack.settings.evaluate).read_totals([table])

    wait_until(f"{expected} {counter_name}", lambda: stack.run_with_store(read_totals)[0][counter_name] == expected)


def find_agent_references(stack, agent_id):
    """Return the Redis keys and sorted set members that contain `agent_id` or its digest."""
    keys = list(stack.redis.scan_iter(count=10_000))
    sorted_set_keys = [key for key in keys if stack.redis.type(key) == b"zset"]
    members = [member for key in sorted_set_keys for member in stack.redis.zrange(key, 0, -1)]
    digest = compute_digest(agent_id)
    return [name for name in keys + members if agent_id.encode() in name or digest.encode() in name]


def test_start_requires_passing_gates_and_stop_requires_live_rollout(stack):
    _, version = publish_agent_model(stack, "ada")
    rejected = stack.run_command("rollout", "start", version, check=False)
    assert rejected.returncode == 1
    assert all(f"\n  {gate_name}: " in rejected.stderr for gate_name in ("constraints", "latency", "correlation"))
    assert not read_control_state(stack.settings).get_agent_rollout("ada")

    send_messages(stack, build_sessions("ada", version, 50))
    wait_for_count(stack, f"model:{version}", "sessions", expected=50)
    start_decision = start_rollout(stack.settings, version, None, allow_restart=False)
    assert (start_decision.blend, start_decision.agents) == (0.1, ["ada"])
    assert [gate["passed"] for gate in start_decision.evidence["gates"]] == [True] * 5
    for requested_version, agents, expected_error in [
        (version, None, "already in rollout"),
        (version, ["bob"], "does not serve the agent 'bob'"),
        ("unknown", None, "no model 'unknown' is published"),
    ]:
        with pytest.raises(PathrankError, match=expected_error):
            start_rollout(stack.settings, requested_version, agents, allow_restart=False)

    stop_rollouts(stack.settings, version, stop_all=False, reason="maintenance")
    (status,) = read_status(stack.settings, version).rollouts
    assert (status.state, status.blend, status.reason) == ("stopped", 0, "maintenance")
    with pytest.raises(PathrankError, match="no rollout"):
        stop_rollouts(stack.settings, start_decision.rollout, stop_all=False, reason="duplicate")


def test_withdrawal_stops_rollout_and_status_reports_reason(stack):
    artifact, version = publish_agent_model(stack, "barbara")
    publish_decision(stack, "withdrawn", "start", artifact, blend=0.1)
    assert [decision.rollout for decision in withdraw_model(stack.settings, version)] == ["withdrawn"]
    report = read_status(stack.settings, version)
    assert report.model is None
    assert report.rollouts[0].reason == "its model was withdrawn by the operator"


def test_start_error_names_model_that_displaces_it_in_shadow(stack):
    _, older_version = publish_agent_model(stack, "edsger")
    _, newer_version = publish_agent_model(stack, "edsger")
    with pytest.raises(PathrankError, match=f"{newer_version} runs in shadow instead"):
        start_rollout(stack.settings, older_version, None, allow_restart=False)
    assert read_status(stack.settings, newer_version).idle_reason is None


def test_status_lists_rollouts_blocked_by_stop(stack):
    artifact = make_model_variant("team", agents=["alan", "john"])
    version = publish_model(stack, artifact)
    publish_decision(stack, "wide", "start", artifact, blend=0.5)
    publish_decision(stack, "narrow", "start", artifact, blend=0.1, agents=["alan"])
    stop_rollouts(stack.settings, "narrow", stop_all=False, reason="maintenance")
    assert [status.blocked_rollouts for status in read_status(stack.settings, version).rollouts] == [["wide"], []]
    withdraw_model(stack.settings, version)


def test_live_model_gate_compares_candidate_with_incumbent(stack):
    incumbent, incumbent_version = publish_agent_model(stack, "grace")
    publish_decision(stack, "incumbent", "start", incumbent, blend=0.1)
    _, candidate_version = publish_agent_model(stack, "grace")
    gates = {gate.name: gate for gate in read_status(stack.settings, candidate_version).gates}
    assert incumbent_version in gates["live_model"].summary
    assert gates["live_model"].value == 0


def test_decisions_are_published_once_and_survive_redis_flush(stack):
    artifact, version = publish_agent_model(stack, "bob")
    publish_decision(stack, "once", "start", artifact, blend=0.1)
    first_step_messages = build_sessions("bob", version, 40, rollout="once", blend=0.1)
    send_messages(stack, first_step_messages * 2)
    step_evidence = wait_for_decision(stack, "once", "step")["evidence"]["step"]
    assert (step_evidence["control"]["rated_sessions"], step_evidence["wins"]) == (20, 20)

    stack.redis.flushall()
    regression = build_sessions("bob", version, 100, id_prefix="t", positive_node="a", rollout="once", blend=0.25)
    send_messages(stack, first_step_messages + regression)
    assert "the blended arm is worse" in wait_for_decision(stack, "once", "rollback")["reason"]

    # The rollback can precede the last of those sessions, which must not be counted after the next flush.
    wait_until_consumed(stack, "feedback", "shadow", "rankings")
    stack.redis.flushall()
    send_messages(stack, build_sessions("bob", version, 40, id_prefix="u", rollout="once", blend=0.25))
    wait_for_count(stack, "rollout:once", "0.25:static:n", expected=20)
    with pytest.raises(PathrankError, match="was rolled back"):
        start_rollout(stack.settings, version, None, allow_restart=False)
    decisions = [(decision["action"], decision["blend"]) for decision in read_decisions(stack, "once")]
    assert decisions == [("start", 0.1), ("step", 0.25), ("rollback", 0)]


def test_commands_use_thresholds_of_workers(stack):
    _, version = publish_agent_model(stack, "frances")
    wait_until("the workers' settings", lambda: read_control_state(stack.settings).worker_config)
    lenient_settings = stack.settings.model_copy(update={"rollout": RolloutConfig(min_shadow_requests=1)})
    with pytest.raises(PathrankError, match=r"in 50\+ requests"):
        start_rollout(lenient_settings, version, None, allow_restart=False)


def test_auto_start_completes_older_model_then_rolls_successor_back_to_it(broker, tmp_path):
    settings = {
        "EVALUATE_LOOK_SECONDS": 0.05,
        "DASHBOARD_PORT": 0,
        "ROLLOUT_AUTO_START": "true",
        "ROLLOUT_STEPS": "[0.1, 1]",
        "ROLLOUT_MIN_SESSIONS": 20,
        "ROLLOUT_MIN_BENCHMARK_REQUESTS": 3,
    }
    with open_stack(broker, tmp_path, **settings) as stack:

        def wait_for_rollout(version):
            send_messages(stack, build_sessions("ada", version, 50, id_prefix=version))
            return wait_until("a start", lambda: read_control_state(stack.settings).get_model_rollouts(version))[0].id

        def send_sessions(version, rollout_id, blend, **options):
            id_prefix = f"{rollout_id}/{blend}/"
            messages = build_sessions(
                "ada", version, 60, id_prefix=id_prefix, rollout=rollout_id, blend=blend, **options
            )
            send_messages(stack, messages)

        def read_roles():
            return [model["role"] for model in json.loads(stack.run_command("model", "list").stdout)]

        stack.start_workers("evaluate")
        _, first_version = publish_agent_model(stack, "ada")
        wait_until("a reservation", lambda: first_version in read_control_state(stack.settings).reservations)
        _, second_version = publish_agent_model(stack, "ada")
        assert read_control_state(stack.settings).find_displacing_model(second_version) == first_version

        first_id = wait_for_rollout(first_version)
        send_sessions(first_version, first_id, 0.1)
        wait_for_decision(stack, first_id, "step")
        send_sessions(first_version, first_id, 1)
        second_id = wait_for_rollout(second_version)
        report = read_status(stack.settings, None)
        assert [status.state for status in report.rollouts] == ["running", "completed"]
        assert report.incumbents == {second_id: [first_version]}
        assert read_roles() == ["candidate", "incumbent"]

        send_sessions(second_version, second_id, 0.1, positive_node="a")
        wait_for_decision(stack, second_id, "rollback")
        assert read_control_state(stack.settings).get_agent_rollout("ada").id == first_id
        assert [stop.rollout for stop in stop_rollouts(stack.settings, None, stop_all=False, reason="")] == [first_id]


def test_suppressed_constraint_rolls_back_despite_preceding_invalid_records(stack):
    def sum_metric(sample_prefix):
        return sum(read_metric(worker, sample_prefix) for worker in stack.workers)

    artifact, version = publish_agent_model(stack, "cy")
    publish_decision(stack, "suppressing", "start", artifact, blend=0.1)
    stack.send("shadow", b"{", None, build_shadow_record("cy", "0", version, model_order=["z"]))
    stack.send("feedback", b"[]")
    stack.send("shadow", build_shadow_record("cy", "1", version, suppressed_constraints=1))
    assert "suppressed a constraint" in wait_for_decision(stack, "suppressing", "rollback")["reason"]
    wait_until("3 unreadable records", lambda: sum_metric("pathrank_unreadable_records_total") == 3)
    # The record whose two orders differ is valid JSON of the right shape, on which evaluation itself fails.
    wait_until("1 exception", lambda: sum_metric('pathrank_evaluate_errors_total{cause="exception"') == 1)
    assert "KeyError" in "".join(worker.log_path.read_text() for worker in stack.workers)


def test_holdout_mrr_below_static_rolls_back(stack):
    artifact, _ = publish_agent_model(stack, "di", model_wins=False)
    publish_decision(stack, "regressed", "start", artifact, blend=0.1)
    assert "MRR on the holdout set regressed" in wait_for_decision(stack, "regressed", "rollback")["reason"]


def test_forget_withdraws_single_agent_model_and_leaves_only_marker(stack):
    artifact, version = publish_agent_model(stack, "dorothy")
    pooled_version = publish_model(stack, make_model_variant("pooled", first_feedback_at={"dorothy": 0.0}))
    publish_decision(stack, "forgotten", "start", artifact, blend=0.1)
    send_messages(stack, build_sessions("dorothy", version, 6, rollout="forgotten", blend=0.1))
    wait_for_count(stack, f"model:{version}", "sessions", expected=6)

    stack.send("events", b'{"agent_id": "dorothy", "type": " \\u0046ORGET"}')
    assert "withdrawn" in wait_for_decision(stack, "forgotten", "stop")["reason"]
    wait_until("the withdrawal", lambda: version not in read_control_state(stack.settings).models)
    (marker_key,) = find_agent_references(stack, "dorothy")
    assert stack.redis.hkeys(marker_key) == [b"#"]
    assert not stack.redis.keys(f"*{version}*")

    publish_model(stack, artifact)
    wait_until("a second withdrawal", lambda: version not in read_control_state(stack.settings).models)
    assert pooled_version in read_control_state(stack.settings).models


def test_request_ranked_after_forget_leaves_only_marker(stack):
    requests = [make_request("hedy"), make_request("alan")]
    stack.send("requests", *requests)
    stack.send("events", make_event("hedy", "forget", None))
    wait_until_consumed(stack, "events")
    backdated_request = make_request("hedy", timestamp=time.time() - 3600)
    stack.send("requests", backdated_request)

    (ranker,) = stack.start_workers("rank")
    assert all(stack.wait_for_response("shadow", request)["paths"] for request in [*requests, backdated_request])
    ranker.stop()
    stack.workers.remove(ranker)
    wait_until_consumed(stack, "rankings", "shadow")
    assert find_agent_references(stack, "alan")
    assert len(find_agent_references(stack, "hedy")) == 1


def test_forget_is_reapplied_after_redis_restores_older_snapshot(stack):
    send_messages(stack, build_sessions("edsger", "past", 3))
    wait_for_count(stack, "model:past", "sessions", expected=3)
    snapshot = {key: stack.redis.dump(key) for key in stack.redis.scan_iter(count=10_000)}
    stack.send("events", make_event("edsger", "forget", None))
    wait_until("the erasure", lambda: len(find_agent_references(stack, "edsger")) == 1)
    wait_until_consumed(stack, "events")

    transaction = stack.redis.pipeline().flushall()
    for key, value in snapshot.items():
        transaction.restore(key, 0, value)
    transaction.execute()
    wait_until("the second erasure", lambda: len(find_agent_references(stack, "edsger")) == 1)


def test_old_records_that_arrive_after_redis_is_emptied_are_erased(stack):
    old_messages = build_sessions("ida", "emptied", 3)
    stack.send("events", make_event("ida", "forget", None, timestamp=time.time() + 30))
    wait_until_consumed(stack, "events")

    # No ingest worker restores the marker, and the evaluate workers find the old records already waiting.
    with ExitStack() as suspensions:
        for worker in stack.workers:
            suspensions.enter_context(suspend_process(worker))
        stack.redis.flushall()
        send_messages(stack, old_messages)
    wait_until_consumed(stack, "feedback", "shadow", "rankings")
    wait_until("the erasure", lambda: len(find_agent_references(stack, "ida")) == 1)
    assert not stack.redis.keys("*emptied*")


def test_standby_worker_takes_over_dashboard_and_decisions(stack):
    active, standby = sorted(stack.workers, key=lambda worker: "dashboard at" not in worker.log_path.read_text())
    assert "is taken" in standby.log_path.read_text()
    assert active.stop(timeout_seconds=15) == 0
    wait_until("the dashboard", lambda: is_listening(stack.settings.dashboard.port))

    publish_decision(stack, "orphan", "start", make_model_variant("never published", agents=["fay"]), blend=0.1)
    assert "no longer published" in wait_for_decision(stack, "orphan", "stop")["reason"]
