from random import Random

import numpy as np
import pytest
from msgspec.structs import astuple, replace

from pathrank_models.ssm.batch import TARGET_BATCH_COST, InferenceBatch, split_into_batches
from pathrank_models.ssm.features.encoding import compute_memory_keys, encode_model_inputs
from pathrank_models.ssm.inference import predict_batch, predict_request
from pathrank_models.ssm.padding import run_in_length_buckets
from tests.support.training_traffic import make_scored_request


def make_mixed_batch(seed):
    """Return a batch and its path memories. The requests vary in size, path length, query, signals and memory."""
    rng = Random(seed)
    requests = []
    path_memories = []
    for index in range(rng.randint(2, 8)):
        scored = make_scored_request(rng.choice([0, 1, 3, 40]), max_hops=rng.randint(1, 5), seed=10 * seed + index)
        scored.traversal.timestamp += rng.uniform(0, 1e7)
        if rng.random() < 0.5:
            scored.traversal.request.query_embedding = rng.choice([None, [1.0, 2.0]])
        scored.graph.signals = [{"bm25": rng.uniform(0, 10**index)} for _ in scored.graph.node_ids]
        scored.graph.edge_signals = [*({"overlap": rng.random()} for _ in scored.graph.relations), None]
        scored.graph.texts = [*(rng.choice(["red", "green", None]) for _ in scored.graph.node_ids), None]
        scored.traversal.request.query = rng.choice([None, "red", "red green"])
        requests.append(scored)
        path_memory = np.random.default_rng(seed).exponential(index + 1, (*compute_memory_keys(scored).shape, 2))
        path_memories.append(rng.choice([None, path_memory]))
    return InferenceBatch(requests), path_memories


@pytest.mark.parametrize("seed", range(20))
def test_batched_inputs_equal_single_request_inputs(pretrained_model, trained_model, seed):
    batch, path_memories = make_mixed_batch(seed)
    vocabulary = replace(
        trained_model.card.vocabulary,
        node_types=pretrained_model.card.vocabulary.node_types[:2],
        relations=pretrained_model.card.vocabulary.relations,
        signals=["bm25"],
        edge_signals=["overlap"],
        has_coverage=True,
    )
    batched = encode_model_inputs(batch, vocabulary, path_memories)
    for index, (scored, path_slice) in enumerate(zip(batch.requests, batch.path_slices, strict=True)):
        single = encode_model_inputs(InferenceBatch([scored]), vocabulary, [path_memories[index]])
        hop_padding = (batch.max_hop_count - len(single["names"]), 0)
        expected_names = np.pad(single["names"], (hop_padding, (0, 0), (0, 0)))
        assert np.array_equal(batched["names"][:, path_slice], expected_names)
        for name in "numbers", "present":
            expected = np.pad(single[name], ((0, 0), hop_padding, (0, 0)))
            np.testing.assert_allclose(batched[name][..., path_slice], expected)
        np.testing.assert_allclose(batched["context"][:, path_slice], single["context"], atol=1e-6)
        assert np.array_equal(batched["query"][:, [index]], single["query"])


@pytest.mark.parametrize("seed", range(20))
def test_batched_predictions_equal_single_request_predictions(pretrained_model, pretrained_session, seed):
    batch, path_memories = make_mixed_batch(seed)
    predictions = predict_batch(pretrained_session, pretrained_model.card, batch, path_memories)
    for scored, path_memory, batched in zip(batch.requests, path_memories, predictions, strict=True):
        single = predict_request(pretrained_session, pretrained_model.card, scored, path_memory)
        np.testing.assert_allclose(batched.path_scores, single.path_scores, rtol=1e-4)
        np.testing.assert_allclose(batched.node_scores, single.node_scores, rtol=1e-4)
        for actual, expected in zip(batched.explanations, single.explanations, strict=True):
            assert astuple(actual) == pytest.approx(astuple(expected), abs=1e-4)


def test_batch_ends_at_the_target_cost_without_reading_ahead():
    pending_requests = iter([make_scored_request(TARGET_BATCH_COST // 2 + 1)] * 5)
    first_batch = next(split_into_batches(pending_requests, lambda scored: scored))
    assert len(first_batch) == 2
    remaining_batches = split_into_batches(pending_requests, lambda scored: scored)
    assert [len(batch) for batch in remaining_batches] == [2, 1]


@pytest.mark.parametrize(
    ("request_sizes", "expected_hop_counts"),
    [([(600, 2), (300, 5)], [2, 5]), ([(400, 1), (400, 2), (1500, 5)], [1, 2, 4, 5]), ([(400, 1), (40, 3)], [1, 3])],
)
def test_length_buckets_give_the_outputs_of_a_single_call(
    pretrained_model, pretrained_session, request_sizes, expected_hop_counts
):
    batch = InferenceBatch([make_scored_request(path_count, max_hops) for path_count, max_hops in request_sizes])
    inputs = encode_model_inputs(batch, pretrained_model.card.vocabulary)
    bucket_hop_counts = []
    bucket_path_counts = []

    def run_bucket(bucket_inputs):
        _, hop_count, path_count = bucket_inputs["present"].shape
        bucket_hop_counts.append(hop_count)
        bucket_path_counts.append(path_count)
        return pretrained_session._session.run(None, bucket_inputs)

    terms, dominant = run_in_length_buckets(run_bucket, inputs)
    expected_terms, expected_dominant = pretrained_session._session.run(None, inputs)
    assert bucket_hop_counts == expected_hop_counts
    assert sum(bucket_path_counts) == len(batch.hop_counts)
    np.testing.assert_allclose(terms, expected_terms, atol=1e-5)
    assert np.array_equal(dominant, expected_dominant)
