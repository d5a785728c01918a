"""Reading rankings and every form of feedback, from the topics and from files."""

import msgspec
import pytest

from pathrank.training.history import read_topic_history
from pathrank.training.job import train_from_topics
from pathrank_models.profile.path_memory import PATH_COLUMN
from tests.support.click_traffic import START_TIMESTAMP, simulate_clicks
from tests.support.merge_scenarios import make_merge
from tests.support.messages import make_event, make_request


def convert_to_messages(traffic):
    """Return the requests, rankings and feedback of `traffic` as JSON objects."""
    return msgspec.to_builtins((traffic.requests, traffic.rankings, traffic.feedback))


def test_topics_are_joined_and_derived_feedback_is_skipped(stack, short_training):
    requests, rankings, feedback = convert_to_messages(simulate_clicks(request_count=200))
    first_rating, *other_ratings = feedback
    ids = {name: first_rating[name] for name in ("agent_id", "request_id", "timestamp")}
    item_id = first_rating["item_id"]
    derived = ids | {"path": ["root", "other"], "relations": ["mentions"], "rating": -1}
    stack.send("requests", *requests)
    stack.send("rankings", *rankings)
    stack.send("events", ids | {"type": "open", "item_id": item_id})
    stack.send("feedback", ids | {"shown": [item_id]}, *other_ratings)
    stack.send("feedback", derived, headers=[("pathrank.derived", b"1")])

    (rated,) = read_topic_history(stack.settings, agent_id=ids["agent_id"]).requests
    assert [item.id for item in rated.shown] == [item_id]
    assert rated.feedback[0].rating == 0.3
    assert all(label.rating > 0 for label in rated.feedback)
    assert train_from_topics(stack.settings, agent_id=None, max_requests=60).card.data["requests_with_display"] == 60


def test_evaluate_reads_a_rankings_file_within_a_window(run_cli, write_lines):
    requests, rankings, feedback = convert_to_messages(simulate_clicks(request_count=60))
    since = START_TIMESTAMP + 20
    options = "--requests", write_lines(*requests), "--feedback", write_lines(*feedback), "--since", since
    result = run_cli("evaluate", *options, "--rankings", write_lines(*rankings, {"agent_id": "ada"}), "--json")
    (report,) = result.records
    assert report["requests"] == len({rating["request_id"] for rating in feedback if rating["timestamp"] >= since})
    assert report["examination"][0] > 2 * report["examination"][9]
    assert "line 61: request_id: is required" in result.stderr

    output = run_cli("evaluate", *options, terminal=True).stdout
    assert "multi-hop gain is not measurable" in output
    assert "with ratings is not measurable" in output


def test_seen_items_and_mutes_of_a_merged_agent_are_read_from_the_topics(stack):
    def date_message(seconds, message):
        return message | {"timestamp": START_TIMESTAMP + seconds}

    merge = {"agent_id": "ada", "type": "merge", "source_id": "visitor"}
    stack.send("events", date_message(0, make_event("visitor", item_id="maven")), date_message(1, merge))
    # Only the state topic has a mute whose record the events topic has deleted.
    stack.send("state", date_message(0, {"agent_id": "ada", "type": "mute", "features": ["rust"]}))
    stack.send("requests", date_message(2, make_request("ada", request_id="r", exclude_seen=["save"])))
    stack.send("feedback", date_message(3, {"agent_id": "ada", "request_id": "r", "item_id": "gradle", "rating": 1}))

    (rated,) = read_topic_history(stack.settings, agent_id="ada").requests
    assert rated.request.exclude == ["cargo", "maven"]


def test_path_memory_of_one_agent_includes_the_ratings_of_its_merged_source(stack):
    for seconds, agent_id in enumerate(["visitor", "stranger", "ada"]):
        ids = {"agent_id": agent_id, "request_id": "r", "timestamp": START_TIMESTAMP + 10 * seconds}
        stack.send("requests", ids | {"roots": ["a"], "edges": [{"source": "a", "target": "b", "type": "uses"}]})
        stack.send("feedback", ids | {"item_id": "b", "rating": 1})
    stack.send("state", make_merge("visitor", "ada", START_TIMESTAMP + 15))

    history = read_topic_history(stack.settings, agent_id="ada")
    ((_, example),) = history.replay(stack.settings)
    assert example.scored.traversal.agent_id == "ada"
    assert example.path_memory[0, PATH_COLUMN, 0] == pytest.approx(1, abs=1e-3)
    assert [message.agent_id for message in history.feedback] == ["visitor", "ada"]
