"""Exports pathrank's weights with the textbook form of the selective scan.

pathrank evaluates the scan in closed form. This version unrolls the recurrence over five hops and keeps its state.
"""

from unittest.mock import patch

import numpy as np

from pathrank_models.ssm import network
from pathrank_models.ssm.features.edges import NUMERIC_FEATURES
from pathrank_models.ssm.network import CHANNEL_COUNT, HEAD_COUNT, KERNEL_SIZE, STATE_SIZE, Operations, Tensor, Tensors
from pathrank_models.training.export.onnx_graph import export_onnx, read_weights
from pathrank_schemas.inbound import MAX_HOPS


def export_textbook_scan(onnx_bytes: bytes) -> bytes:
    """Return an ONNX model with the weights of `onnx_bytes`. Its inputs must be padded to MAX_HOPS hops."""
    with patch.object(network, "encode_paths", _encode_paths_recurrently):
        return export_onnx(read_weights(onnx_bytes))


def _encode_paths_recurrently(
    ops: Operations, weights: Tensors, *, embedded: Tensor, numbers: Tensor, present: Tensor, bias: Tensor
) -> Tensor:
    """Compute the same (channel, path) tensor as `network.encode_paths`, one hop at a time.

    The recurrence is h[t] = exp(-rate * step[t]) * h[t-1] + step[t] * B[t] x[t], and the output is C[last] h[last].
    """
    _, hop_count, path_count = numbers.shape
    lag_matrices = np.stack([np.eye(MAX_HOPS, k=-lag, dtype=np.float32).ravel() for lag in range(KERNEL_SIZE)])
    categorical_projection = weights["project_names"] @ embedded
    numeric_projection = weights["project_numbers"] @ numbers.reshape(len(NUMERIC_FEATURES), -1)
    edges = categorical_projection + numeric_projection
    full_convolution = (weights["kernel"] @ lag_matrices).reshape(CHANNEL_COUNT, MAX_HOPS, MAX_HOPS)
    convolution = ops.slice_top_left(full_convolution, hop_count)
    activations = ops.relu(convolution @ edges.reshape(CHANNEL_COUNT, hop_count, path_count) + bias)
    negative_rate = (ops.exp(weights["log_rate"]) * np.float32(-1)).reshape(HEAD_COUNT, 1, 1, 1)

    # The state has shape (head, channel within the head, state, path).
    state = None
    # The tracer has no indexing operation, so a one-hot row vector selects each hop.
    for hop_selector in np.eye(MAX_HOPS, dtype=np.float32)[:, None]:
        x = (hop_selector @ activations).reshape(CHANNEL_COUNT, path_count)
        step = ops.sigmoid(weights["step"] @ x + weights["step_bias"])
        step = step * (hop_selector @ present).reshape(1, path_count)
        step = step.reshape(HEAD_COUNT, 1, 1, path_count)
        b = (weights["b"] @ x + weights["b_bias"]).reshape(1, 1, STATE_SIZE, path_count)
        state_input = x.reshape(HEAD_COUNT, CHANNEL_COUNT // HEAD_COUNT, 1, path_count) * step * b
        state = state_input if state is None else state * ops.exp(step * negative_rate) + state_input
    c = (weights["c"] @ x + weights["c_bias"]).reshape(1, 1, STATE_SIZE, path_count)
    output = (state * c).sum(axis=2, keepdims=False).reshape(CHANNEL_COUNT, path_count)
    return output + x * weights["skip"]
