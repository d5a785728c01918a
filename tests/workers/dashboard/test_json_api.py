"""The dashboard's JSON API, on real workers."""

import math
import time

import pytest

from pathrank.experiments.agent_records import read_agent_records
from tests.support.dashboard_api import DashboardApi
from tests.support.experiment_messages import build_ranking, build_rated_request, send_messages
from tests.support.messages import make_event, make_request
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.servers import suspend_process
from tests.support.stack import open_stack

pytestmark = pytest.mark.apache_kafka


@pytest.fixture(scope="module")
def stack(broker, tmp_path_factory):
    with open_stack(broker, tmp_path_factory.mktemp("json_api"), AFFINITY_EVENT_WEIGHTS='{"click": 0.5}') as stack:
        yield stack


@pytest.fixture(scope="module")
def dashboard(stack):
    dashboard = DashboardApi(stack)
    stack.start_workers("ingest", "rank")
    dashboard.worker.wait_until_ready()
    stack.wait_until_ingested()
    return dashboard


def test_explanation_has_the_ranking_the_model_the_filters_and_every_form_of_feedback(stack, dashboard):
    stack.send(
        "events",
        {"agent_id": "ada", "type": "mute", "features": ["ads"]},
        make_event("ada", "dislike", "spam", features=[]),
        make_event("ada", "open", "old", features=[]),
    )
    stack.wait_until_ingested()
    request = make_request("ada", limit=2, exclude=["gradle"], exclude_seen=["open"], exclude_features=["draft"])
    extra_nodes = {"promo": ["ads"], "spam": [], "old": [], "memo": ["draft"]}
    request["nodes"] += [{"id": node_id, "features": features} for node_id, features in extra_nodes.items()]
    request["edges"] += [{"source": "app", "target": node_id, "type": "uses"} for node_id in extra_nodes]
    ranking = stack.rank(request)
    shadow = stack.wait_for_response("shadow", request)
    ids = {"agent_id": "ada", "request_id": request["request_id"]}
    stack.send(
        "feedback",
        ids | {"shown": ["cargo", "maven"]},
        ids | {"path": ["app", "maven"], "relations": ["uses"], "rating": -1},
        ids | {"item_id": "app", "rating": 1},
        ids | {"agent_id": "grace", "item_id": "cargo", "rating": -1},
    )
    stack.send("events", ids | {"type": "click", "item_id": "cargo"})
    derived_records = stack.wait_for_records("feedback", 5)[4:]
    assert len(derived_records) == 1

    explanation = dashboard.get_json("request", agent="ada", id=request["request_id"])
    results = explanation["ranking"]["related"]
    assert len(results) == 2
    assert all(served.items() <= result.items() for served, result in zip(ranking["related"], results, strict=True))
    assert explanation["ranking"]["stats"] == ranking["stats"]
    assert {result["id"]: (result["rating"], result["shown_rank"]) for result in results} == {
        "cargo": (0.5, 1),
        "maven": (-1, 2),
    }
    assert explanation["ranking"]["primaries"][0]["rating"] == 1
    assert sorted(message["form"] for message in explanation["feedback"]) == ["event", "item", "path", "shown"]
    assert explanation["models"][0]["order"] == shadow["model_order"]
    for result in results:
        (model,) = result["models"]
        assert model["rank"] == shadow["model_order"].index(result["id"]) + 1
        assert model["dominant_edge"] == {"index": 0, "source": "app", "relation": "uses", "target": result["id"]}
    assert explanation["request"]["controls"] == {
        name: request[name] for name in ("limit", "exclude", "exclude_seen", "exclude_features")
    }
    assert {node["id"]: (node["reason"], node["detail"]) for node in explanation["filtered"]["nodes"]} == {
        "gradle": ("exclude", None),
        "memo": ("exclude_features", None),
        "old": ("seen", None),
        "promo": ("muted", "ads"),
        "spam": ("disliked", None),
        "policy": ("below_limit", None),
    }
    assert (explanation["request"]["node_count"], explanation["request"]["edge_count"]) == (9, 8)
    assert explanation["incomplete_topics"] == []
    assert dashboard.get_json("request", agent="grace", id=request["request_id"])["ranking"] is None


