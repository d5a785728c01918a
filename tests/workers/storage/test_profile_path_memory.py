"""Path memory is read as of a snapshot's revision."""

import random

import numpy as np
import pytest

from pathrank.storage.profile_store import PathMemoryUnavailableError
from tests.support.ranking import NOW
from tests.support.storage_fixtures import (
    MEMORY_KEYS,
    build_in_memory_store,
    make_forget_event,
    make_padding_events,
    make_rating,
)


def read_revision(store):
    return store.read_snapshot("ada", NOW).memory_revision


@pytest.mark.parametrize("padding_count", [0, 200])
def test_every_revision_excludes_later_writes(blocking_store, padding_count):
    store = blocking_store
    rng = random.Random(0)
    store.write_messages(make_padding_events(padding_count), NOW)
    ratings = []
    expected_by_revision = {}
    for _ in range(30):
        expected = build_in_memory_store(ratings, "ada").get_path_memory(MEMORY_KEYS, NOW)
        expected_by_revision[read_revision(store)] = expected
        # A later write may carry an earlier timestamp, and may replace a rating.
        batch = [
            make_rating(rng.choice("abc"), rng.choice([-1, 0, 1]), rng.randrange(12), NOW + rng.uniform(-1e6, 200))
            for _ in range(rng.randint(1, 3))
        ]
        store.write_messages(batch, NOW)
        ratings += batch
    assert len(expected_by_revision) > 15
    for revision, expected in expected_by_revision.items():
        np.testing.assert_allclose(store.read_path_memory("ada", revision), expected, atol=1e-9)


@pytest.mark.parametrize("padding_count", [0, 200])
def test_revision_applies_to_keys_of_many_pages(blocking_store, padding_count):
    store = blocking_store
    store.write_messages([*make_padding_events(padding_count), make_rating("a", 1)], NOW)
    revision = read_revision(store)
    expected = store.read_path_memory("ada")
    store.write_messages([make_rating("a", 1, request_id=2)], NOW)
    keys = np.concatenate([MEMORY_KEYS.ravel(), np.arange(1, 6000, dtype=np.uint64)])
    sums = store.read_path_memory("ada", revision, keys)
    np.testing.assert_allclose(sums[: MEMORY_KEYS.size].reshape(expected.shape), expected, atol=1e-9)


@pytest.mark.parametrize("cause", ["expiry", "overflow", "forget", "data loss"])
def test_revision_that_cannot_be_restored_raises(blocking_store, cause):
    store = blocking_store
    ratings = [make_rating("a", 1, timestamp=NOW - 9), make_rating("b", -1, timestamp=NOW - 9)]
    store.write_messages(ratings[:1], NOW)
    revision = read_revision(store)
    store.write_messages(ratings[1:], NOW)
    (journal_key,) = store.redis.keys("*/journal:ada")
    assert 0 < store.redis.ttl(journal_key) <= 60
    match cause:
        case "expiry":
            store.redis.delete(journal_key)
        case "overflow":
            for request_id in range(2, 70):
                store.write_messages([make_rating("a", 1, request_id)], NOW)
            assert store.redis.llen(journal_key) == 64
        case "forget":
            store.write_messages([make_forget_event(NOW)], NOW)
            assert not store.redis.exists(journal_key)
        case "data loss":
            store.redis.flushall()
            store.write_messages(ratings, NOW)
    with pytest.raises(PathMemoryUnavailableError):
        store.read_path_memory("ada", revision)
