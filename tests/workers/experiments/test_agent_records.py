"""The selection of one agent's Kafka records for an export."""

import time

from pathrank.experiments.agent_records import read_agent_records
from tests.support.merge_scenarios import make_merge
from tests.support.messages import make_event


def test_source_id_selects_a_merge_but_no_other_event_of_another_agent(stack):
    stack.send("events", make_merge("7", "ada", time.time()), make_event("bob", "save") | {"source_id": 7})

    (record,) = read_agent_records(stack.settings, "7", kinds=["events"])
    assert (record.message["agent_id"], record.message["type"]) == ("ada", "merge")
