"""The join of shadow records, rankings and feedback, on a real Redis server in standalone and Cluster mode."""

import asyncio
import json
import time
import uuid
from itertools import batched, permutations
from random import Random
from typing import NamedTuple

import msgspec
import pytest
import redis
from aiokafka import TopicPartition
from prometheus_client import REGISTRY

from pathrank.embedded.processes import RedisServer, wait_until
from pathrank.experiments import aggregates, counters
from pathrank.experiments.estimates import Estimate
from pathrank.experiments.export import export_agent_rows
from pathrank.experiments.join import apply_forget_events, join_fields
from pathrank.experiments.rank_changes import RankChangeSampler
from pathrank.experiments.records import (
    PartialRanking,
    PartialShadowRecord,
    build_feedback_field,
    build_ranking_field,
    build_session_fields,
    build_shadow_field,
)
from pathrank.kafka.batch_consumer import PartitionBatch
from pathrank.settings import Settings
from pathrank.storage.connection import RETRIABLE_REDIS_ERRORS
from pathrank.storage.experiment_store import (
    MAX_REPEATED_FIELDS,
    TIME_SERIES,
    ExperimentStore,
    RetentionClass,
    build_row_id,
    compute_digest,
)
from pathrank.storage.offsets import advance_offsets
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.decoding import ValidatedEvent, decode_event, decode_feedback
from pathrank_schemas.limits import Limits
from tests.support.experiment_messages import build_feedback, build_ranking, build_rated_request, build_shadow_record
from tests.support.redis_topology import RedisCluster
from tests.support.storage_fixtures import SERVER_PROGRAMS

# The fields of a ranking that was served at the first step of the rollout "r".
IN_ROLLOUT = {"rollout": "r", "blend": 0.1, "group": "control"}
INTERLEAVED = IN_ROLLOUT | {"group": "interleaved", "arm": "blended"}


class RedisTarget(NamedTuple):
    client: redis.Redis
    settings: dict


