"""The forward pass of the model, written once: training runs it on arrays, and the exporter traces it into ONNX.

Activations have the shape (channel, hop, path). A path has at most five hops, so every operation that mixes hops is a
small matrix product. The keys of `weights` are stored in the ONNX file; `training.weights` lists their shapes.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from pathrank_models.ssm.features.context import LOG_DIVISOR, StaticRow
from pathrank_models.ssm.features.edges import CATEGORICAL_FEATURES, NUMERIC_FEATURES
from pathrank_schemas.inbound import MAX_HOPS

# A numpy array, an array that autograd traces, or a symbolic value in an ONNX graph.
Tensor = Any
Tensors = Mapping[str, Tensor]

# The length of the learned vector of a node type or a relation.
EMBEDDING_WIDTH = 16
# The number of channels of each hop, and the length of a path's encoding.
CHANNEL_COUNT = 32
# The number of consecutive hops that the causal convolution reads.
KERNEL_SIZE = 3
# The length of the SSM state of each channel.
STATE_SIZE = 16
# The number of channel groups. The channels of a group share a step size and a decay rate.
HEAD_COUNT = 4
# The width of the hidden layer of the scoring head.
HIDDEN_SIZE = 64

# The rows of the result of `compute_logit_terms`.
PATH_TERM_ROW = 0
EVIDENCE_TERM_ROW = 1
LOGIT_TERM_COUNT = 2

# Row `lag` is a flattened (hop, hop) matrix that delays a sequence by `lag` hops.
_SHIFT_MATRICES = np.stack([np.eye(MAX_HOPS, k=-lag, dtype=np.float32).ravel() for lag in range(KERNEL_SIZE)])
# Multiplying by this matrix gives, for each hop, the sum over all later hops.
_LATER_HOPS_MASK = np.triu(np.ones((MAX_HOPS, MAX_HOPS), np.float32), 1)


class Operations(Protocol):
    """The operations that a backend provides, beside its tensors' `+`, `*`, `@`, `T`, `shape`, `reshape` and `sum`."""

    def relu(self, x: Tensor) -> Tensor: ...

    def sigmoid(self, x: Tensor) -> Tensor: ...

    def exp(self, x: Tensor) -> Tensor: ...

    def gather_rows(self, table: Tensor, indexes: Tensor) -> Tensor:
        """Return the row of `table` for each of `indexes`, with the shape (*indexes.shape, column)."""

    def select_last_hop(self, x: Tensor) -> Tensor:
        """Reduce (channel, hop, path) to (channel, path) by taking the last hop."""

    def slice_top_left(self, matrices: Tensor, size: Any) -> Tensor:
        """Return the first `size` entries along each of the last two axes."""

    def broadcast_to_paths(self, by_request: Tensor) -> Tensor:
        """Expand (channel, request) to (channel, path) by repeating each request's column for its paths."""


def embed_categories(ops: Operations, weights: Tensors, embedding_rows: Tensor) -> Tensor:
    """Look up and stack the embeddings of the three categorical features of each edge.

    `embedding_rows` is the `names` input. The result has the shape (3 * EMBEDDING_WIDTH, hop * path).
    """
    embeddings = ops.gather_rows(weights["embeddings"], embedding_rows)
    return embeddings.reshape(-1, len(CATEGORICAL_FEATURES) * EMBEDDING_WIDTH).T


