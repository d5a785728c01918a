"""Counting the requests that were rated since a training."""

import json
from types import SimpleNamespace

from pathrank.settings import Settings
from pathrank.training.new_feedback import NewFeedbackCounter, TrainingMark
from pathrank_schemas.topics import DERIVED_HEADER

NOW = 1_800_000_000
PATH_RATING = {"path": ["a", "b"], "relations": ["uses"], "rating": 1}


def create_counter(scope="agent", **training):
    return NewFeedbackCounter(Settings(training={"scope": scope, **training}))


def add_message(counter, kind, age_seconds=10, headers=(), **fields):
    value = json.dumps({"agent_id": "ada", **fields}).encode()
    record = SimpleNamespace(value=value, timestamp=1000 * (NOW - age_seconds), headers=headers)
    counter.add_record(kind, record, NOW)


def test_each_form_of_feedback_counts_its_request_once():
    counter = create_counter()
    for _ in range(2):
        add_message(counter, "feedback", request_id="by path", **PATH_RATING)
        add_message(counter, "feedback", request_id="by id", item_id="b", rating=-1)
        add_message(counter, "events", request_id="by event", item_id="b", type="open")
    add_message(counter, "events", request_id="by id", item_id="c", type="save")
    assert counter.count_new_requests(NOW) == {"ada": 3}


def test_records_without_an_original_rating_do_not_count():
    counter = create_counter()
    add_message(counter, "feedback", request_id="derived", headers=[(DERIVED_HEADER, b"1")], **PATH_RATING)
    add_message(counter, "feedback", request_id="display", shown=["b"])
    add_message(counter, "feedback", request_id="invalid", item_id="b", rating=7)
    add_message(counter, "events", request_id="reversal", item_id="b", type="unsave")
    add_message(counter, "events", item_id="b", type="save")
    add_message(counter, "feedback", age_seconds=31 * 86_400, request_id="expired", **PATH_RATING)
    assert counter.count_new_requests(NOW) == {}


def test_feedback_is_new_by_its_record_time():
    counter = create_counter("pool")
    add_message(counter, "feedback", age_seconds=30, request_id="used", **PATH_RATING)
    add_message(counter, "feedback", request_id="backdated", timestamp=NOW - 999, **PATH_RATING)
    add_message(counter, "feedback", agent_id="bob", request_id="backdated", **PATH_RATING)
    counter.advance_mark(None, TrainingMark(feedback_until=NOW - 20))
    counter.advance_mark(None, TrainingMark(feedback_until=NOW - 40))
    assert counter.count_new_requests(NOW) == {None: 2}


def test_forget_erases_earlier_ratings_and_the_trained_count():
    counter = create_counter()
    counter.advance_mark("ada", TrainingMark(NOW - 50, request_count=9000, first_feedback_at=NOW - 99))
    add_message(counter, "feedback", age_seconds=30, request_id="read before the forget", **PATH_RATING)
    add_message(counter, "events", age_seconds=20, type="forget")
    add_message(counter, "feedback", age_seconds=30, request_id="read after the forget", **PATH_RATING)
    add_message(counter, "feedback", request_id="later", **PATH_RATING)
    assert counter.count_new_requests(NOW) == {"ada": 1}
    assert counter.get_mark("ada").request_count == 0


def test_count_stops_at_the_largest_threshold():
    counter = create_counter(min_new_requests=50, min_growth=0.5, max_requests=121)
    for index in range(100):
        add_message(counter, "feedback", request_id=index, **PATH_RATING)
    assert counter.count_new_requests(NOW) == {"ada": 61}
