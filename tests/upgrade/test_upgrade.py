"""The first release writes Redis state, control records and a model directory, and the current code opens them."""

import json
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from random import Random

import pytest

from pathrank.embedded.processes import wait_until
from tests.support.experiment_messages import wait_until_consumed
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.release import unpack_release
from tests.support.rollout_traffic import TrafficGenerator, build_session_request, rate_preferred_pattern
from tests.support.stack import open_stack, read_metric

pytestmark = pytest.mark.apache_kafka

# The first two agents have few enough interactions that reads add them up. The third has stored sums.
PROFILE_AGENTS = ["short", "forgotten", "long"]
# These agents send feedback, so they have path memory, and the rollout covers them.
ROLLOUT_AGENTS = ["ada", "bob"]
# The rollout covers this agent too. Its profile holds only the arm that the release assigned to its one session.
SESSION_AGENT = "cyd"
# The sizes of a profile without stored sums, and of one that takes several pages.
OTHER_EVENT_COUNTS = [0, 1000]
STARTED_AT = time.time()
NFC, NFD = "caf\u00e9", "cafe\u0301"


@dataclass
class Observation:
    """What one version reports through its commands and topics."""

    profiles: dict
    rankings: dict
    shadow_records: dict
    models: list
    gates: list
    rollouts: list
    offline_shadow_record: dict


def build_events(rng, now):
    events = [
        make_event("short", "save", "post", ["rust"], timestamp=now - 86_400),
        make_event("short", "dislike", "gradle", ["build"], timestamp=now - 60),
        make_event("forgotten", "dislike", "old", ["java"], timestamp=now - 600),
        make_event("forgotten", "forget", None, None, timestamp=now - 300),
        make_event("forgotten", "open", "new", ["rust"], timestamp=now - 60),
        make_event("long", "dislike", "cargo", ["spam"], timestamp=now - 60),
    ]
    for index in range(400):
        event_type = rng.choice(["open", "save", "share", "unsave"])
        features = {rng.choice(["rust", "java"]): 0.5, f"tag{index % 30}": 1}
        timestamp = now - rng.uniform(60, 100 * 86_400)
        events.append(make_event("long", event_type, f"item{index % 300}", features, timestamp=timestamp))
    return events


def build_unnormalized_events(agent_id, now, other_event_count):
    """Return events with ids and features in both Unicode forms, which the release stores as they are sent."""
    events = [
        make_event(agent_id, "dislike", NFD, ["spam"], timestamp=now - 60),
        make_event(agent_id, "save", f"post {NFD}", ["rust"], timestamp=now - 600),
        make_event(agent_id, "unsave", f"post {NFC}", [], timestamp=now - 300),
        make_event(agent_id, "open", "menu", {NFD: 0.25, NFC: 0.5, "caff": 1}, timestamp=now - 60),
    ]
    return events + [
        make_event(agent_id, "open", f"{NFD} {index}", [NFD, "rust"], timestamp=now - 60)
        for index in range(other_event_count)
    ]


def build_mute_ratio_events(agent_id, now):
    """Return events that leave "comedy" and "horror" below the mute threshold, and only "horror" over the ratio."""
    interactions = [("save", "comedy", 40), ("dislike", "comedy", 32), ("save", "horror", 1), ("dislike", "horror", 2)]
    return [
        make_event(agent_id, event_type, f"{event_type} {feature} {index}", [feature], timestamp=now - 60)
        for event_type, feature, count in interactions
        for index in range(count)
    ] + [make_event(agent_id, "open", index, ["news"], timestamp=now - 60) for index in range(20)]


def run_json_command(stack, *arguments):
    return json.loads(stack.run_command(*arguments).stdout)


def observe_system(stack, model_version, timestamp):
    """Query the running workers and the commands, with all decay evaluated at `timestamp`."""
    requests = [make_request(agent_id, timestamp=timestamp) for agent_id in PROFILE_AGENTS]
    requests += [build_session_request(Random(1), agent_id) | {"timestamp": timestamp} for agent_id in ROLLOUT_AGENTS]
    rankings = {}
    shadow_records = {}
    for request in requests:
        request |= {"request_id": uuid.uuid4().hex, "session_id": None}
        ranking = stack.rank(request)
        assert ranking["personalised"]
        rankings[request["agent_id"]] = {result["id"]: result["static_score"] for result in ranking["related"]}
        shadow_record = stack.wait_for_response("shadow", request, model=model_version)
        assert shadow_record["fallback"] is None
        shadow_records[request["agent_id"]] = {"/".join(path["path"]): path["score"] for path in shadow_record["paths"]}

    request_file = stack.directory / "request.json"
    request_file.write_text(json.dumps(requests[-1]))
    shadow_file = stack.directory / "shadow.jsonl"
    stack.run_command("rank", request_file, "--model", stack.directory / "model", "--shadow", shadow_file)
    status = run_json_command(stack, "rollout", "status")
    return Observation(
        profiles={name: run_json_command(stack, "profile", name, "--at", timestamp) for name in PROFILE_AGENTS},
        rankings=rankings,
        shadow_records=shadow_records,
        models=run_json_command(stack, "model", "list"),
        gates=status["gates"],
        rollouts=status["rollouts"],
        offline_shadow_record=json.loads(shadow_file.read_text()),
    )


