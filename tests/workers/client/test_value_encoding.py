"""Conversion of Python, numpy and pandas values to JSON, tested through the offline API."""

from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import networkx as nx
import numpy as np
import pytest

import pathrank
from pathrank import InvalidMessage, PathrankError, Ranker, request_from_networkx, request_from_paths
from tests.support.messages import make_event

NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)
NAIVE_NOON = NOON.replace(tzinfo=None)


class FakePandasNA:
    """Like `pandas.NA`, it returns itself from a comparison."""

    def __eq__(self, other):
        return self

    __hash__ = object.__hash__


class FakePandasTimestamp(datetime):
    """Like `pandas.Timestamp`, it is a subclass of datetime."""


class FakeNeo4jDateTime:
    """Like `neo4j.time.DateTime`, it is not a datetime but converts to one."""

    def to_native(self):
        return NOON


def rank_nodes(*nodes, **fields):
    return pathrank.rank({"agent_id": "ada", "nodes": nodes, **fields})


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"agent_id": b"ada"}, "agent_id: .*is bytes"),
        ({"features": ("x", bytearray(b"y"))}, r"features\[1\]: .*is bytes"),
        ({"features": {b"x": 1}}, "features: .*is bytes"),
        ({"features": {"x": np.inf}}, "features.x: is infinite"),
        ({"timestamp": NAIVE_NOON}, "timestamp: has no time zone"),
    ],
)
def test_value_that_json_cannot_represent_is_rejected(fields, expected_error):
    with pytest.raises(PathrankError, match=expected_error):
        Ranker([make_event("ada", timestamp=NOON) | fields], at=NOON)


@pytest.mark.filterwarnings("ignore::pathrank_schemas.errors.UnknownFieldWarning")
def test_missing_datetime64_is_absent_and_unknown_fields_are_not_validated():
    node = {"id": "a", "similarity": 0.5}
    extra_fields = {"published_at": np.datetime64("NaT", "s"), "created_at": datetime.now(), "blob": b"x"}
    assert rank_nodes(node).primaries == rank_nodes(node | extra_fields).primaries != []


@pytest.mark.filterwarnings("ignore::pathrank_schemas.errors.UnknownFieldWarning")
def test_pandas_na_is_absent_and_infinity_is_rejected():
    node_with_na = {"id": "a", "similarity": FakePandasNA(), "ignored": np.inf}
    assert rank_nodes(node_with_na).primaries == rank_nodes({"id": "a"}).primaries != []
    with pytest.raises(InvalidMessage, match=r"nodes\[0\].similarity: is infinite"):
        rank_nodes({"id": "a", "similarity": np.float32("inf")})


@pytest.mark.parametrize("invalid_id", [3.0, np.float32(3), np.nan, None, FakePandasNA(), b"a", True])
def test_float_missing_bytes_and_boolean_ids_are_rejected(invalid_id):
    call_by_field = {
        r"paths\[1\]": lambda: request_from_paths("ada", [[1, 2], [2, invalid_id]]),
        r"edges\[0\].target": lambda: request_from_paths("ada", [], edges=[{"source": 1, "target": invalid_id}]),
        "agent_id": lambda: Ranker().profile(invalid_id),
    }
    if isinstance(invalid_id, float | bytes):
        call_by_field["graph"] = lambda: request_from_networkx("ada", nx.DiGraph([("a", invalid_id)]), ["a"])
    for field, call in call_by_field.items():
        with pytest.raises(InvalidMessage, match=f"^{field}: .* is not an id"):
            call()


@pytest.mark.parametrize(
    "node_id", [Enum("Topic", {"A": "a"}).A, Decimal(7), UUID(int=7), np.str_("a"), np.int8(7), NOON]
)
def test_request_builder_formats_an_id_like_the_message_encoder(node_id):
    (expected_result,) = rank_nodes({"id": node_id}).primaries
    ranking = pathrank.rank(request_from_paths("ada", [["r", node_id]]))
    assert ranking.related[0].id == expected_result.id


@pytest.mark.parametrize("units_per_second", [10**6, 10**9])
def test_microsecond_and_nanosecond_timestamps_are_rejected(units_per_second):
    epoch_seconds = int(NOON.timestamp())
    invalid_timestamp = epoch_seconds * units_per_second
    ranking = rank_nodes(
        {"id": "a", "published_at": epoch_seconds * 1000}, {"id": "b", "published_at": invalid_timestamp}
    )
    assert ranking.error.startswith("nodes[1].published_at")
    assert "not a finer unit" in ranking.error
    with pytest.raises(InvalidMessage, match=r"^at: .*not a finer unit"):
        Ranker(at=invalid_timestamp)


def test_naive_datetime_is_rejected_as_the_fixed_time():
    with pytest.raises(InvalidMessage, match="at: has no time zone"):
        Ranker(at=NAIVE_NOON)


@pytest.mark.parametrize(
    "timestamp",
    [
        np.datetime64("2027-01-04T12", "ns"),
        np.datetime64("2027-01-04T12"),
        FakePandasTimestamp(2027, 1, 4, 12, tzinfo=UTC),
        FakeNeo4jDateTime(),
    ],
)
def test_numpy_pandas_and_neo4j_timestamps_are_accepted(timestamp):
    ranker = Ranker([make_event("ada", timestamp=timestamp)], at=NOON)
    assert ranker.profile("ada").weights == {"rust": 3}
    assert Ranker(at=timestamp).now == NOON.timestamp()


def test_numpy_values_are_accepted_and_nan_is_absent():
    nodes = [{"id": np.int64(1), "similarity": np.float32(0.5)}, {"id": np.str_("b"), "similarity": np.float64("nan")}]
    ranking = rank_nodes(*nodes, query_embedding=np.ones(3), min_score=0.25)
    assert [(result.id, result.score) for result in ranking.primaries] == [("1", 0.5), ("b", 0.25)]


def test_any_collection_is_encoded_as_a_list():
    ranking = pathrank.rank({"agent_id": "ada", "nodes": {"a": {"id": "a"}}.values(), "exclude": {"b": 1}.keys()})
    assert [result.id for result in ranking.primaries] == ["a"]
