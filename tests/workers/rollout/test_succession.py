"""Completion, succession and the selection of models for `auto_start`, as a fold of the control topic."""

from random import Random

import msgspec
import pytest

from pathrank.rollout.auto_start import select_next_models
from pathrank.rollout.control_state import ControlState, build_published_record
from pathrank_models.rollout.config import RolloutConfig
from pathrank_schemas.control import (
    Decision,
    ShadowReservation,
    WorkerSettings,
    build_decision_key_prefix,
    build_record_key,
    build_reservation_key,
)
from tests.support.models import make_model_variant


def parse_decisions(text):
    """Return the decisions in `text`, such as "a:start a:complete b@ada:start". A rollout's model has its name."""
    decisions = []
    for timestamp, token in enumerate(text.split()):
        name, action = token.split(":")
        model, _, agent_id = name.partition("@")
        blend = {"start": 0.1, "complete": 1.0}.get(action, 0.0)
        decisions.append(Decision(name, action, timestamp, model, [agent_id] if agent_id else None, blend, "test"))
    return decisions


def apply_records(state, *records):
    for record in records:
        state.apply_record(build_record_key(record), msgspec.json.encode(record))
    return state


def describe_serving(records):
    """Return the model that serves `ada`, whether its rollout is complete, and its incumbent."""
    rollout = apply_records(ControlState(), *records).get_agent_rollout_state("ada")
    return rollout and (rollout.model, rollout.is_complete, rollout.incumbent and rollout.incumbent.version)


def publish_models(state, *names):
    records = [build_published_record(make_model_variant(name, agents=None), published_at=0) for name in names]
    apply_records(state, *records)
    return [record.version for record in records]


@pytest.mark.parametrize(
    ("later_decisions", "expected"),
    [
        ("", ("a", True, None)),
        ("b:start", ("b", False, "a")),
        ("b@ada:start", ("b", False, "a")),
        ("b:start c:start", ("c", False, "a")),
        ("b:start c@ada:start", ("c", False, "a")),
        ("b:start b:rollback", ("a", True, None)),
        ("b:start b:stop b:complete", ("a", True, None)),
        ("b:start b:complete", ("b", True, None)),
        ("b:start b:complete c:start c:rollback", ("b", True, None)),
        ("b:start c:start b:complete", ("c", False, "b")),
        ("b:start a:stop", ("b", False, None)),
        ("b:start a:stop b:rollback", None),
        ("b:start b:complete b:rollback", None),
    ],
)
def test_succession_of_completed_rollout(later_decisions, expected):
    assert describe_serving(parse_decisions(f"a:start a:complete {later_decisions}")) == expected


def test_duplicates_and_compaction_do_not_change_succession():
    rng = Random(0)
    for _ in range(300):
        tokens = ["0:start"]
        for number in range(1, 8):
            started_name = rng.choice(tokens).split(":")[0]
            action = rng.choice(["start", "complete", "complete", "stop", "rollback"])
            tokens.append(f"{number if action == 'start' else started_name}:{action}")
        original = parse_decisions(" ".join(tokens))
        log = original + [decision for decision in rng.sample(original, 4) if decision.action != "start"]
        compacted_log = [decision for index, decision in enumerate(log) if decision not in log[index + 1 :]]
        assert describe_serving(original) == describe_serving(log) == describe_serving(compacted_log), tokens


def test_undecodable_completion_does_not_end_rollout():
    start, completion = parse_decisions("a:start a:complete")
    state = apply_records(ControlState(), start)
    state.apply_record(build_record_key(completion), b"{}")
    assert state.get_agent_rollout("ada")
    state.apply_record(build_decision_key_prefix("a") + b"unknown", b"{}")
    assert not apply_records(state, completion).get_agent_rollout("ada")


def test_worker_settings_of_another_version_are_read():
    state = apply_records(ControlState(), WorkerSettings({"steps": [0.1, 1], "unknown": 1}))
    assert state.worker_config == RolloutConfig(steps=(0.1, 1))


def test_reserved_model_stays_in_shadow_until_released():
    state = ControlState()
    older, newer = publish_models(state, "older", "newer")
    apply_records(state, ShadowReservation(older, reserved_at=0))
    assert (state.find_displacing_model(newer), select_next_models(state)) == (older, {older: True})
    state.apply_record(build_reservation_key(older), None)
    assert (state.find_displacing_model(older), select_next_models(state)) == (newer, {newer: False})


@pytest.mark.parametrize("last_action", ["complete", "stop", "rollback"])
def test_auto_start_waits_for_running_rollout_and_never_repeats_one(last_action):
    state = ControlState()
    _, started = publish_models(state, "skipped", "started")
    start, end = parse_decisions(f"{started}:start {started}:{last_action}")
    assert select_next_models(apply_records(state, start, end)) == {}

    running, waiting = publish_models(state, "running", "waiting")
    start, end = parse_decisions(f"{running}:start {running}:{last_action}")
    assert select_next_models(apply_records(state, start)) == {}
    assert select_next_models(apply_records(state, end)) == {waiting: False}
