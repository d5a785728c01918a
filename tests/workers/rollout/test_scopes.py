"""Which rollout and which shadow model an agent gets when scopes overlap."""

from random import Random

import msgspec
import pytest

from pathrank.rollout.control_state import ControlState, build_published_record
from pathrank_schemas.control import Decision, build_record_key
from tests.support.models import make_model_variant


@pytest.fixture
def state():
    return ControlState()


def build_decision(rollout_id, action, *, model="m", agents=None, timestamp=0.0):
    blend = 0.1 if action == "start" else 0
    return Decision(rollout_id, action, timestamp=timestamp, model=model, agents=agents, blend=blend, reason="test")


def apply_record(state, record):
    state.apply_record(build_record_key(record), msgspec.json.encode(record))


def apply_decision(state, rollout_id, action, **fields):
    apply_record(state, build_decision(rollout_id, action, **fields))


def build_state(records):
    state = ControlState()
    for record in records:
        apply_record(state, record)
    return state


def get_serving_rollout_ids(state, *agent_ids):
    return [rollout and rollout.id for rollout in map(state.get_agent_rollout, agent_ids)]


def generate_decision_log(rng):
    """Return 8 random decisions: starts, stops, rollbacks, and duplicates of the latter two from producer retries."""
    scopes = [None, ["ada"], ["ada", "bob"], ["ada", "cy"]]
    latest_by_rollout = {}
    log = []
    for timestamp in range(8):
        if not latest_by_rollout or rng.random() < 0.5:
            model = rng.choice("mn")
            record = build_decision(
                str(timestamp), "start", model=model, agents=rng.choice(scopes), timestamp=timestamp
            )
        else:
            record = rng.choice(list(latest_by_rollout.values()))
            is_retry = record.action != "start" and rng.random() >= 0.5
            if not is_retry:
                action = rng.choice(["stop", "rollback"])
                record = build_decision(
                    record.rollout, action, model=record.model, agents=record.agents, timestamp=timestamp
                )
        latest_by_rollout[record.rollout] = record
        log.append(record)
    return log


@pytest.mark.parametrize("terminal_action", ["stop", "rollback"])
@pytest.mark.parametrize("agents", [["ada"], ["ada", "cy"]])
def test_agents_of_ended_rollout_do_not_fall_back_to_same_model(state, terminal_action, agents):
    apply_decision(state, "shared", "start")
    apply_decision(state, "narrow", "start", agents=agents)
    assert get_serving_rollout_ids(state, "ada", "bob") == ["narrow", "shared"]
    apply_decision(state, "narrow", terminal_action)
    assert get_serving_rollout_ids(state, "ada", "bob") == [None, "shared"]
    apply_decision(state, "later", "start")
    assert get_serving_rollout_ids(state, "ada", "bob") == ["later", "later"]


def test_agents_of_ended_rollout_fall_back_to_other_model(state):
    apply_decision(state, "shared", "start", model="other")
    apply_decision(state, "team", "start", agents=["ada", "bob"])
    apply_decision(state, "single", "start", agents=["ada"])
    apply_decision(state, "single", "rollback")
    assert get_serving_rollout_ids(state, "ada", "bob") == ["shared", "team"]


def test_ended_rollout_does_not_block_rollout_with_higher_precedence(state):
    apply_decision(state, "older", "start", agents=["ada", "bob"])
    apply_decision(state, "newer", "start", agents=["ada", "cy"])
    apply_decision(state, "older", "stop")
    assert get_serving_rollout_ids(state, "ada", "bob") == ["newer", None]


def test_late_duplicate_rollback_does_not_block_newer_rollout(state):
    apply_decision(state, "single", "start", agents=["ada"])
    apply_decision(state, "single", "rollback", agents=["ada"], timestamp=1)
    apply_decision(state, "restarted", "start", timestamp=2)
    apply_decision(state, "single", "rollback", agents=["ada"], timestamp=3)
    assert get_serving_rollout_ids(state, "ada") == ["restarted"]
    assert [decision.timestamp for decision in state.rollouts["single"].decisions] == [0, 1]


def test_rollback_of_replaced_rollout_is_recorded(state):
    apply_decision(state, "regressed", "start")
    apply_decision(state, "replacement", "start", model="other")
    apply_decision(state, "regressed", "rollback")
    assert state.rollouts["regressed"].decisions[-1].action == "rollback"
    assert get_serving_rollout_ids(state, "ada") == ["replacement"]


def test_compacted_log_gives_same_state_as_full_log():
    rng = Random(0)
    agent_ids = ("ada", "bob", "cy", "di")
    for _ in range(500):
        log = generate_decision_log(rng)
        keys = [build_record_key(record) for record in log]
        compacted_log = [record for index, record in enumerate(log) if keys[index] not in keys[index + 1 :]]
        expected = build_state(log)
        actual = build_state(compacted_log)
        assert get_serving_rollout_ids(actual, *agent_ids) == get_serving_rollout_ids(expected, *agent_ids), log
        for record in log:
            assert actual.rollouts[record.rollout].decisions == expected.rollouts[record.rollout].decisions, log


def test_model_is_displaced_only_if_it_runs_for_no_agent(state):
    scopes = {"old": None, "new": None, "team": ["ada", "bob"], "old single": ["ada"], "new single": ["ada"]}
    versions = {}
    for name, agents in scopes.items():
        record = build_published_record(make_model_variant(name, agents=agents), published_at=0)
        apply_record(state, record)
        versions[name] = record.version
    displacing_versions = [state.find_displacing_model(versions[name]) for name in scopes]
    assert displacing_versions == [versions["new"], None, None, versions["new single"], None]
    apply_decision(state, "live", "start", model=versions["old"])
    assert state.find_displacing_model(versions["old"]) is None
