"""Converts the path model's inputs to a table with one row per candidate node, for a learner such as LightGBM."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.pipeline import ScoredRequest
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.encoding import ModelInputs, encode_model_inputs
from pathrank_models.ssm.features.query import get_query_size
from pathrank_models.training.dataset import Dataset
from pathrank_models.training.vocabulary import learn_vocabulary
from pathrank_schemas.inbound import MAX_HOPS


@dataclass(frozen=True)
class TableEncoder:
    """Encodes an example that the pattern statistics of `vocabulary` did not count."""

    vocabulary: Vocabulary

    @property
    def query_size(self) -> int:
        """The number of trailing columns that hold the query vector."""
        return get_query_size(self.vocabulary)

    def __call__(self, example: LabeledExample) -> np.ndarray:
        inputs = encode_model_inputs(InferenceBatch([example.scored]), self.vocabulary, [example.path_memory])
        return _tabulate_inputs(example.scored, inputs, self.vocabulary)


def build_input_tables(training_examples: list[LabeledExample]) -> tuple[list[np.ndarray], TableEncoder]:
    """Return the table of each training example, with out-of-fold pattern statistics, and an encoder for others.

    Each example has at least one path, and complete labels: its `shown` is None.
    """
    dataset = Dataset(learn_vocabulary(example.scored.traversal.request for example in training_examples))
    for example in training_examples:
        dataset.add_example(example)
    vocabulary = dataset.add_pattern_statistics()
    tables = [
        _tabulate_inputs(example.scored, batch.inputs, vocabulary)
        for example, batch in zip(training_examples, dataset.training_set, strict=True)
    ]
    return tables, TableEncoder(vocabulary)


def _tabulate_inputs(scored: ScoredRequest, inputs: ModelInputs, vocabulary: Vocabulary) -> np.ndarray:
    """Return a float32 matrix with shape (node of `scored.related`, feature).

    The columns are, in order: the features of the node's best path at each hop, the score-weighted sums and the
    maxima over all of its paths, its dampening factor, and the query vector.
    """
    # A multi-hot encoding of each edge's node types and relation, with shape (vocabulary row, hop, path).
    one_hot_names = inputs["names"][..., None] == np.arange(1, vocabulary.row_count)
    multi_hot_names = one_hot_names.any(axis=2).transpose(2, 0, 1)
    edge_features = np.concatenate((multi_hot_names, inputs["numbers"], inputs["present"]))
    _, hop_count, path_count = edge_features.shape

    # These arrays have shape (feature, path).
    padded_edge_features = np.pad(edge_features, ((0, 0), (MAX_HOPS - hop_count, 0), (0, 0))).reshape(-1, path_count)
    sequence_features = np.concatenate((padded_edge_features, inputs["context"]))
    summary_features = np.concatenate((edge_features.sum(axis=1), edge_features[:, -1], inputs["context"]))

    # Each node's paths are contiguous and start with its best path, so these rows are also the segment boundaries.
    best_rows = scored.best_path_rows
    feature_blocks = (
        sequence_features[:, best_rows],
        np.add.reduceat(summary_features * scored.paths.score, best_rows, axis=1),
        np.maximum.reduceat(summary_features, best_rows, axis=1),
        # The path model's score is multiplied by the dampening factor, so the trees receive it as a feature.
        [scored.dampening[scored.related] * scored.hub_factors[best_rows]],
        inputs["query"].repeat(len(best_rows), axis=1),
    )
    return np.concatenate(feature_blocks, dtype=np.float32).T
