"""Every form of feedback reaches path memory, the experiment counters and training once, on real workers."""

import json
import time

import numpy as np
import pytest

from pathrank.decoders import is_derived_feedback
from pathrank.experiments import counters
from pathrank.storage.experiment_store import ExperimentStore
from pathrank.storage.profile_store import PathMemoryQuery
from pathrank.training.history import read_topic_history
from pathrank_models.profile.path_memory import compute_feedback_keys
from tests.support.experiment_messages import build_feedback, build_ranking, wait_until_consumed
from tests.support.messages import make_event
from tests.support.stack import open_stack

EXPECTED_RATINGS = {"a": 0.3, "b": -0.5, "c": 1}
EDGES = [
    {"source": "app", "target": "via", "type": "uses"},
    *({"source": "via", "target": node_id, "type": f"to_{node_id}"} for node_id in EXPECTED_RATINGS),
]


@pytest.fixture(scope="module")
def stack(broker, tmp_path_factory):
    with open_stack(broker, tmp_path_factory.mktemp("feedback_forms"), DASHBOARD_PORT=0) as stack:
        stack.start_workers("ingest", "evaluate")
        yield stack


def build_messages(agent_id):
    """Return the messages of one interleaved request by topic kind. Its feedback resolves to EXPECTED_RATINGS."""
    now = time.time()
    ids = {"agent_id": agent_id, "request_id": "r", "timestamp": now}
    rollout_fields = {"rollout": agent_id, "blend": 0.1, "arm": "blended", "group": "interleaved"}
    return {
        "requests": [ids | {"roots": ["app"], "edges": EDGES}],
        "rankings": [build_ranking(agent_id, request_id, **rollout_fields) for request_id in ("r", "unrated")],
        "events": [
            ids | {"type": "open", "item_id": "a"},
            ids | {"type": "dislike", "item_id": "a"},
            ids | {"type": "undislike", "item_id": "a"},
            ids | {"type": "save", "item_id": "b", "features": ["rust"]},
            ids | {"type": "open", "item_id": "c"},
        ],
        "feedback": [
            ids | {"item_id": "b", "rating": -0.5, "timestamp": now - 1},
            build_feedback(agent_id, "r", "c", timestamp=now),
            ids | {"shown": ["c", "a", "b"]},
        ],
    }


def send_in_order(stack, messages, kinds):
    """Send each topic's messages twice, and wait until they and their derived feedback are processed."""
    for kind in kinds:
        stack.send(kind, *messages[kind] * 2)
        if kind != "requests":
            wait_until_consumed(stack, kind)
    wait_until_consumed(stack, "feedback")
    stack.wait_until_ingested()


def read_path_memory(stack, agent_id):
    """Return the net rating of the served path to each node."""
    path_keys = [
        compute_feedback_keys(["app", "via", node_id], ["uses", f"to_{node_id}"])[0] for node_id in EXPECTED_RATINGS
    ]
    keys = np.frombuffer("".join(path_keys).encode(), "<u8")
    query = PathMemoryQuery(agent_id, keys, time.time())
    (sums,) = stack.run_with_store(lambda store: store.read_path_memories([query], time.time()))
    positive, negative = sums.T
    return pytest.approx(dict(zip(EXPECTED_RATINGS, positive - negative, strict=True)), abs=1e-3)


def read_rollout_counts(stack, rollout_id):
    def read_totals(store):
        table = counters.ROLLOUT_TABLE_PREFIX + rollout_id
        return ExperimentStore(store.connection, stack.settings.evaluate).read_totals([table])

    (counts,) = stack.run_with_store(read_totals)
    return counts


@pytest.mark.parametrize("kinds", [("rankings", "events", "feedback"), ("feedback", "events", "rankings")])
def test_each_form_counts_once_despite_order_and_redelivery(stack, kinds):
    agent_id = f"{kinds[0]} first"
    send_in_order(stack, build_messages(agent_id), ["requests", *kinds])

    assert read_path_memory(stack, agent_id) == EXPECTED_RATINGS
    assert list(stack.read_profile(agent_id).weights) == ["rust"]
    assert not any(stack.get_end_offsets("dead-letters").values())

    arms = counters.decode_arm_statistics(read_rollout_counts(stack, agent_id), "0.1")
    assert (arms.treatment.rewards.count, arms.treatment.rated_sessions, arms.wins) == (2, 1, 1)
    # The reciprocal rank is 1, because the display report puts `c` first.
    assert arms.treatment.rewards.total == pytest.approx(1)

    (rated,) = read_topic_history(stack.settings, agent_id=agent_id).requests
    assert sorted((label.path[-1], label.rating) for label in rated.feedback) == sorted(EXPECTED_RATINGS.items())
    assert [item.id for item in rated.shown] == ["c", "a", "b"]


def test_reversal_withdraws_derived_rating_and_tail_omits_it(stack, run_cli):
    event = make_event("eve", "save", "a", request_id="r")
    messages = {"rankings": [build_ranking("eve", "r")], "events": [event]}
    send_in_order(stack, messages, messages)
    assert read_path_memory(stack, "eve") == {"a": 1, "b": 0, "c": 0}

    arguments = ("tail", "feedback", "--to-end", "--agent", "eve")
    assert run_cli(*arguments, stack=stack).records == []
    assert run_cli(*arguments, "--derived", stack=stack).records[0]["path"] == ["app", "via", "a"]

    send_in_order(stack, {"events": [event | {"type": "unsave"}]}, ["events"])
    assert read_path_memory(stack, "eve") == {"a": 0, "b": 0, "c": 0}


def test_state_rebuild_restores_path_memory_except_for_forgotten_agent(stack):
    retained_messages, forgotten_messages = build_messages("retained"), build_messages("forgotten")
    messages = {kind: retained_messages[kind] + forgotten_messages[kind] for kind in retained_messages}
    send_in_order(stack, messages, messages)
    assert read_path_memory(stack, "forgotten") == EXPECTED_RATINGS
    derived_records = [record for record in stack.read_records("feedback") if is_derived_feedback(record.headers)]
    assert all(record.key.decode() == json.loads(record.value)["agent_id"] for record in derived_records)

    def assert_only_retained_agent_has_state():
        assert read_path_memory(stack, "retained") == EXPECTED_RATINGS
        assert read_path_memory(stack, "forgotten") == dict.fromkeys(EXPECTED_RATINGS, 0)

    # The event has the timestamp of the agent's latest signals, which is the earliest that covers them.
    forgotten_at = forgotten_messages["events"][0]["timestamp"]
    send_in_order(stack, {"events": [make_event("forgotten", "forget", None, timestamp=forgotten_at)]}, ["events"])
    assert_only_retained_agent_has_state()
    assert counters.decode_arm_statistics(read_rollout_counts(stack, "forgotten"), "0.1").wins == 0
    assert read_topic_history(stack.settings, agent_id="forgotten").feedback == []

    stack.redis.flushall()
    stack.wait_until_ingested()
    assert_only_retained_agent_has_state()

    # The rebuilt rows lack the explicit ratings, so the redelivered rankings are joined with the events alone.
    send_in_order(stack, messages, ["events", "rankings"])
    assert_only_retained_agent_has_state()
