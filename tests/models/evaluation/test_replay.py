"""Replaying past traffic without leaking later feedback into a request."""

import numpy as np
import pytest

from pathrank_models.evaluation.examination import NO_POSITION
from pathrank_models.evaluation.replay import History
from pathrank_models.profile.path_memory import PATH_COLUMN
from pathrank_schemas.decoding import ValidatedEvent, ValidatedFeedback
from pathrank_schemas.feedback import EXPLICIT_SOURCE, DisplayReport, ItemSignal
from pathrank_schemas.inbound import Edge, Request
from pathrank_schemas.outbound import Parts, Ranking, Result
from tests.support.training_traffic import SCORING_CONFIG

FORGET_EVENTS = [ValidatedEvent("ada", "forget", "", 15, [], None)]


def build_request(request_id, timestamp, agent_id="ada", **fields):
    return Request(request_id, agent_id, timestamp=timestamp, roots=["a"], edges=[Edge("a", "b", "uses")], **fields)


def build_feedback(request_id, timestamp, rating=1.0, agent_id="ada"):
    return ValidatedFeedback(agent_id, request_id, ["a", "b"], ["uses"], rating, timestamp)


def replay_examples(history):
    return [example for _, example in history.replay(SCORING_CONFIG)]


def replay_positive_sums(requests, feedback, events=()):
    """Return, by request id, the sum of positive ratings that path memory holds for the request's only path."""
    positive_sums = {}
    for example in replay_examples(History.from_messages(requests, feedback, events)):
        positive_sum = 0 if example.path_memory is None else example.path_memory[0, PATH_COLUMN, 0]
        positive_sums[example.scored.traversal.request_id] = round(positive_sum, 3)
    return positive_sums


def test_path_memory_contains_only_earlier_feedback():
    requests = [build_request("third", 30), build_request("first", 10), build_request("second", 20)]
    feedback = [
        build_feedback("first", 25),
        build_feedback("second", 21),
        build_feedback("third", 31),
        build_feedback("second", 21),
    ]
    assert replay_positive_sums(requests, feedback) == {"first": 0, "second": 0, "third": 2}


@pytest.mark.parametrize("requested_at", [None, 10, 99])
def test_path_memory_excludes_own_rating_for_any_request_timestamp(requested_at):
    assert replay_positive_sums([build_request("r", requested_at)], [build_feedback("r", 10)]) == {"r": 0}


def test_path_memory_and_request_ids_are_scoped_to_agent():
    requests = [build_request("r", 10), build_request("r", 20, "bob")]
    feedback = [build_feedback("r", 11), build_feedback("r", 21, rating=-1.0, agent_id="bob")]
    examples = replay_examples(History.from_messages(requests, feedback))
    assert [(example.path_memory, example.ratings[0]) for example in examples] == [(None, 1), (None, -1)]


def test_forgotten_requests_and_feedback_are_excluded():
    requests = [build_request("old", 10), build_request("rated after forget", 14), build_request("new", 20)]
    feedback = [build_feedback("old", 11), build_feedback("rated after forget", 30), build_feedback("new", 21)]
    assert replay_positive_sums(requests, feedback, FORGET_EVENTS) == {"new": 0}
    assert History.from_messages(requests, feedback, FORGET_EVENTS).get_first_feedback_times() == {"ada": 21}


def test_request_id_can_be_reused_after_forget():
    requests = [build_request("r", 10), build_request("r", 20)]
    feedback = [build_feedback("r", 11), build_feedback("r", 21)]
    assert replay_positive_sums(requests, feedback, FORGET_EVENTS) == {"r": 0}


def test_latest_rating_wins_and_lowest_breaks_ties():
    feedback = [build_feedback("r", 12, 0.2), build_feedback("r", 12, 0.7), build_feedback("r", 11, -1.0)]
    (example,) = replay_examples(History.from_messages([build_request("r", 10)], feedback))
    assert np.array_equal(example.ratings, [0.2])


def test_invalid_requests_are_skipped_and_reported():
    requests = [
        build_request("invalid timestamp", "yesterday"),
        build_request("invalid path", 10, paths=[[5]]),
        build_request("valid", 10),
    ]
    history = History.from_messages(requests, [build_feedback(request.request_id, 11) for request in requests])
    assert len(replay_examples(history)) == 1
    assert [error.field for error in history.rejected.values()] == ["timestamp", "paths[0]"]


def build_ranking_of_paths(request_id, *paths):
    parts = Parts(None, 1, 1, 1, 1, 1, 1)
    related = [Result(path[-1], list(path), ["uses"] * (len(path) - 1), 0.5, 0.5, parts) for path in paths]
    return Ranking(request_id, "ada", related=related)