@pytest.fixture(scope="module", params=["server", "cluster"])
def redis_target(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("redis")
    program = "redis-server" if request.config.getoption("--kafka") else None
    is_cluster = request.param == "cluster"
    with RedisCluster(directory, program) if is_cluster else RedisServer(directory, program=program) as server:
        if not is_cluster:
            server.wait_until_ready()
        yield RedisTarget(
            redis.Redis.from_url(server.url), {"url": server.url, "cluster": is_cluster, "cluster_shards": 4}
        )


class Experiment:
    """Blocking access to an `ExperimentStore` with a unique key prefix. The default model is "m"."""

    def __init__(self, redis_target, runner, **evaluate_settings):
        self.client = redis_target.client
        self.run = runner.run
        self.key_prefix = uuid.uuid4().hex[:8]
        settings = Settings(
            redis=redis_target.settings, kafka={"topic_prefix": self.key_prefix}, evaluate=evaluate_settings
        )
        self.profile_store = ProfileStore(settings)
        self.connection = self.profile_store.connection
        self.store = ExperimentStore(self.connection, settings.evaluate)

    def join_fields(self, fields):
        return self.run(join_fields(self.store, fields, time.time()))

    def join_messages(self, messages):
        return self.join_fields(build_fields(messages))

    def forget_agent(self, agent_id, timestamp):
        event = ValidatedEvent(agent_id, "forget", "", timestamp, [], None)
        self.run(apply_forget_events(self.store, self.profile_store, [event], time.time()))

    def read_counts(self, table):
        (counts,) = self.run(self.store.read_totals([table]))
        return counts

    def read_traffic(self, version="m"):
        return aggregates.TrafficSummary.from_counts(self.read_counts(counters.MODEL_TABLE_PREFIX + version))

    def read_arms(self, period="0.1"):
        return counters.decode_arm_statistics(self.read_counts("rollout:r"), period)

    def read_sessions(self):
        return [sample.paths for sample in self.run(aggregates.read_session_samples(self.store, "m"))]

    def read_shadow_metrics(self):
        return self.run(
            aggregates.read_shadow_metrics(self.store, "m", rated_sessions=self.read_sessions(), now=time.time())
        )

    def read_snapshot(self):
        buckets = self.run(self.store.read_time_series("model:m", TIME_SERIES["15m"], time.time()))
        return {
            "totals": {table: self.read_counts(table) for table in ("model:m", "rollout:r", counters.FEEDBACK_TABLE)},
            "buckets": {start: counts for start, counts in buckets.items() if counts},
            "sessions": self.read_sessions(),
        }

    def list_keys(self):
        return list(self.client.scan_iter(f"{self.key_prefix}:*", 10_000))


@pytest.fixture
def create_experiment(redis_target):
    experiments = []
    with asyncio.Runner() as runner:

        def create_experiment(**evaluate_settings):
            experiments.append(Experiment(redis_target, runner, **evaluate_settings))
            return experiments[-1]

        yield create_experiment
        for experiment in experiments:
            runner.run(experiment.connection.close())


@pytest.fixture
def experiment(create_experiment):
    return create_experiment()


def build_fields(messages, timestamp=None):
    """Convert (topic kind, message) pairs to fields, as the evaluate worker does."""
    timestamp = timestamp or time.time()
    fields = []
    for kind, message in messages:
        encoded = json.dumps(message).encode()
        if kind == "shadow":
            record = msgspec.json.decode(encoded, type=PartialShadowRecord)
            fields.append(build_shadow_field(record, timestamp, requested_at=timestamp))
            fields.append(RankChangeSampler().sample_record(record, timestamp, requested_at=timestamp))
        elif kind == "rankings":
            ranking = msgspec.json.decode(encoded, type=PartialRanking)
            fields.append(build_ranking_field(ranking, timestamp, requested_at=timestamp))
            fields += build_session_fields(ranking, timestamp, requested_at=timestamp)
        elif kind == "events":
            fields.append(
                build_feedback_field(decode_event(encoded, Limits(), time.time()).to_item_signal(), timestamp)
            )
        else:
            fields.append(build_feedback_field(decode_feedback(encoded, Limits(), time.time()), timestamp))
    return [field for field in fields if field is not None]


def count_redis_errors():
    return REGISTRY.get_sample_value("pathrank_evaluate_errors_total", {"cause": "redis"})


def build_unrated_request(agent_id, request_id, **ranking_fields):
    return [
        ("shadow", build_shadow_record(agent_id, request_id)),
        ("rankings", build_ranking(agent_id, request_id, **ranking_fields)),
    ]


def test_aggregates_match_worked_example(experiment):
    experiment.join_messages(
        [
            *build_rated_request("ada", "1", **IN_ROLLOUT),
            *build_rated_request("bob", "1", positive_node="a", order="bac", **INTERLEAVED),
            ("shadow", build_shadow_record("ada", "2", order="acb", latency_ms=4.0)),
            ("shadow", build_shadow_record("ada", "3", fallback="timeout")),
            ("shadow", build_shadow_record("ada", "1", model="other")),
            ("feedback", build_feedback("ada", "unknown")),
        ]
    )
    assert experiment.read_traffic() == aggregates.TrafficSummary(
        requests=4,
        fallback_rate=0.25,
        fallbacks={"timeout": 1},
        same_top=1 / 3,
        rank_correlation=(-1 - 1 + 0.5) / 3,
        latency_p50_ms=1,
        latency_p95_ms=4,
        sessions=2,
        static_mrr=pytest.approx(2 / 3, abs=1e-6),
        model_mrr=pytest.approx(2 / 3, abs=1e-6),
        mrr_gain=Estimate(pytest.approx(0, abs=1e-6), sample_size=2),
    )
    assert experiment.read_traffic("other").model_mrr == 1
    arms = experiment.read_arms()
    assert (2**arms.control.rewards.mean, 2**arms.treatment.rewards.mean) == pytest.approx((4 / 3, 3 / 2), abs=1e-5)
    assert (arms.wins, arms.losses) == (0, 1)
    assert experiment.read_counts(counters.FEEDBACK_TABLE) == {"received": 5, "joined": 4}
    summaries = aggregates.summarize_by_pattern(experiment.read_sessions())
    assert {pattern[-1]: (summary.wins, summary.losses) for pattern, summary in summaries.items()} == {
        "to_a": (0, 1),
        "to_b": (0, 0),
        "to_c": (1, 0),
    }
    assert aggregates.summarize_by_hops(experiment.read_sessions())[2].ratings == 4
    # One of the four requests timed out, so the 95th percentile is a fallback.
    assert experiment.read_shadow_metrics().latency_p95_ms is None


@pytest.mark.parametrize(("rating_age_seconds", "expected_sessions"), [(60, 1), (10 * 86400, 0)])
def test_rating_older_than_clock_skew_is_not_joined(experiment, rating_age_seconds, expected_sessions):
    feedback = build_feedback("ada", "1", timestamp=time.time() - rating_age_seconds)
    experiment.join_messages([*build_unrated_request("ada", "1", **IN_ROLLOUT), ("feedback", feedback)])
    assert experiment.read_counts("rollout:r")["whole:static:n"] == expected_sessions
    assert len(experiment.read_sessions()) == expected_sessions
    feedback_counts = experiment.read_counts("feedback")
    assert (feedback_counts["received"], feedback_counts["joined"]) == (1, expected_sessions)


def test_result_is_independent_of_order_duplicates_and_concurrency(create_experiment):
    rng = Random(0)
    now = time.time()
    fields = []
    for request_number in range(40):
        agent_id = rng.choice(["ada", "a:b", "{x}", "🦀"])
        request_id = str(request_number)
        session_number = rng.randrange(6)
        messages = build_rated_request(
            agent_id,
            request_id,
            positive_node=rng.choice("ac"),
            session_id=str(session_number),
            **[IN_ROLLOUT, INTERLEAVED][session_number % 2],
        )
        second_rating = build_feedback(agent_id, request_id, "b", rating=1, timestamp=now + rng.choice([-9, 9]))
        messages.append(("feedback", second_rating))
        for message in messages:
            fields += build_fields([message], now - rng.uniform(0, 60))

    sequential = create_experiment()
    sequential.join_fields(fields)
    expected = sequential.read_snapshot()
    assert expected["totals"]["model:m"]["requests"] == 40

    concurrent = create_experiment()

    async def join_shuffled_fields():
        for batch in batched(rng.sample(fields, len(fields)), 7, strict=False):
            await join_fields(concurrent.store, batch, time.time())

    async def run_workers():
        await asyncio.gather(join_shuffled_fields(), join_shuffled_fields(), join_shuffled_fields())

    concurrent.run(run_workers())
    assert concurrent.read_snapshot() == expected


def test_redelivery_completes_interrupted_join(experiment):
    fields = build_fields(build_rated_request("ada", "1"))
    experiment.run(experiment.store.write_fields(fields, time.time()))
    assert experiment.read_traffic().sessions == 0
    experiment.join_fields(fields)
    assert experiment.read_traffic().sessions == 1


def test_latest_rating_wins_and_lowest_breaks_ties(experiment):
    experiment.join_messages(build_rated_request("ada", "1"))
    now = time.time()
    for offset_seconds, rating, expected_mrr in [(-5, -1, 1), (5, -1, 0), (5, 1, 0), (6, 1, 1), (6, 0, 0)]:
        feedback = build_feedback("ada", "1", "c", rating=rating, timestamp=now + offset_seconds)
        experiment.join_messages([("feedback", feedback)])
        traffic = experiment.read_traffic()
        assert (traffic.sessions, traffic.model_mrr) == (1, expected_mrr)


def test_sessions_have_equal_weight_regardless_of_request_count(experiment):
    long_session = []
    for request_number in range(MAX_REPEATED_FIELDS + 20):
        long_session += build_rated_request("ada", str(request_number), positive_node="a", session_id="s", **IN_ROLLOUT)
    experiment.join_messages(long_session + build_rated_request("bob", "1", **IN_ROLLOUT))
    assert experiment.read_arms().control.rewards.count == 2
    assert experiment.read_traffic().model_mrr == pytest.approx(2 / 3, abs=1e-6)
    assert sorted(map(len, experiment.read_sessions())) == [2, 10]
    row_keys = [key for key in experiment.list_keys() if b"/row:" in key]
    assert max(map(experiment.client.hlen, row_keys)) == MAX_REPEATED_FIELDS


def test_rankings_without_group_count_in_mrr_but_are_no_evidence(experiment):
    experiment.join_messages(build_rated_request("ada", "1", session_id="s", rollout="r", blend=0.1))
    assert experiment.read_counts("rollout:r")["0.1:static:n"] == 1
    assert experiment.read_arms().control.rewards.count == 0
    experiment.join_messages(build_rated_request("ada", "2", session_id="s", rollout="r", blend=0.1, arm="blended"))
    assert experiment.read_counts("rollout:r") == {"both_arms": 1, "served": 1}


def test_control_rankings_of_an_incumbent_are_not_counted_as_served(experiment):
    experiment.join_messages(
        [
            *build_unrated_request("ada", "1", **INTERLEAVED, fallback="timeout"),
            *build_unrated_request("ada", "2", **INTERLEAVED | {"group": "control"}),
        ]
    )
    counts = experiment.read_counts("rollout:r")
    assert (counts["served"], counts["fallbacks"]) == (1, 1)


def test_unrated_sessions_count_once_and_requests_without_session_count_by_agent(experiment):
    messages = build_rated_request("ada", "rated", session_id="0", **INTERLEAVED)
    for number in range(9):
        messages += build_unrated_request("ada", str(number), session_id=str(number % 3), **INTERLEAVED)
        messages += build_unrated_request(f"agent{number % 2}", str(number), session_id=None, **IN_ROLLOUT)
    experiment.join_messages(messages * 2)
    arms = experiment.read_arms()
    assert (arms.control.rewards.count, arms.control.rated_sessions) == (2, 0)
    assert (arms.treatment.rewards.count, arms.treatment.rated_sessions, arms.wins) == (3, 1, 1)


def test_sessions_after_completion_count_apart_from_steps(experiment):
    for request_id, group in enumerate(["holdback", "model", "model"]):
        experiment.join_messages(build_rated_request("ada", str(request_id), rollout="r", blend=1, group=group))
    arms = experiment.read_arms(counters.COMPLETED_PERIOD)
    assert (arms.control.positive_sessions, arms.treatment.positive_sessions) == (1, 2)
    assert all(name.startswith(counters.COMPLETED_PERIOD) for name in experiment.read_counts("rollout:r"))


def build_item_message(item_id, timestamp, **fields):
    """Return an event if `fields` has a type, and otherwise feedback by id, for the request "1" of ada."""
    message = {"agent_id": "ada", "request_id": "1", "item_id": item_id, "timestamp": timestamp, **fields}
    return ("events" if "type" in fields else "feedback", message)


def test_all_forms_of_feedback_count_once_in_any_order(create_experiment):
    now = time.time()
    shadow, ranking = build_unrated_request("ada", "1", **INTERLEAVED)
    parts = [
        [shadow, build_item_message("a", now, type="save"), build_item_message("c", now, type="open")],
        [ranking],
        [("feedback", build_feedback("ada", "1", "c", rating=1)), build_item_message("c", now + 9, rating=0.5)],
        [
            ("feedback", {"agent_id": "ada", "request_id": "1", "shown": ["b", "c"], "timestamp": now}),
            build_item_message("a", now, type="unsave"),
            build_item_message("never served", now, rating=1),
        ],
    ]
    for ordered_parts in permutations(parts):
        experiment = create_experiment()
        for messages in ordered_parts:
            experiment.join_messages(messages * 2)
        arms = experiment.read_arms()
        assert (arms.wins, arms.losses, 2**arms.treatment.rewards.total) == pytest.approx((1, 0, 3 / 2), abs=1e-5)
        (session,) = experiment.read_sessions()
        assert {path.relations[-1]: path.rating for path in session} == {"to_a": 0, "to_c": 0.5}
        (display,) = experiment.read_shadow_metrics().displays
        assert display == [pytest.approx((0, 0.45, 0)), pytest.approx((1, 0.9, 0.5))]
        assert experiment.read_counts(counters.FEEDBACK_TABLE) == {"received": 5, "joined": 4}


def test_derived_feedback_has_served_path_and_covers_only_results_of_the_batch(experiment):
    now = time.time()
    shadow, ranking = build_unrated_request("ada", "1")
    assert experiment.join_messages([build_item_message("c", now, type="share")]) == []
    (shared,) = experiment.join_messages([ranking, ("feedback", build_feedback("ada", "1", "a"))])
    assert (shared.request_id, shared.path, shared.relations) == ("1", ["app", "via", "c"], ["uses", "to_c"])
    assert experiment.join_messages([shadow]) == []

    batch = [build_item_message("b", now, rating=0.5)]
    (rated,) = experiment.join_messages(batch)
    assert (rated.path[-1], rated.rating) == ("b", 0.5)
    assert experiment.join_messages(batch) == [rated]


@pytest.mark.parametrize(
    ("signals", "expected_rating"),
    [
        ([(0, {"rating": 0.5}), (5, {"type": "share"}), (9, {"type": "dislike"})], 0.5),
        ([(0, {"type": "dislike"}), (1, {"type": "undislike"}), (60, {"type": "open"})], 0.3),
        ([(0, {"type": "dislike"}), (0, {"type": "undislike"})], 0),
        ([(0, {"type": "unsave"}), (1, {"type": "save"}), (10, {"type": "open"})], 1),
        ([(0, {"rating": -1, "path": ["app", "via", "c"], "relations": ["uses", "to_c"]}), (1e-3, {"rating": 1})], 1),
    ],
)
def test_latest_derived_feedback_has_resolved_rating_in_any_order(create_experiment, signals, expected_rating):
    start_time = time.time() - 100
    messages = [build_item_message("c", start_time + delay, **fields) for delay, fields in signals]
    for ordered_messages in permutations(messages):
        experiment = create_experiment()
        experiment.join_messages([("rankings", build_ranking("ada", "1"))])
        derived = [feedback for message in ordered_messages for feedback in experiment.join_messages([message])]
        writes = [(feedback.timestamp, -feedback.rating) for feedback in derived]
        writes += [(message["timestamp"], -message["rating"]) for _, message in messages if "path" in message]
        timestamp, negated_rating = max(writes)
        assert -negated_rating == expected_rating
        assert 0 <= messages[-1][1]["timestamp"] - timestamp < 0.038


def test_session_spanning_steps_counts_once_per_step_and_once_overall(experiment):
    for blend in (0.1, 0.25):
        experiment.join_messages(
            build_rated_request("ada", str(blend), session_id="s", **IN_ROLLOUT | {"blend": blend})
        )
    periods = ("0.1", "0.25", counters.ALL_STEPS_PERIOD)
    assert [experiment.read_arms(period).control.rewards.count for period in periods] == [1, 1, 1]


def test_forget_leaves_only_marker_after_old_records_are_redelivered(experiment):
    sent_at = time.time() - 5
    messages = []
    for request_number in range(200):
        messages += build_rated_request("ada", str(request_number), relation="secret", **INTERLEAVED)
    fields = build_fields([(kind, message | {"timestamp": sent_at}) for kind, message in messages], sent_at)
    experiment.join_fields(fields)
    assert all(experiment.client.ttl(key) > 0 for key in experiment.list_keys())

    experiment.forget_agent("ada", sent_at + 1)
    experiment.join_fields(fields)
    shard = experiment.connection.get_shard("ada")
    remaining_keys = {key.decode() for key in experiment.list_keys()} - set(experiment.connection.shards)
    assert remaining_keys == {f"{shard}:ada", f"{shard}/pools", f"{shard}/tombstones"}
    assert set(experiment.client.hvals(f"{shard}/pools")) == {b"0"}
    assert experiment.client.hkeys(f"{shard}:ada") == [b"#"]


def test_forget_retains_other_agents_and_later_records(create_experiment):
    now = time.time()
    other_agent_fields = build_fields(build_rated_request("ada2", "1", **IN_ROLLOUT), now - 9)
    later_fields = build_fields(build_rated_request("ada", "2", **IN_ROLLOUT), now)
    forgotten_fields = build_fields(build_unrated_request("ada", "1"), now - 9)

    actual = create_experiment()
    actual.join_fields(other_agent_fields + later_fields + forgotten_fields)
    actual.forget_agent("ada", now - 5)
    expected = create_experiment()
    expected.join_fields(other_agent_fields + later_fields)
    assert actual.read_snapshot() == expected.read_snapshot()


def test_memory_is_bounded_and_evicted_request_is_not_recounted(create_experiment):
    experiment = create_experiment(request_megabytes=0.25)
    start_time = time.time() - 100
    experiment.join_fields(build_fields(build_rated_request("ada", "rated"), start_time))
    fields_by_request = [
        build_fields([("shadow", build_shadow_record(str(number % 9), str(number)))], start_time + number / 100)
        for number in range(1, 1001)
    ]
    batches = list(batched(fields_by_request, 50, strict=True))
    # The first batch is redelivered after its rows have been evicted.
    for batch in [*batches, batches[0]]:
        experiment.join_fields([field for request_fields in batch for field in request_fields])

    assert experiment.read_traffic().requests == 1001
    assert len(experiment.read_sessions()) == 1
    non_counter_keys = [key for key in experiment.list_keys() if b"/count:" not in key]
    used_megabytes = sum(experiment.client.memory_usage(key, samples=0) for key in non_counter_keys) / 2**20
    assert 0.1 < used_megabytes < 0.3


def test_request_rows_expire_after_retention_window(create_experiment):
    experiment = create_experiment(request_hours=1)
    now = time.time()
    expired_fields = build_fields(build_unrated_request("ada", "old"), now - 3700)
    recent_fields = build_fields(build_unrated_request("ada", "new"), now - 3500)
    experiment.join_fields(expired_fields + recent_fields)
    assert experiment.read_traffic().requests == 1
    experiment.run(experiment.store.evict_expired_rows(now + 200))
    assert not [key for key in experiment.list_keys() if b"/row" in key]


def test_forget_does_not_recreate_dropped_table(experiment):
    experiment.join_messages(build_rated_request("ada", "1") + build_rated_request("bob", "1", "other"))
    experiment.run(experiment.store.drop_table("model:m", "ada", time.time()))
    experiment.forget_agent("ada", time.time())
    assert sorted(experiment.run(experiment.store.list_tables(10))) == [counters.FEEDBACK_TABLE, "model:other"]
    assert not [key for key in experiment.list_keys() if b"model:m" in key]


@pytest.mark.parametrize(("kind", "expected_first_gaps"), [("rankings", {}), ("events", {"events/0": 0})])
def test_offset_gap_requests_rewind_and_empty_redis_rewinds_only_events(experiment, kind, expected_first_gaps):
    def advance_range(start_offset, end_offset):
        batch = PartitionBatch(
            partition=TopicPartition(kind, 0),
            kind=kind,
            start_offset=start_offset,
            end_offset=end_offset,
            records=(),
            acknowledged_offset=start_offset,
        )
        return experiment.run(advance_offsets(experiment.connection, [batch]))

    assert advance_range(500, 510) == expected_first_gaps
    assert advance_range(0, 520) == {}
    assert advance_range(540, 550) == {f"{kind}/0": 520}
    assert advance_range(520, 550) == {}


def test_rating_is_joined_to_node_id_in_another_unicode_form(experiment):
    order = ["e\u0301", "b", "a"]
    experiment.join_messages(
        [
            ("shadow", build_shadow_record("ada", "1", order=order)),
            ("rankings", build_ranking("ada", "1", order=order)),
            ("feedback", build_feedback("ada", "1", order[0])),
        ]
    )
    assert len(experiment.read_sessions()) == 1


@pytest.mark.parametrize("broken_key_kind", ["profile", "profile header", "row", "table", "list"])
def test_unusable_key_is_named_and_other_agents_are_joined(experiment, broken_key_kind, caplog):
    shard = experiment.connection.get_shard("eve")
    broken_key = {
        "row": f"{shard}/row:{build_row_id('eve', RetentionClass.REQUESTS, '1')}",
        "table": f"{shard}/count:model:other",
        "list": f"{shard}/list:{counters.SESSION_LIST_PREFIX}other",
    }.get(broken_key_kind, f"{shard}:eve")
    if broken_key_kind == "profile header":
        experiment.client.hset(broken_key, "#", "short")
    else:
        experiment.client.set(broken_key, "text")
    error_count = count_redis_errors()

    experiment.join_messages(build_rated_request("eve", "1", "other") + build_rated_request("ada", "1"))
    assert experiment.run(experiment.store.read_totals(["model:other", "model:m"]))[1]["sessions"] == 1
    assert repr(broken_key) in caplog.text
    assert count_redis_errors() > error_count

    experiment.forget_agent("eve", time.time())
    assert not [
        key for key in experiment.list_keys() if compute_digest("eve").encode() in key and key != broken_key.encode()
    ]


def test_index_of_wrong_type_is_named_and_no_row_is_stored(experiment, caplog):
    key = f"{experiment.connection.get_shard('ada')}/owners"
    experiment.client.set(key, "text")
    experiment.join_messages(build_rated_request("ada", "1"))
    assert f"{key} is a string, not a zset" in caplog.text
    assert experiment.list_keys() == [key.encode()]


def test_forget_erases_rows_with_many_fields(experiment):
    messages = [
        ("feedback", build_feedback("ada", str(request_number), f"node{node_number}"))
        for request_number in range(12)
        for node_number in range(MAX_REPEATED_FIELDS)
    ]
    experiment.join_messages(messages)
    experiment.forget_agent("ada", time.time())
    assert not [key for key in experiment.list_keys() if b"/row" in key or b"/count:" in key]


@pytest.mark.parametrize("program", SERVER_PROGRAMS)
def test_forget_during_slot_migration_is_retried_and_erases_rows(tmp_path, program):
    with RedisCluster(tmp_path, program) as cluster, asyncio.Runner() as runner:
        source, target = cluster.nodes[0], cluster.add_node()
        # A client knows only the nodes that have a slot.
        with cluster.migrate_slot("another slot", source, target):
            pass
        experiment = Experiment(RedisTarget(target, {"url": cluster.url, "cluster": True}), runner)
        experiment.join_messages(build_rated_request("ada", "1"))

        def erase_rows():
            experiment.run(experiment.store.erase_agent_rows("ada", time.time(), time.time()))

        with cluster.migrate_slot(experiment.connection.get_shard("ada"), source, target) as move_keys:
            for moved_keys in ([], source.keys("*/row:*"), source.keys("*/owners")):
                move_keys(moved_keys)
                with pytest.raises(RETRIABLE_REDIS_ERRORS):
                    erase_rows()
        assert target.keys("*/row:*")
        erase_rows()
        assert experiment.list_keys() == target.keys("*/pools")
        runner.run(experiment.connection.close())


def test_reads_continue_while_redis_cannot_write_to_disk(tmp_path):
    with RedisServer(tmp_path, "--save", "3600 1") as server, asyncio.Runner() as runner:
        client = redis.Redis.from_url(server.wait_until_ready().url)
        experiment = Experiment(RedisTarget(client, {"url": server.url}), runner)
        experiment.join_messages(build_rated_request("ada", "1", **IN_ROLLOUT))
        expected = (experiment.read_snapshot(), experiment.run(experiment.store.list_tables(10)))

        (tmp_path / "dump.rdb").mkdir()
        client.bgsave()
        wait_until("a failed snapshot", lambda: client.info("persistence")["rdb_last_bgsave_status"] == "err")
        client.script_flush()
        with pytest.raises(RETRIABLE_REDIS_ERRORS, match="MISCONF"):
            experiment.join_messages(build_rated_request("ada", "2"))
        assert (experiment.read_snapshot(), experiment.run(experiment.store.list_tables(10))) == expected
        runner.run(experiment.connection.close())
        # Redis ignores SIGTERM while it cannot save.
        server.kill()


@pytest.mark.parametrize(
    ("fallback", "fallback_count", "expected_timed_count", "expected_p95_ms"),
    [("timeout", 1, 31, 1), ("timeout", 3, 33, None), ("model_loading", 3, 30, 1)],
)
def test_latency_gate_uses_only_timed_requests(
    experiment, fallback, fallback_count, expected_timed_count, expected_p95_ms
):
    timed = [{}] * 30 + [{"fallback": fallback}] * fallback_count
    untimed = [{"latency_ms": None}] * 200 + [{"latency_ms": None, "fallback": "timeout"}] * 2
    records = [build_shadow_record("ada", str(number), **overrides) for number, overrides in enumerate(timed + untimed)]
    experiment.join_messages([("shadow", record) for record in records])
    shadow = experiment.read_shadow_metrics()
    assert (shadow.timed_request_count, shadow.latency_p95_ms) == (expected_timed_count, expected_p95_ms)


def test_export_has_every_row_that_a_forget_erases(experiment):
    for index in range(12):
        experiment.join_messages(build_rated_request("ada", f"r{index}", **INTERLEAVED))
    experiment.join_messages(
        [("feedback", {"agent_id": "ada", "request_id": "r0", "shown": ["c"], "timestamp": time.time()})]
    )
    ada_row_count = sum(b"/row:" in key for key in experiment.list_keys())
    experiment.join_messages(build_rated_request("bob", "r0"))

    rows = json.loads(json.dumps(experiment.run(export_agent_rows(experiment.store, "ada"))))
    assert len(rows) == ada_row_count
    assert {row["kind"] for row in rows} == {"request", "session"}
    fields = next(row["fields"] for row in rows if "shown" in row["fields"])
    assert fields["ranking"]["served_paths"][0] == {"path": ["app", "via", "a"], "relations": ["uses", "to_a"]}
    assert sorted(value["rating"] for name, value in fields.items() if name.startswith("+")) == [-1, 1]

    experiment.forget_agent("ada", time.time())
    assert experiment.run(export_agent_rows(experiment.store, "ada")) == []
