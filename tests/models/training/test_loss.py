import numpy as np
import pytest
from autograd import grad

from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import UNKNOWN_ROW, Vocabulary
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.loss import PATH_LOSS_WEIGHT, compute_batch_loss, compute_listnet_loss
from pathrank_models.training.weights import initialize_weights
from tests.support.training_traffic import make_scored_request


def make_label_batch(ratings, node_targets):
    """Return a batch of one request without model inputs, in which each path has its own end node."""
    return TrainingBatch(
        inputs={},
        path_counts=np.array([len(ratings)]),
        end_node_indexes=np.arange(len(ratings)),
        ratings=np.array(ratings, float),
        node_targets=np.array(node_targets, float),
        positions=np.arange(len(ratings)),
        displays=[],
    )


def test_loss_orders_an_unrated_path_between_positive_and_negative_paths():
    batch = make_label_batch(ratings=[1, 0, -1], node_targets=[1, 0, 0])
    positive_update, unrated_update, negative_update = -grad(compute_listnet_loss)(np.zeros(3), batch)
    assert positive_update > 0 > unrated_update > negative_update


def test_positively_rated_nodes_do_not_compete():
    batch = make_label_batch(ratings=[1, 1, 0], node_targets=[0.5, 0.5, 0])
    # The third path has negligible odds and the total odds are equal, so only the path-level loss differs.
    even_loss = compute_listnet_loss(np.log([0.5, 0.5, 1e-9]), batch)
    uneven_loss = compute_listnet_loss(np.log([0.9, 0.1, 1e-9]), batch)
    assert uneven_loss - even_loss == pytest.approx(PATH_LOSS_WEIGHT * np.log(0.5 / np.sqrt(0.9 * 0.1)), abs=1e-6)


def test_batch_loss_is_the_mean_of_request_losses():
    vocabulary = Vocabulary(node_types=["tool"], relations=["uses"], signals=[], embedding_size=8)
    batches = []
    for path_count, max_hops in (9, 1), (30, 5), (12, 3):
        scored = make_scored_request(path_count, max_hops, seed=path_count)
        example = LabeledExample(scored, path_memory=None, feedback=[], ratings=np.resize([1, np.nan, -1], path_count))
        batches.append(TrainingBatch.from_example(example, encode_model_inputs(InferenceBatch([scored]), vocabulary)))
    rng = np.random.default_rng(0)
    initial_weights = initialize_weights(vocabulary, rng)
    weights = {name: value + rng.normal(0, 0.05, value.shape) for name, value in initial_weights.items()}
    weights["embeddings"][UNKNOWN_ROW] = 0

    curve = np.ones(1)
    expected = np.mean([compute_batch_loss(weights, batch, curve) for batch in batches])
    assert compute_batch_loss(weights, TrainingBatch.concatenate(batches), curve) == pytest.approx(expected)
