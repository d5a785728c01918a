import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad

from pathrank_models.ssm import network
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.features.edges import CATEGORICAL_FEATURES, EDGE_FEATURES
from pathrank_models.ssm.features.encoding import compute_memory_keys, encode_model_inputs
from pathrank_models.ssm.outputs import decode_logits, decode_predictions
from pathrank_models.training.differentiable import ArrayOperations
from pathrank_models.training.export.onnx_graph import read_weights
from tests.support.training_traffic import make_scored_request


def encode_random_request(card, path_count, max_hops=5):
    """Return a scored request, its batch, and its model inputs with random path memory."""
    scored = make_scored_request(path_count, max_hops)
    path_memory = np.random.default_rng(0).exponential(size=(*compute_memory_keys(scored).shape, 2))
    batch = InferenceBatch([scored])
    return scored, batch, encode_model_inputs(batch, card.vocabulary, [path_memory])


def compute_reference_outputs(weights, inputs):
    """Return the logit terms from the training backend, and their gradients from autograd."""
    hop_count, path_count, _ = inputs["names"].shape
    category_count = len(CATEGORICAL_FEATURES)
    ops = ArrayOperations(np.array([path_count]))
    embedded = network.embed_categories(ops, weights, inputs["names"])
    embedded_by_category = embedded.reshape(category_count, -1, hop_count * path_count)

    def compute_terms(features):
        embedding_scales = features[:category_count].reshape(category_count, 1, -1)
        scaled_embeddings = (embedded_by_category * embedding_scales).reshape(embedded.shape)
        modified_inputs = inputs | {"numbers": features[category_count:]}
        return network.compute_logit_terms(ops, weights, scaled_embeddings, modified_inputs)

    # The value of a categorical feature is a scale factor of 1 on its embedding.
    unit_scales = np.ones((category_count, hop_count, path_count), np.float32)
    features = np.concatenate((unit_scales, inputs["numbers"]))
    gradients = grad(lambda values: anp.sum(compute_terms(values)))(features)
    return compute_terms(features), gradients * inputs["present"]


@pytest.mark.parametrize(("path_count", "max_hops"), [(1, 5), (2, 5), (7, 1), (50, 2), (200, 3), (200, 5), (1000, 5)])
def test_onnx_scores_and_gradients_equal_the_training_backend(
    pretrained_model, pretrained_session, path_count, max_hops
):
    _, batch, inputs = encode_random_request(pretrained_model.card, path_count, max_hops)
    expected_logits, expected_gradients = compute_reference_outputs(read_weights(pretrained_model.onnx), inputs)
    (expected,) = decode_logits(batch, expected_logits)
    (actual,) = decode_predictions(batch, pretrained_session.run(inputs))

    assert len(actual.path_scores) == path_count
    np.testing.assert_allclose(actual.path_scores, expected.path_scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(actual.node_scores, expected.node_scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(pretrained_session.compute_logits(inputs), expected_logits, rtol=1e-5, atol=1e-5)
    assert np.abs(expected_gradients).max() > 0.01
    np.testing.assert_allclose(pretrained_session.compute_gradients(inputs), expected_gradients, rtol=0, atol=1e-5)


def test_request_without_paths_gets_an_empty_prediction(pretrained_model, pretrained_session):
    _, batch, inputs = encode_random_request(pretrained_model.card, 0)
    (prediction,) = decode_predictions(batch, pretrained_session.run(inputs))
    assert len(prediction.path_scores) == 0
    assert len(prediction.node_scores) == 0
    assert prediction.explanations == []
    assert pretrained_session.compute_gradients(inputs).shape == (12, 1, 0)


@pytest.mark.parametrize("path_count", [200, 1000])
def test_explanation_identifies_the_largest_gradient(pretrained_model, pretrained_session, path_count):
    scored, batch, inputs = encode_random_request(pretrained_model.card, path_count)
    magnitudes = np.abs(pretrained_session.compute_gradients(inputs))
    (prediction,) = decode_predictions(batch, pretrained_session.run(inputs))
    for path_index, explanation in enumerate(prediction.explanations):
        hop_count = scored.paths.hop_counts[path_index]
        path_magnitudes = magnitudes[:, -hop_count:, path_index]
        feature_index = EDGE_FEATURES.index(explanation.dominant_feature)
        assert path_magnitudes[feature_index, explanation.dominant_edge] >= path_magnitudes.max() * 0.9999


def test_crossing_and_length_effects_apply_only_to_affected_paths(pretrained_model, pretrained_session):
    scored, batch, inputs = encode_random_request(pretrained_model.card, 200)
    (prediction,) = decode_predictions(batch, pretrained_session.run(inputs))
    penalties = np.array([explanation.community_crossing_penalty for explanation in prediction.explanations])
    factors = np.array([explanation.hop_count_factor for explanation in prediction.explanations])
    has_crossing = scored.graph.crosses_community[scored.paths.edges].any(axis=1)
    is_single_hop = scored.paths.hop_counts == 1
    assert set(penalties[~has_crossing]) == {0}
    assert set(factors[is_single_hop]) == {1}
    assert np.mean(factors[~is_single_hop] != 1) > 0.9
    # The pretrained model's synthetic users have a negative `crossing_utility`.
    assert np.mean(penalties[has_crossing] > 0) > 0.7


def run_recurrent_scan(weights, embedding_rows, numbers):
    """Encode one unpadded path hop by hop, with an explicit state. Each argument but `weights` has one row a hop."""
    channels_per_head = network.CHANNEL_COUNT // network.HEAD_COUNT
    rate = np.exp(weights["log_rate"].ravel()).repeat(channels_per_head)
    state = np.zeros((network.CHANNEL_COUNT, network.STATE_SIZE))
    window = np.zeros((network.CHANNEL_COUNT, network.KERNEL_SIZE))
    for hop_rows, hop_numbers in zip(embedding_rows, numbers, strict=True):
        embeddings = weights["embeddings"][hop_rows].ravel()
        edge = weights["project_names"] @ embeddings + weights["project_numbers"] @ hop_numbers
        window = np.column_stack((edge, window[:, :-1]))
        x = np.maximum((window * weights["kernel"]).sum(axis=1) + weights["kernel_bias"].ravel(), 0)
        step_logit, b, c = (weights[name] @ x + weights[f"{name}_bias"].ravel() for name in ("step", "b", "c"))
        step = (1 / (1 + np.exp(-step_logit))).repeat(channels_per_head)
        state = np.exp(-rate * step)[:, None] * state + np.outer(step * x, b)
    return state @ c + weights["skip"].ravel() * x


def test_closed_form_equals_the_recurrent_selective_scan(pretrained_model):
    path_count = 30
    scored, _, inputs = encode_random_request(pretrained_model.card, path_count)
    weights = read_weights(pretrained_model.onnx)
    ops = ArrayOperations(np.array([path_count]))
    closed_form = network.encode_paths(
        ops,
        weights,
        embedded=network.embed_categories(ops, weights, inputs["names"]),
        numbers=inputs["numbers"],
        present=inputs["present"],
        bias=weights["kernel_bias"][:, None],
    )
    for path_index, hop_count in enumerate(scored.paths.hop_counts):
        embedding_rows = inputs["names"][-hop_count:, path_index]
        numbers = inputs["numbers"][:, -hop_count:, path_index].T
        expected = run_recurrent_scan(weights, embedding_rows, numbers)
        np.testing.assert_allclose(closed_form[:, path_index], expected, atol=1e-4)