def test_recent_requests_are_listed_newest_first_and_an_old_one_is_found(stack, dashboard):
    start_ms = int(1000 * time.time()) - 600_000
    for index in range(600):
        value = f'{{"agent_id": "busy", "request_id": "r{index}"}}'.encode()
        topic = stack.settings.kafka.topics["rankings"]
        stack.producer.send(topic, value, b"busy", timestamp_ms=start_ms + 1000 * index)
    stack.producer.flush()

    recent = dashboard.get_json("requests", agent="busy", limit=3)
    assert [request["request_id"] for request in recent["requests"]] == ["r599", "r598", "r597"]
    assert recent["search"]["since"] > start_ms / 1000
    assert not recent["search"]["is_complete"]
    for hint in ({}, {"at": start_ms / 1000 + 1}, {"at": 1}):
        explanation = dashboard.get_json("request", agent="busy", id="r1", **hint)
        assert explanation["ranking"]["at"] == start_ms / 1000 + 1
        assert explanation["request"] is None
    missing = dashboard.get_json("request", agent="busy", id="r600")
    assert missing["ranking"] is None
    assert missing["search"]["is_complete"]
    assert missing["search"]["records"] >= 600


@pytest.mark.parametrize("is_merged", [False, True])
def test_forgotten_agent_has_only_its_later_requests(stack, dashboard, is_merged):
    agent_id = f"forgotten-{is_merged}"
    forgotten_request = make_request(agent_id)
    stack.rank(forgotten_request)
    query = {"agent": agent_id, "id": forgotten_request["request_id"]}
    assert dashboard.get_json("request", **query)["ranking"]
    assert {record.topic for record in read_agent_records(stack.settings, agent_id, kinds=["rankings"])} == {"rankings"}

    if is_merged:
        stack.send("events", {"agent_id": "account", "type": "merge", "source_id": agent_id, "timestamp": time.time()})
    stack.send("events", make_event("account" if is_merged else agent_id, "forget", None, features=None))
    stack.wait_until_ingested()
    later_request = make_request(agent_id)
    stack.rank(later_request)

    explanation = dashboard.get_json("request", **query)
    assert not any(explanation[name] for name in ("ranking", "request", "filtered", "models", "feedback"))
    recent_requests = dashboard.get_json("requests", agent=agent_id)["requests"]
    assert [request["request_id"] for request in recent_requests] == [later_request["request_id"]]
    records = read_agent_records(stack.settings, agent_id, kinds=["events", "requests", "rankings"])
    assert [(record.topic, record.message["request_id"]) for record in records] == [
        ("requests", later_request["request_id"]),
        ("rankings", later_request["request_id"]),
    ]


def test_forget_applies_while_redis_lacks_it(stack, dashboard):
    request = make_request("erased")
    stack.rank(request)
    stack.send("events", make_event("erased", "forget", None, features=None))
    stack.wait_until_ingested()
    dashboard.wait_for_json("health", lambda health: not any(role["lag"] for role in health["roles"]))
    ingest = next(worker for worker in stack.workers if worker.role == "ingest")
    with suspend_process(ingest):
        connection_prefix = next(stack.redis.scan_iter("*:erased")).removesuffix(b":erased")
        stack.redis.delete(connection_prefix + b":erased")
        stack.redis.hdel(connection_prefix, "whole_at")
        assert dashboard.get_json("request", agent="erased", id=request["request_id"])["ranking"] is None
        assert dashboard.get_json("requests", agent="erased")["requests"] == []
    stack.wait_until_ingested()