def build_event(event_type, timestamp, request_id="first"):
    return ValidatedEvent("ada", event_type, "b", timestamp, [], None, request_id=request_id)


def test_all_forms_of_feedback_on_a_result_count_once():
    requests = [build_request("first", 10), build_request("second", 20)]
    signal = ItemSignal("ada", "first", "b", EXPLICIT_SOURCE, 0.5, 12)
    feedback = [signal, signal, build_feedback("first", 11, 0.5), build_feedback("second", 21)]
    events = [build_event("open", 11), build_event("save", 13)]
    history = History.from_messages(requests, feedback, events, [build_ranking_of_paths("first", "ab")] * 2)
    first, second = replay_examples(history)
    assert [label.rating for label in first.feedback] == [0.5]
    assert second.path_memory[0, PATH_COLUMN, 0] == pytest.approx(0.5, abs=1e-3)


def test_reversal_withdraws_a_label_and_later_path_memory():
    requests = [build_request("first", 10), build_request("second", 20), build_request("third", 40)]
    feedback = [build_feedback("second", 50), build_feedback("third", 50)]
    events = [build_event("unsave", 30), build_event("save", 11)]
    assert replay_positive_sums(requests, feedback, events) == {"second": 1, "third": 0}


def test_rating_by_id_labels_the_served_path_and_the_latest_report_sets_positions():
    edges = [Edge(source, target, "uses") for source, target in ("ab", "ac", "cb", "ad")]
    request = Request("r", "ada", timestamp=10, roots=["a"], edges=edges, paths=[[0], [1], [1, 2], [3]])
    feedback = [
        DisplayReport("ada", "r", ["advert", "c", "b"], 12),
        DisplayReport("ada", "r", ["d"], 11),
        ItemSignal("ada", "r", "b", EXPLICIT_SOURCE, 1.0, 13),
    ]
    rankings = [build_ranking_of_paths("r", "acb", "ac", "ad")]
    (example,) = replay_examples(History.from_messages([request], feedback, rankings=rankings))
    node_ids = example.scored.graph.node_id_array[example.scored.related]
    assert [label.path for label in example.feedback] == [["a", "c", "b"]]
    assert dict(zip(node_ids, example.positions, strict=True)) == {"b": 2, "c": 1, "d": NO_POSITION}
    assert dict(zip(node_ids, example.examination, strict=True)) == {"b": 1, "c": 1, "d": 0}


@pytest.mark.parametrize("window", [{"since": 15}, {"max_requests": 2}])
def test_window_keeps_the_latest_rated_requests(window):
    requests = [build_request(f"r{timestamp}", timestamp) for timestamp in (10, 20, 30, 40)]
    feedback = [build_feedback(request.request_id, request.timestamp + 1) for request in requests[:3]]
    history = History.from_messages(requests, feedback, **window)
    assert [rated.request.request_id for rated in history.requests] == ["r20", "r30"]


def test_path_memory_includes_ratings_before_the_window():
    requests = [build_request(f"r{index}", 10 * index) for index in range(1, 6)]
    feedback = [build_feedback(request.request_id, request.timestamp + 1) for request in requests]
    examples = replay_examples(History.from_messages(requests, feedback, max_requests=2))
    assert [example.path_memory[0, PATH_COLUMN, 0] for example in examples] == pytest.approx([3, 4], rel=1e-3)


def test_ratings_that_match_no_ranking_do_not_fill_the_window():
    signals = [ItemSignal("ada", "r", "b", EXPLICIT_SOURCE, 1.0, 11)]
    signals += [ItemSignal("ada", f"trace{index}", "b", "open", 0.3, 20 + index) for index in range(5)]
    rankings = [build_ranking_of_paths("r", "ab")]
    history = History.from_messages([build_request("r", 10)], signals, rankings=rankings, max_requests=2)
    assert [rated.request.request_id for rated in history.requests] == ["r"]


def test_rating_by_id_does_not_resolve_against_a_forgotten_ranking():
    signals = [ItemSignal("ada", "r", "b", EXPLICIT_SOURCE, 1.0, 30)]
    rankings = [build_ranking_of_paths("r", "xb")]
    forgotten_request = build_request("r", 10)
    assert History.from_messages([forgotten_request], signals, FORGET_EVENTS, rankings).feedback == []
    history = History.from_messages([forgotten_request, build_request("r", 20)], signals, FORGET_EVENTS, rankings)
    assert [rating.path for rating in history.feedback] == [["a", "b"]]