def compute_logit_terms(ops: Operations, weights: Tensors, embedded: Tensor, inputs: Tensors) -> Tensor:
    """Return two terms for each path, with the shape (2, path): the path term and the evidence term.

    The logit of a path is its path term plus the evidence terms of all paths that share its end node.
    `embedded` is the result of `embed_categories`, and `inputs` are the model inputs by name.
    """
    context = inputs["context"]
    query = weights["query"] @ inputs["query"]
    # The query shifts the biases of the convolution and of the head, so it can select which edges activate them.
    kernel_bias = ops.broadcast_to_paths(weights["kernel_query"] @ query + weights["kernel_bias"])
    head_bias = ops.broadcast_to_paths(weights["head_query"] @ query + weights["head_bias"])

    encoded_paths = encode_paths(
        ops,
        weights,
        embedded=embedded,
        numbers=inputs["numbers"],
        present=inputs["present"],
        bias=kernel_bias.reshape(CHANNEL_COUNT, 1, -1),
    )
    conditioned_paths = encoded_paths * ops.broadcast_to_paths(query + np.float32(1))

    hidden_from_path = weights["head_path"] @ conditioned_paths
    hidden_from_context = weights["head_context"] @ context + head_bias
    hidden = ops.relu(hidden_from_path + hidden_from_context)
    residual_terms = weights["out"] @ hidden
    # The linear term is initialized to the static score, so the rest of the network learns only a correction.
    linear_terms = weights["direct"] @ context + weights["out_bias"]
    terms = residual_terms + linear_terms

    # The paths to one node are correlated, so each evidence term is divided by the square root of their count.
    # The context holds the logarithm of that count.
    exponents = np.zeros((LOGIT_TERM_COUNT, context.shape[0]), np.float32)
    exponents[EVIDENCE_TERM_ROW, StaticRow.PATH_COUNT] = -0.5 * LOG_DIVISOR
    return terms * ops.exp(exponents @ context)


def encode_paths(
    ops: Operations, weights: Tensors, *, embedded: Tensor, numbers: Tensor, present: Tensor, bias: Tensor
) -> Tensor:
    """Encode each path's edges by a causal convolution and a selective scan. Return the shape (channel, path).

    `numbers` and `present` are the model inputs of those names, and `bias` is the bias of the convolution.
    With x as the output of the convolution, the scan is

        state[t] = exp(-rate * step[t]) * state[t - 1] + step[t] * B[t] x[t]
        y = C[last] state[last] + skip * x[last]

    Each head has a single rate, so y is a weighted sum of x over the hops. It is computed in that closed form, and
    the state is never materialized.
    """
    _, hop_count, path_count = numbers.shape
    projected_categories = weights["project_names"] @ embedded
    projected_numbers = weights["project_numbers"] @ numbers.reshape(len(NUMERIC_FEATURES), -1)
    edges = projected_categories + projected_numbers

    # The convolution of each channel is a product with a banded lower triangular (hop, hop) matrix.
    full_convolution = (weights["kernel"] @ _SHIFT_MATRICES).reshape(CHANNEL_COUNT, MAX_HOPS, MAX_HOPS)
    convolution = ops.slice_top_left(full_convolution, hop_count)
    x = ops.relu(convolution @ edges.reshape(CHANNEL_COUNT, hop_count, path_count) + bias)
    flat_x = x.reshape(CHANNEL_COUNT, -1)
    last_x = ops.select_last_hop(x)

    # The scan is selective because step, B and C depend on x. A padding hop has step 0, so it contributes nothing.
    flat_step = ops.sigmoid(weights["step"] @ flat_x + weights["step_bias"])
    step = flat_step.reshape(HEAD_COUNT, hop_count, path_count) * present
    b = (weights["b"] @ flat_x + weights["b_bias"]).reshape(STATE_SIZE, hop_count, path_count)
    c = (weights["c"] @ last_x + weights["c_bias"]).reshape(STATE_SIZE, 1, path_count)

    later_step_sums = ops.slice_top_left(_LATER_HOPS_MASK, hop_count) @ step
    negative_rate = ops.exp(weights["log_rate"]) * np.float32(-1)
    decay = ops.exp(later_step_sums * negative_rate)
    hop_weights = decay * step * (b * c).sum(axis=0, keepdims=True)

    x_by_head = x.reshape(HEAD_COUNT, CHANNEL_COUNT // HEAD_COUNT, hop_count, path_count)
    weighted_x = x_by_head * hop_weights.reshape(HEAD_COUNT, 1, hop_count, path_count)
    scan_output = weighted_x.sum(axis=2, keepdims=False).reshape(CHANNEL_COUNT, path_count)
    return scan_output + last_x * weights["skip"]
