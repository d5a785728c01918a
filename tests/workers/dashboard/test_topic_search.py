"""The bounds of a search in a topic."""

import asyncio
import threading
import time
from contextlib import closing

import pytest

from pathrank.dashboard.errors import DashboardError
from pathrank.dashboard.explain import service, topic_search
from pathrank.kafka.connection import create_consumer
from pathrank.kafka.topic_reader import assign_all_partitions
from pathrank.settings import Settings


def test_search_reports_how_far_it_read_before_a_bound(stack, monkeypatch):
    topic = stack.settings.kafka.topics["events"]
    start_ms = 1000 * int(time.time() - 2000)
    for index in range(1000):
        stack.producer.send(topic, b"%4d" % index, partition=0, timestamp_ms=start_ms + 1000 * index)
    stack.producer.flush()

    def search_topic(timeout_seconds=30, **options):
        with closing(create_consumer(stack.settings)) as consumer:
            partitions = assign_all_partitions(consumer, topic)
            search = topic_search.TopicSearch(consumer, partitions, lambda record: True, timeout_seconds)
            indexes = sorted(int(record.value) for records in search.find_records(**options) for record in records)
            return indexes, search.coverage

    indexes, coverage = search_topic()
    first_time = coverage.since
    assert (indexes, coverage.is_complete) == (list(range(1000)), True)
    assert search_topic(start_time=first_time + 500)[0] == indexes
    assert search_topic(timeout_seconds=0) == (indexes[-240:], topic_search.Coverage(first_time + 760, False, 240))

    monkeypatch.setattr(topic_search, "_MAX_MATCH_BYTES", 4 * 300)
    monkeypatch.setattr(topic_search, "_MAX_CHUNK_LENGTH", 256)
    indexes, coverage = search_topic()
    assert not coverage.is_complete
    assert 0 < coverage.since - first_time < 1000
    assert set(range(round(coverage.since - first_time), 1000)) <= set(indexes)


def test_search_that_has_timed_out_counts_against_the_concurrency_limit(monkeypatch):
    monkeypatch.setattr(service, "_SEARCH_TIMEOUT_SECONDS", 0.01)
    broker_response = threading.Event()

    async def list_statuses():
        explorer = service.RequestExplorer(Settings(), profile_store=None)
        statuses = []
        for _ in range(3):
            with pytest.raises(DashboardError) as error:
                await explorer._run_search(lambda: broker_response.wait(10))
            statuses.append(error.value.status)
        broker_response.set()
        return statuses

    assert asyncio.run(list_statuses()) == [503, 503, 429]
