"""The parameterization that the optimizer updates: the initial weights plus one flat vector of scaled deltas."""

from collections.abc import Sequence

import numpy as np

from pathrank_models.arrays import Float32Array
from pathrank_models.ssm.batch import build_consecutive_slices
from pathrank_models.ssm.network import Tensor
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.differentiable import take_slice
from pathrank_models.training.export.onnx_graph import Weights

# Like a Gaussian prior, the weight decay is inversely proportional to the number of training requests, within a range.
WEIGHT_DECAY_REQUESTS = 800
MIN_WEIGHT_DECAY = 0.05
MAX_WEIGHT_DECAY = 1.0
MIN_EMBEDDING_WEIGHT_DECAY = 0.5

# Input statistics are estimated from at most this many requests.
_MAX_SAMPLE_SIZE = 500
# Context features are scaled to the target. The minimum bounds the scale of a feature that is nearly constant.
_TARGET_STANDARD_DEVIATION = 0.5
_MIN_STANDARD_DEVIATION = 0.25
# The weight matrices that multiply the context, and the bias that is added to each product.
_CONTEXT_LAYERS = {"head_context": "head_bias", "direct": "out_bias"}


class WeightDeltas:
    """Maps a flat vector of `size` deltas to weights, scaled so that one learning rate suits every input."""

    def __init__(self, initial_weights: Weights, training_set: Sequence[TrainingBatch]) -> None:
        self._initial_weights = initial_weights
        self._weight_decay = min(max(WEIGHT_DECAY_REQUESTS / len(training_set), MIN_WEIGHT_DECAY), MAX_WEIGHT_DECAY)
        weight_sizes = [value.size for value in initial_weights.values()]
        self.size = sum(weight_sizes)
        self._slices = dict(zip(initial_weights, build_consecutive_slices(weight_sizes), strict=True))

        stride = len(training_set) // _MAX_SAMPLE_SIZE + 1
        sample = training_set[::stride]
        context = np.hstack([batch.inputs["context"] for batch in sample])
        self._context_mean = context.mean(axis=1, keepdims=True, dtype=float).astype(np.float32)
        self._context_scale = _TARGET_STANDARD_DEVIATION / np.maximum(context.std(axis=1), _MIN_STANDARD_DEVIATION)
        # Adam moves all weights at a similar rate, so the effect of a step grows with the query's L1 norm.
        # Without this scale, the model would overfit a dense query embedding long before it learned a sparse one.
        queries = np.hstack([batch.inputs["query"] for batch in sample])
        self._query_scale = 1 / np.abs(queries).sum(axis=0).max(initial=1)

    def compute_weight_decay(self, deltas: Float32Array) -> Float32Array:
        """Return the weight decay term to subtract from `deltas`, before multiplication by the learning rate.

        Weights decay toward their initial values. Embeddings decay toward zero, so that an uninformative node type
        or relation gets no attribution.
        """
        decay = self._weight_decay * deltas
        embedding_slice = self._slices["embeddings"]
        embeddings = deltas[embedding_slice] + self._initial_weights["embeddings"].ravel()
        decay[embedding_slice] = max(self._weight_decay, MIN_EMBEDDING_WEIGHT_DECAY) * embeddings
        return decay

    def to_weights(self, deltas: Tensor) -> Weights:
        """Return the initial weights plus the scaled `deltas`. autograd can differentiate the result."""
        deltas_by_name = {
            name: take_slice(deltas, self._slices[name]).reshape(value.shape)
            for name, value in self._initial_weights.items()
        }
        deltas_by_name["query"] = deltas_by_name["query"] * self._query_scale
        # This is equivalent to standardizing the context, but is folded into the weights and costs nothing to serve.
        for matrix_name, bias_name in _CONTEXT_LAYERS.items():
            matrix_delta = deltas_by_name[matrix_name] * self._context_scale
            deltas_by_name[matrix_name] = matrix_delta
            deltas_by_name[bias_name] = deltas_by_name[bias_name] - matrix_delta @ self._context_mean
        return {name: value + deltas_by_name[name] for name, value in self._initial_weights.items()}