def read_rollout(stack):
    (rollout,) = run_json_command(stack, "rollout", "status")["rollouts"]
    return rollout


def wait_for_rated_sessions(stack, expected_count):
    """Return the status of the rollout once its first step has `expected_count` rated sessions."""

    def read_if_counted():
        rollout = read_rollout(stack)
        first_step = rollout["steps"][0]
        return rollout if first_step["static_sessions"] + first_step["blended_sessions"] == expected_count else None

    return wait_until(f"{expected_count} rated sessions", read_if_counted)


def start_rollout_with_trained_model(stack, traffic):
    """Train a model on fresh feedback, publish it, pass the gates and start its rollout. Return its version."""
    traffic.run_sessions(140, rate_preferred_pattern)
    stack.run_command("train", "--pool", "--out", stack.directory / "model")
    version = stack.run_command("model", "publish", stack.directory / "model").stdout.strip()
    scope = [argument for agent_id in (*ROLLOUT_AGENTS, SESSION_AGENT) for argument in ("--agent", agent_id)]

    def try_to_start():
        traffic.run_sessions(30, rate_preferred_pattern)
        return stack.run_command("rollout", "start", *scope, check=False).returncode == 0

    wait_until("the gates to pass", try_to_start)
    wait_until("the rollout to reach the rank worker", lambda: traffic.run_sessions(1)[0]["rollout"])
    return version


@pytest.fixture(scope="module")
def upgraded(broker, tmp_path_factory):
    """A stack on the current code, with the observations from before and after its upgrade."""
    directory = tmp_path_factory.mktemp("upgrade")
    with open_stack(broker, directory, ROLLOUT_MAX_LATENCY_MS=2000, DASHBOARD_PORT=0) as stack:
        current_environment = stack.environment.copy()
        stack.environment["PYTHONPATH"] = unpack_release(directory / "release")
        locate_package = [sys.executable, "-c", "import pathrank; print(pathrank.__file__)"]
        assert str(directory) in subprocess.check_output(locate_package, env=stack.environment, text=True)

        release_workers = stack.start_workers("ingest", "rank", "evaluate")
        stack.send("events", *build_events(Random(0), time.time()))
        for other_event_count in OTHER_EVENT_COUNTS:
            agent_id = f"unicode{other_event_count}"
            stack.send("events", *build_unnormalized_events(agent_id, STARTED_AT, other_event_count))
        stack.send("events", *build_mute_ratio_events("mixed", STARTED_AT))
        traffic = TrafficGenerator(stack, ROLLOUT_AGENTS, Random(0))
        model_version = start_rollout_with_trained_model(stack, traffic)
        traffic.run_sessions(20, rate_preferred_pattern)
        stack.rank(make_request(SESSION_AGENT, session_id="session"))
        wait_for_rated_sessions(stack, 20)
        stack.wait_until_ingested()
        timestamp = time.time() + 600
        before = observe_system(stack, model_version, timestamp)
        assert NFD in run_json_command(stack, "profile", "unicode0")["weights"]
        assert "comedy" in run_json_command(stack, "profile", "mixed")["muted"]
        assert [worker.stop(30) for worker in release_workers] == [0, 0, 0]

        stack.environment = current_environment
        ingest_worker, _, _ = stack.start_workers("ingest", "rank", "evaluate")
        wait_until("complete profiles", lambda: stack.rank(make_request("short"))["personalised"])
        after = observe_system(stack, model_version, timestamp)
        # Equal results must come from the stored state, and not from reading the topics again.
        assert read_metric(ingest_worker, "pathrank_refills_total") == 0
        yield stack, before, after


@pytest.mark.parametrize("agent_id", PROFILE_AGENTS)
def test_profiles_and_rankings_are_unchanged(upgraded, agent_id):
    _, before, after = upgraded
    assert before.profiles[agent_id]["weights"]
    assert after.profiles[agent_id]["weights"] == pytest.approx(before.profiles[agent_id]["weights"], rel=1e-9)
    assert after.profiles[agent_id]["muted"] == before.profiles[agent_id]["muted"]
    assert after.rankings[agent_id] == pytest.approx(before.rankings[agent_id], rel=1e-9)


def test_dislikes_and_forget_markers_still_apply(upgraded):
    stack, _, after = upgraded
    assert "gradle" not in after.rankings["short"]
    assert "cargo" not in after.rankings["long"]
    stack.send("events", make_event("forgotten", "save", "older", ["java"], timestamp=time.time() - 86_400))
    stack.wait_until_ingested()
    assert list(stack.read_profile("forgotten").weights) == ["rust"]