def test_agent_has_paged_interests_and_both_kinds_of_mute(stack, dashboard):
    stack.send(
        "events",
        make_event("bob", features={f"Topic:{index}": 1 / index for index in range(1, 6)}),
        make_event("bob", "dislike", "ad", features=["ads"]),
        {"agent_id": "bob", "type": "mute", "features": ["crypto"]},
        {"agent_id": "bob", "type": "mute", "item_id": "post:1"},
    )
    stack.wait_until_ingested()
    agent = dashboard.get_json("agent", id="bob", limit=3, positive_offset=3)
    assert (agent["agent_id"], agent["positive"]["total"]) == ("bob", 5)
    assert [row["feature"] for row in agent["positive"]["items"]] == ["Topic:4", "Topic:5"]
    assert [row["feature"] for row in agent["negative"]["items"]] == ["ads"]
    assert [(row["feature"], row["source"], row["is_item"]) for row in agent["muted_features"]["items"]] == [
        ("post:1", "explicit", True),
        ("crypto", "explicit", False),
        ("ads", "inferred", False),
    ]
    matches = dashboard.get_json("agent", id="bob", search="topic:2")
    assert [matches[name]["total"] for name in ("positive", "negative", "muted_features")] == [1, 0, 0]
    padded = dashboard.get_json("agent", id=" bob ")
    assert (padded["agent_id"], padded["is_known"], padded["suggestion"]) == (" bob ", False, "bob")
    assert dashboard.get_json("agent", id="nobody ")["suggestion"] is None
    assert dashboard.send_request("agent", id="bob", limit=0) == (400, {"error": "limit expected `int` >= 1"})
    assert dashboard.send_request("request", agent="bob") == (400, {"error": "id is required"})


def test_health_counts_dead_letters_by_reason(stack, dashboard):
    assert dashboard.wait_for_json("health", lambda health: health["status"] == "ok")["causes"] == []
    stack.send("events", *(make_event("ada", f"secret-{index}") for index in range(600)))
    health = dashboard.wait_for_json("health", lambda health: health["dead_letters"]["total"] == 600)
    assert health["dead_letters"]["reasons"] == [{"topic": "events", "reason": "type: unknown value", "count": 600}]
    assert (health["status"], [cause["code"] for cause in health["causes"]]) == ("degraded", ["dead_letters"])


def test_learning_loop_has_intervals_and_keeps_a_rollback(stack, dashboard):
    rolled_back, incumbent, candidate = map(make_model_variant, ("rolled back", "incumbent", "candidate"))
    publish_decision(stack, "first", "start", rolled_back, 0.1)
    publish_decision(stack, "first", "rollback", rolled_back, 0)
    publish_model(stack, incumbent)
    publish_decision(stack, "second", "start", incumbent, 1)
    publish_decision(stack, "second", "complete", incumbent, 1)
    publish_model(stack, candidate)
    version = incumbent.card.version
    rollout_fields = {"rollout": "second", "blend": 1}
    messages = []
    for index in range(40):
        messages += build_rated_request("eve", f"m{index}", version, positive_node="a", group="model", **rollout_fields)
        messages.append(("rankings", build_ranking("eve", f"h{index}", group="holdback", **rollout_fields)))
    send_messages(stack, messages)

    def has_all_sessions(learning):
        total = learning["holdback"] and learning["holdback"]["total"]
        return total and total["reward_gain"]["sample_size"] == 40 and total["treatment_reward"] == 1

    learning = dashboard.wait_for_json("learning", has_all_sessions)
    gain = learning["holdback"]["total"]["reward_gain"]
    assert (gain["value"], gain["conclusion"]) == (1, "better")
    assert learning["holdback"]["points"][-1][1] == learning["holdback"]["total"]
    assert learning["incumbent"]["version"] == version
    assert (learning["candidate"]["version"], learning["candidate"]["stage"]) == (candidate.card.version, "shadow")
    assert [(rollout["id"], rollout["state"]) for rollout in learning["rollouts"]] == [
        ("second", "completed"),
        ("first", "rolled back"),
    ]
    assert dashboard.get_json("overview", model=rolled_back.card.version)["model"]["rollout"]["state"] == "rolled back"

    hour_ago = time.time() - 3600
    for kind, message in build_rated_request("eve", "old", version):
        stack.send(kind, message, timestamp_ms=int(1000 * hour_ago))

    def count_ratings(overview):
        return sum(summary["ratings"] for summary in overview["model"]["hops"].values())

    dashboard.wait_for_json("overview", lambda overview: count_ratings(overview) == 82, model=version, range="24h")
    quarter_hour = dashboard.get_json("overview", model=version, range="15m")
    assert count_ratings(quarter_hour) == 80
    mrr_gain = quarter_hour["model"]["total"]["mrr_gain"]
    assert math.isclose(mrr_gain["value"], 1 / 3 - 1, abs_tol=1e-5)
    assert (mrr_gain["sample_size"], mrr_gain["conclusion"]) == (40, "worse")
