"""Initializes the weights of a model, randomly or from a parent model."""

import numpy as np

from pathrank_models.arrays import FloatArray
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.card import UNKNOWN_ROW, Vocabulary
from pathrank_models.ssm.features.context import (
    FIRST_SIGNAL_ROW,
    LOG_DIVISOR,
    STATIC_FEATURE_COUNT,
    StaticRow,
    count_context_features,
)
from pathrank_models.ssm.features.edges import CATEGORICAL_FEATURES, NUMERIC_FEATURES
from pathrank_models.ssm.features.query import get_query_size
from pathrank_models.ssm.network import (
    CHANNEL_COUNT,
    EMBEDDING_WIDTH,
    EVIDENCE_TERM_ROW,
    HEAD_COUNT,
    HIDDEN_SIZE,
    KERNEL_SIZE,
    LOGIT_TERM_COUNT,
    PATH_TERM_ROW,
    STATE_SIZE,
)
from pathrank_models.training.export.onnx_graph import Weights, read_weights


def initialize_weights(vocabulary: Vocabulary, rng: np.random.Generator) -> Weights:
    """Return random weights with which the model ranks almost as the static scorer does.

    The weights of numeric edge features, the query and all context but the static evidence start at zero, so an input
    that never occurs in the training data never affects a score.
    """

    def sample_normal(row_count: int, column_count: int, gain: float = 1.0) -> FloatArray:
        return rng.normal(0, gain / np.sqrt(column_count), (row_count, column_count))

    context_size = count_context_features(vocabulary)
    weights = {
        # The projection of each edge's features to channels.
        "embeddings": sample_normal(vocabulary.row_count, EMBEDDING_WIDTH, gain=0.5),
        "project_names": sample_normal(CHANNEL_COUNT, len(CATEGORICAL_FEATURES) * EMBEDDING_WIDTH),
        "project_numbers": np.zeros((CHANNEL_COUNT, len(NUMERIC_FEATURES))),
        # The causal convolution.
        "kernel": sample_normal(CHANNEL_COUNT, KERNEL_SIZE, gain=1.5),
        "kernel_bias": np.full((CHANNEL_COUNT, 1), 0.1),
        "kernel_query": sample_normal(CHANNEL_COUNT, CHANNEL_COUNT),
        # The selective scan.
        "step": sample_normal(HEAD_COUNT, CHANNEL_COUNT),
        "step_bias": np.zeros((HEAD_COUNT, 1)),
        "log_rate": np.log(np.geomspace(0.1, 2, HEAD_COUNT)).reshape(HEAD_COUNT, 1, 1),
        "b": sample_normal(STATE_SIZE, CHANNEL_COUNT, gain=0.3),
        "b_bias": np.full((STATE_SIZE, 1), STATE_SIZE**-0.5),
        "c": sample_normal(STATE_SIZE, CHANNEL_COUNT, gain=0.3),
        "c_bias": np.full((STATE_SIZE, 1), STATE_SIZE**-0.5),
        "skip": np.full((CHANNEL_COUNT, 1), 0.5),
        # The projection of the query embedding to channels.
        "query": np.zeros((CHANNEL_COUNT, get_query_size(vocabulary))),
        # The scoring head.
        "head_path": sample_normal(HIDDEN_SIZE, CHANNEL_COUNT),
        "head_query": sample_normal(HIDDEN_SIZE, CHANNEL_COUNT),
        "head_context": np.zeros((HIDDEN_SIZE, context_size)),
        "head_bias": sample_normal(HIDDEN_SIZE, 1, gain=0.3),
        "out": sample_normal(LOGIT_TERM_COUNT, HIDDEN_SIZE, gain=0.3),
        "out_bias": np.zeros((LOGIT_TERM_COUNT, 1)),
        # The linear term, from the context directly to the logit terms.
        "direct": np.zeros((LOGIT_TERM_COUNT, context_size)),
    }
    weights["embeddings"][UNKNOWN_ROW] = 0
    weights["head_context"][:, :STATIC_FEATURE_COUNT] = sample_normal(HIDDEN_SIZE, STATIC_FEATURE_COUNT, gain=0.5)
    # The initial odds of a node are its squared relevance, divided among its paths in proportion to their scores.
    weights["out"][EVIDENCE_TERM_ROW] *= 0
    weights["direct"][PATH_TERM_ROW, StaticRow.RELEVANCE_GAP] = 2 * LOG_DIVISOR
    weights["direct"][PATH_TERM_ROW, StaticRow.PATH_SHARE] = LOG_DIVISOR
    return {name: value.astype(np.float32) for name, value in weights.items()}


def inherit_weights(parent: ModelArtifact, vocabulary: Vocabulary, rng: np.random.Generator) -> Weights:
    """Return the weights of `parent`, reinitializing those of the inputs that depend on the vocabulary.

    The reinitialized weights encode the preferences of the parent's users. The same name or embedding dimension may
    also have a different meaning in the new `vocabulary`.
    """
    weights = initialize_weights(vocabulary, rng)
    for name, parent_value in read_weights(parent.onnx).items():
        if name in ("head_context", "direct"):
            weights[name][:, :FIRST_SIGNAL_ROW] = parent_value[:, :FIRST_SIGNAL_ROW]
        elif name not in ("embeddings", "query"):
            weights[name] = parent_value
    return weights
