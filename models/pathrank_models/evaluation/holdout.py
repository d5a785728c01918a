"""A model's holdout set: labeled requests excluded from its training, stored in its artifact for the rollout gates."""

import lzma
import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from msgspec import Struct

from pathrank_models.arrays import FloatArray
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.examples import LabeledExample, score_without_profile
from pathrank_models.evaluation.served import ShownItem
from pathrank_models.pipeline import ScoredRequest
from pathrank_models.profile.path_memory import format_keys
from pathrank_models.ssm.artifact import HOLDOUT_FILE_NAME, ModelError
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import Request

MIN_HOLDOUT_BYTES = 1_000
MAX_HOLDOUT_BYTES = 2_000_000
_MAX_DECOMPRESSED_BYTES = 200_000_000
# Requests repeat each other's nodes, so a large dictionary compresses better than a higher preset does.
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 24}]
# Compressed size is not exactly proportional to the example count, so each retry aims this far below the limit.
_SIZE_MARGIN = 0.95

# The decayed sums of positive and negative ratings, by path memory key. Keys whose sums are both 0 are omitted.
type _SparsePathMemory = dict[str, tuple[float, float]]


class _StoredExample(Struct, array_like=True):
    request: Request
    feedback: Sequence[ValidatedFeedback]
    path_memory: _SparsePathMemory | None
    oldest_timestamp: float
    # Both are absent if the display is unknown, and the example then counts as fully examined.
    shown: Sequence[ShownItem] | None = None
    examination_curve: list[float] | None = None


def pack_holdout(examples: Sequence[LabeledExample], max_bytes: int = MAX_HOLDOUT_BYTES) -> bytes:
    """Serialize `examples` as xz-compressed JSON, dropping them from the front until the result fits in `max_bytes`.

    `max_bytes` is clamped to the range from `MIN_HOLDOUT_BYTES` to `MAX_HOLDOUT_BYTES`.
    """
    max_bytes = min(max(max_bytes, MIN_HOLDOUT_BYTES), MAX_HOLDOUT_BYTES)
    stored_examples = [_build_stored_example(example) for example in examples]
    while True:
        encoded = msgspec.json.encode(stored_examples)
        packed = lzma.compress(encoded, filters=_LZMA_FILTERS)
        size_ratio = max(len(packed) / max_bytes, len(encoded) / _MAX_DECOMPRESSED_BYTES)
        if size_ratio <= 1:
            return packed
        retained_count = int(_SIZE_MARGIN * len(stored_examples) / size_ratio)
        stored_examples = stored_examples[len(stored_examples) - retained_count :]


def unpack_holdout(
    packed: bytes, config: ScoringConfig, forget_times: Mapping[str, float] = {}
) -> list[LabeledExample]:
    """Deserialize a holdout set and score its requests with `config`. Empty `packed` is an empty set.

    `forget_times` maps an agent id to the timestamp of its latest `forget`. Examples that depend on forgotten data are
    omitted. Raises ModelError if `packed` is not a holdout set.
    """
    try:
        encoded = lzma.LZMADecompressor().decompress(packed, _MAX_DECOMPRESSED_BYTES) if packed else b"[]"
        stored_examples = msgspec.json.decode(encoded, type=list[_StoredExample])
    except (lzma.LZMAError, msgspec.DecodeError) as error:
        raise ModelError(f"{HOLDOUT_FILE_NAME} cannot be read: {error}") from None

    examples = []
    for stored in stored_examples:
        if stored.oldest_timestamp <= forget_times.get(str(stored.request.agent_id), -math.inf):
            continue
        try:
            scored = score_without_profile(stored.request, config)
        except InvalidMessage:
            # The request exceeds a limit that was lowered after training, so the ranker would reject it too.
            continue
        path_memory = None if stored.path_memory is None else _expand_path_memory(stored.path_memory, scored)
        example = LabeledExample.from_feedback(
            scored,
            path_memory=path_memory,
            feedback=stored.feedback,
            oldest_timestamp=stored.oldest_timestamp,
            shown=stored.shown,
        )
        if stored.examination_curve:
            example.examination_curve = np.array(stored.examination_curve)
        examples.append(example)
    return examples


def _build_stored_example(example: LabeledExample) -> _StoredExample:
    sparse_memory = None
    if example.path_memory is not None:
        is_nonzero = example.path_memory.any(axis=-1)
        key_names = format_keys(compute_memory_keys(example.scored)[is_nonzero])
        sums = map(tuple, example.path_memory[is_nonzero].round(5).tolist())
        sparse_memory = dict(zip(key_names, sums, strict=True))
    curve = example.examination_curve
    return _StoredExample(
        request=example.scored.traversal.request,
        feedback=example.feedback,
        path_memory=sparse_memory,
        oldest_timestamp=example.oldest_timestamp,
        shown=example.shown,
        examination_curve=None if curve is None else curve.round(4).tolist(),
    )


def _expand_path_memory(sparse_memory: _SparsePathMemory, scored: ScoredRequest) -> FloatArray:
    """Return the path memory of each candidate path of `scored`, with shape (path, key, 2)."""
    keys = compute_memory_keys(scored)
    sums = [sparse_memory.get(key_name, (0.0, 0.0)) for key_name in format_keys(keys)]
    return np.array(sums).reshape(*keys.shape, 2)
