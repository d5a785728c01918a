"""Replaying dead letters."""

import json
from collections import Counter

from pathrank.client.dead_letters import republish_dead_letters
from pathrank_schemas.topics import DERIVED_HEADER, TOPIC_HEADER
from tests.support.experiment_messages import build_feedback


def test_only_derived_feedback_is_replayed_with_the_derived_header(stack):
    headers = [(TOPIC_HEADER, stack.settings.kafka.topics["feedback"].encode())]
    stack.send("dead-letters", build_feedback("ada", "original"), headers=headers)
    stack.send("dead-letters", build_feedback("ada", "derived"), headers=[*headers, (DERIVED_HEADER, b"true")])
    assert republish_dead_letters(stack.settings, "feedback", Counter()) == 2
    records = stack.wait_for_records("feedback", 2)
    assert {json.loads(record.value)["request_id"]: DERIVED_HEADER in dict(record.headers) for record in records} == {
        "original": False,
        "derived": True,
    }
