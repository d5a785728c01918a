"""Splits a model call by path length, when the padding that this avoids costs more than the extra calls."""

from collections.abc import Callable

import numpy as np

from pathrank_models.arrays import IntArray
from pathrank_models.ssm.features.encoding import ModelInputs
from pathrank_models.ssm.outputs import DOMINANT_HOP_ROW, DOMINANT_ROW_COUNT, TERM_ROW_COUNT, ModelOutputs

# The fixed cost of one model call, including the copies around it, equals that of computing about this many hops.
_CALL_OVERHEAD_HOPS = 350


def run_in_length_buckets(run_model: Callable[[ModelInputs], ModelOutputs], inputs: ModelInputs) -> ModelOutputs:
    """Return the outputs of `run_model(inputs)`, calling it once for each bucket of paths of similar length."""
    _, max_hop_count, path_count = inputs["present"].shape
    if max_hop_count == 1 or path_count <= _CALL_OVERHEAD_HOPS:
        return run_model(inputs)

    hop_counts = inputs["present"].sum(axis=(0, 1))
    terms = np.empty((TERM_ROW_COUNT, path_count), np.float32)
    dominant = np.empty((DOMINANT_ROW_COUNT, path_count), np.int64)
    completed_hop_count = 0
    for bucket_hop_count in range(1, max_hop_count + 1):
        (path_indexes,) = ((hop_counts > completed_hop_count) & (hop_counts <= bucket_hop_count)).nonzero()
        # Merging these paths into the next bucket costs one padding hop each. The last bucket has no next one.
        min_bucket_size = _CALL_OVERHEAD_HOPS if bucket_hop_count < max_hop_count else 1
        if len(path_indexes) < min_bucket_size:
            continue
        # Paths are padded at the front, so the leading hops of this bucket hold only padding.
        skipped_hop_count = max_hop_count - bucket_hop_count
        bucket_inputs = _select_paths(inputs, path_indexes, skipped_hop_count)
        terms[:, path_indexes], dominant[:, path_indexes] = run_model(bucket_inputs)
        dominant[DOMINANT_HOP_ROW, path_indexes] += skipped_hop_count
        completed_hop_count = bucket_hop_count
    return [terms, dominant]


def _select_paths(inputs: ModelInputs, path_indexes: IntArray, skipped_hop_count: int) -> ModelInputs:
    """Return the inputs of the paths at `path_indexes`, without their first `skipped_hop_count` hops."""
    return {
        "names": inputs["names"][skipped_hop_count:].take(path_indexes, axis=1),
        "numbers": inputs["numbers"][:, skipped_hop_count:].take(path_indexes, axis=2),
        "present": inputs["present"][:, skipped_hop_count:].take(path_indexes, axis=2),
        "context": inputs["context"].take(path_indexes, axis=1),
        "query": inputs["query"],
        "owners": inputs["owners"].take(path_indexes, axis=1),
    }
