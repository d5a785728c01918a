"""Encodes labeled examples as the arrays of a training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathrank_models.arrays import FloatArray, IntArray
from pathrank_models.evaluation.examination import Display
from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.ssm.batch import concatenate_indexes
from pathrank_models.ssm.features.context import MEMORY_ROWS
from pathrank_models.ssm.features.encoding import ModelInputs

# The hop axis of each model input that has one. The path axis is always the next one.
_HOP_AXES = {"names": 0, "numbers": 1, "present": 1}
_PATH_AXES = {"context": 1} | {name: hop_axis + 1 for name, hop_axis in _HOP_AXES.items()}


@dataclass(slots=True, kw_only=True)
class TrainingBatch:
    """The model inputs and labels of one or more requests, with their paths and their end nodes concatenated."""

    # They omit `owners`, as training uses `path_counts` instead.
    inputs: ModelInputs
    # For each request, its number of paths.
    path_counts: IntArray
    # For each path, the index of its end node in `node_targets`.
    end_node_indexes: IntArray
    # For each path, its rating, or 0 if it is unrated.
    ratings: FloatArray
    # For each end node, its share of the positive ratings of its request.
    node_targets: FloatArray
    # For each end node, the position at which it was shown, or `NO_POSITION`.
    positions: IntArray
    # For each request, its end nodes that have a position.
    displays: list[Display]

    @classmethod
    def from_example(cls, example: LabeledExample, all_inputs: ModelInputs) -> TrainingBatch:
        """Return a batch of one request. It omits the candidates that the user cannot have seen, as they have no label.

        `all_inputs` is the encoding of all candidates of the request, as each one's features depend on the others.
        """
        scored = example.scored
        is_exposed_node = example.is_exposed
        is_exposed_path = is_exposed_node[scored.end_node_indexes]
        inputs = {name: all_inputs[name].compress(is_exposed_path, axis) for name, axis in _PATH_AXES.items()}
        exposed_node_indexes = is_exposed_node.cumsum() - 1
        gains = example.gains[is_exposed_node]
        return cls(
            inputs=inputs | {"query": all_inputs["query"]},
            path_counts=np.array([np.count_nonzero(is_exposed_path)]),
            end_node_indexes=exposed_node_indexes[scored.end_node_indexes[is_exposed_path]],
            ratings=np.nan_to_num(example.ratings[is_exposed_path]),
            node_targets=gains / (gains.sum() or 1.0),
            positions=example.positions[is_exposed_node],
            displays=[example.build_display()],
        )

    @classmethod
    def concatenate(cls, batches: Sequence[TrainingBatch]) -> TrainingBatch:
        """Return one batch of the requests of `batches`, padded to the longest path."""
        hop_count = max(len(batch.inputs["names"]) for batch in batches)
        inputs = {name: np.hstack([batch.inputs[name] for batch in batches]) for name in ("context", "query")}
        for name, hop_axis in _HOP_AXES.items():
            padded_arrays = [_pad_front(batch.inputs[name], hop_axis, hop_count) for batch in batches]
            inputs[name] = np.concatenate(padded_arrays, axis=_PATH_AXES[name])
        node_counts = [len(batch.node_targets) for batch in batches]
        return cls(
            inputs=inputs,
            path_counts=np.concatenate([batch.path_counts for batch in batches]),
            end_node_indexes=concatenate_indexes([batch.end_node_indexes for batch in batches], node_counts),
            ratings=np.concatenate([batch.ratings for batch in batches]),
            node_targets=np.concatenate([batch.node_targets for batch in batches]),
            positions=np.concatenate([batch.positions for batch in batches]),
            displays=[display for batch in batches for display in batch.displays],
        )

    def drop_path_memory(self, probability: float, rng: np.random.Generator) -> None:
        """Zero the path memory features of each request with `probability`, as for an agent without feedback."""
        is_kept = rng.random(len(self.path_counts)) >= probability
        self.inputs["context"][MEMORY_ROWS] *= is_kept.repeat(self.path_counts)


def _pad_front(array: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Prepend zeros along `axis` until it has `size` entries."""
    if array.shape[axis] == size:
        return array
    padding_shape = list(array.shape)
    padding_shape[axis] = size - array.shape[axis]
    return np.concatenate((np.zeros(padding_shape, array.dtype), array), axis)