@pytest.mark.parametrize("other_event_count", OTHER_EVENT_COUNTS)
def test_unnormalized_profile_equals_fresh_ingest(upgraded, other_event_count):
    stack, _, _ = upgraded
    agent_ids = [f"unicode{other_event_count}", f"fresh{other_event_count}"]
    stack.send("events", *build_unnormalized_events(agent_ids[1], STARTED_AT, other_event_count))
    stack.wait_until_ingested()
    timestamp = time.time()
    migrated, fresh = (run_json_command(stack, "profile", agent_id, "--at", timestamp) for agent_id in agent_ids)
    assert NFC in migrated["weights"]
    assert migrated["weights"] == pytest.approx(fresh["weights"], rel=1e-9)

    nodes = [{"id": item_id, "similarity": 0.5} for item_id in (NFC, "tea")]
    edges = [{"source": "app", "target": node["id"], "type": "uses"} for node in nodes]
    assert get_related_ids(stack.rank(make_request(agent_ids[0], nodes=nodes, edges=edges))) == ["tea"]


def test_mute_ratio_applies_to_stored_sums(upgraded):
    stack, _, _ = upgraded
    profile = run_json_command(stack, "profile", "mixed")
    assert profile["weights"]["comedy"] < profile["weights"]["horror"]
    assert list(profile["muted"]) == ["horror"]


@pytest.mark.parametrize("agent_id", ROLLOUT_AGENTS)
def test_published_model_and_path_memory_give_the_same_scores(upgraded, agent_id):
    _, before, after = upgraded
    assert after.shadow_records[agent_id] == pytest.approx(before.shadow_records[agent_id], rel=1e-5)


def test_model_directory_gives_the_same_scores(upgraded):
    _, before, after = upgraded
    scores = {"/".join(path["path"]): path["score"] for path in after.offline_shadow_record["paths"]}
    assert after.offline_shadow_record["paths"] == before.offline_shadow_record["paths"]
    # The offline run has no feedback, so a difference shows that the workers read path memory.
    assert scores != pytest.approx(after.shadow_records["bob"], rel=1e-3)


def test_forget_erases_stored_session_arms(upgraded):
    stack, _, _ = upgraded
    (profile_key,) = stack.redis.keys(f"*}}:{SESSION_AGENT}")
    assert sorted(field[:1] for field in stack.redis.hkeys(profile_key)) == [b"#", b"n", b"x"]
    assert stack.rank(make_request(SESSION_AGENT, session_id="session"))["personalised"]
    stack.send("events", make_event(SESSION_AGENT, "forget", None, None))
    stack.wait_until_ingested()
    assert stack.redis.hkeys(profile_key) == [b"#"]


def test_stored_holdout_set_and_shadow_evidence_pass_the_gates(upgraded):
    _, before, after = upgraded
    assert [(gate["name"], gate["passed"]) for gate in after.gates] == [(gate["name"], True) for gate in before.gates]
    gain_before, gain_after = (
        next(gate for gate in observation.gates if gate["name"] == "multi_hop_gain") for observation in (before, after)
    )
    assert not gain_after["stand_in"]
    assert gain_after["value"] == pytest.approx(gain_before["value"], rel=1e-6)


def test_running_rollout_keeps_its_counts_and_takes_a_further_step(upgraded):
    stack, before, after = upgraded
    (earlier_rollout,) = before.rollouts
    (rollout,) = after.rollouts
    assert [model | {"role": None} for model in after.models] == [model | {"role": None} for model in before.models]
    for field in ("id", "model", "agents", "state", "blend", "decisions"):
        assert rollout[field] == earlier_rollout[field]
    assert (rollout["state"], rollout["blend"]) == ("running", 0.1)
    for step, earlier_step in zip(rollout["steps"], earlier_rollout["steps"], strict=True):
        # The release did not interleave, so its sessions are neither wins nor losses.
        assert step | {"paired_gain": earlier_step["paired_gain"]} == earlier_step | {"wins": 0, "losses": 0}

    traffic = TrafficGenerator(stack, ROLLOUT_AGENTS, Random(2))
    rankings = []

    def is_next_step_served():
        rankings.extend(traffic.run_sessions(50, rate_preferred_pattern))
        wait_until_consumed(stack, "rankings", "feedback")
        return rankings[-1]["blend"] != 0.1

    wait_until("the next step", is_next_step_served, timeout_seconds=120)
    assert {(ranking["rollout"], ranking["group"]) for ranking in rankings} == {
        (rollout["id"], "control"),
        (rollout["id"], "interleaved"),
    }
    rollout = wait_for_rated_sessions(stack, 20 + sum(ranking["blend"] == 0.1 for ranking in rankings))
    decisions = [(decision["action"], decision["blend"]) for decision in rollout["decisions"]]
    assert decisions[:2] == [("start", 0.1), ("step", 0.25)]
