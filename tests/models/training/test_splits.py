from random import Random

import pytest

from pathrank_models.training.splits import compute_query_key, split_requests
from pathrank_schemas.inbound import Edge, Request


def build_request(index, **fields):
    return Request(request_id=f"request-{index}", agent_id=f"agent-{index}", **fields)


def test_distinct_queries_are_split_by_time():
    split = split_requests([build_request(index, query=f"question {index}") for index in range(200)])

    assert split.holdout_start == 170
    assert split.validation_indexes == set(range(150, 170))


@pytest.mark.parametrize("field", ["query", "query_embedding", "roots"])
def test_no_validation_query_is_trained_on(field):
    rng = Random(0)
    query_numbers = [rng.randrange(300) for _ in range(1000)]
    values = [{"query": f"q{n}", "query_embedding": [1.0, n], "roots": [f"n{n}"]}[field] for n in query_numbers]

    split = split_requests([build_request(index, **{field: value}) for index, value in enumerate(values)])

    training_indexes = set(range(split.holdout_start)) - split.validation_indexes
    assert 100 <= len(split.validation_indexes) <= 110
    assert {query_numbers[index] for index in split.validation_indexes}.isdisjoint(
        query_numbers[index] for index in training_indexes
    )


def test_frequent_queries_stay_in_the_training_set():
    split = split_requests([build_request(index, query=f"question {index % 3}") for index in range(200)])

    assert split.validation_indexes == set(range(150, 170))


def test_requests_with_one_embedding_differ_by_their_start_nodes():
    def compute_key(start_id):
        edges = [Edge(source=start_id, target="end")]
        return compute_query_key(build_request(0, query_embedding=[0.0, 1.0], edges=edges, paths=[[0]]))

    assert compute_key("a") == compute_key("a")
    assert compute_key("a") != compute_key("b")
