"""The keys of path memory, which holds an agent's decayed sums of positive and negative ratings.

A rating is added to the sums of several keys: hashes of the path, of its sequence of relations, and of the parts of
both. It therefore also informs the model about paths that have only a part in common with the rated one.

The keys are stored in Redis, so a change to how they are computed is a change to the state format.
"""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from pathrank_models.arrays import FloatArray, mark_run_starts
from pathrank_models.graph.paths import Paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.inbound import MAX_HOPS

MemoryKeys = NDArray[np.uint64]

# The columns of a path's keys. The first two cover the full path: its nodes and relations, and its relations alone.
PATH_COLUMN = 0
PATTERN_COLUMN = 1
FULL_PATH_COLUMNS = slice(0, 2)
# Three blocks of MAX_HOPS columns follow: each hop's edge, its relation, and its relation paired with the previous one.
# Beyond the last hop of a path the key is 0, which never has a sum.
PER_HOP_COLUMNS = slice(2, 2 + 3 * MAX_HOPS)
_COLUMN_COUNT = PER_HOP_COLUMNS.stop

# A key is a linear combination of CRC-32 values modulo 2**64. Each position has its own multiplier: a distinct power of
# the odd constant of Fibonacci hashing.
_MULTIPLIERS = np.cumprod(np.full(2 * MAX_HOPS + 7, np.uint64(0x9E3779B97F4A7C15)))
_PATH_RELATION_MULTIPLIERS = _MULTIPLIERS[:MAX_HOPS]
_PATH_NODE_MULTIPLIERS = _MULTIPLIERS[MAX_HOPS : 2 * MAX_HOPS + 1]
(
    _EDGE_SOURCE_MULTIPLIER,
    _EDGE_TARGET_MULTIPLIER,
    _EDGE_RELATION_MULTIPLIER,
    _RELATION_MULTIPLIER,
    _PAIR_SECOND_MULTIPLIER,
    _PAIR_FIRST_MULTIPLIER,
) = _MULTIPLIERS[2 * MAX_HOPS + 1 :]
# Greater than every key, because each byte of a key is an ASCII character.
_SENTINEL_KEY = np.uint64(2**64 - 1)


def compute_path_keys(graph: RequestGraph, paths: Paths) -> MemoryKeys:
    """Return the keys of `paths`, with one row per path and the columns that are defined above."""
    node_hashes = _hash_names(graph.node_ids).take(paths.nodes.T)
    relation_hashes = _hash_names(graph.relations).take(paths.edges.T)
    return _combine_hashes(node_hashes, relation_hashes).T


def compute_feedback_keys(path: Sequence[str], relations: Sequence[str]) -> list[str]:
    """Return the distinct keys that a rating of `path` is added to, as strings. The key of the path itself is first."""
    # Clipping the indexes repeats the trailing 0, which pads the path to its full width.
    node_hashes = _hash_names(path).take(np.arange(MAX_HOPS + 1), mode="clip")
    relation_hashes = _hash_names(relations).take(np.arange(MAX_HOPS), mode="clip")
    keys = _combine_hashes(node_hashes[:, None], relation_hashes[:, None])
    return list(dict.fromkeys(filter(None, format_keys(keys))))


def format_keys(keys: MemoryKeys) -> list[str]:
    """Return `keys` as a flat list of strings of eight ASCII characters. The key 0 becomes the empty string."""
    key_bytes = np.ascontiguousarray(keys, "<u8").ravel().view("S8")
    key_strings: list[str] = key_bytes.astype(str).tolist()
    return key_strings


def get_distinct_keys(keys: MemoryKeys) -> MemoryKeys:
    """Return the distinct values of `keys` as a sorted, one-dimensional array."""
    sorted_keys = np.sort(keys, axis=None)
    return sorted_keys[mark_run_starts(sorted_keys)]


def look_up_sums(keys: MemoryKeys, stored_keys: MemoryKeys, stored_sums: FloatArray) -> FloatArray:
    """Return the positive and the negative sum of each of `keys`, with the shape `(*keys.shape, 2)`.

    `stored_sums` has one such pair for each of `stored_keys`. The sums of any other key are 0.
    """
    order = stored_keys.argsort()
    # The sentinel keeps every search result in bounds, and its row of zeros is the result for missing keys.
    sorted_keys = np.append(stored_keys[order], _SENTINEL_KEY)
    sorted_sums = np.concatenate((stored_sums[order], np.zeros((1, 2))))
    insertion_rows = sorted_keys.searchsorted(keys)
    rows = np.where(sorted_keys[insertion_rows] == keys, insertion_rows, -1)
    sums: FloatArray = sorted_sums.take(rows, axis=0)
    return sums


def _hash_names(names: Sequence[str]) -> MemoryKeys:
    """Return a nonzero hash of each name, followed by a 0 that the padding index -1 selects."""
    hashes = np.zeros(len(names) + 1, np.uint64)
    checksums = np.fromiter(map(crc32, map(str.encode, names)), np.uint64, len(names))
    hashes[:-1] = checksums + np.uint64(1)
    return hashes


def _combine_hashes(node_hashes: MemoryKeys, relation_hashes: MemoryKeys) -> MemoryKeys:
    """Compute keys from the padded hashes of nodes and relations. All three arrays have one column per path."""
    keys = np.empty((_COLUMN_COUNT, node_hashes.shape[1]), np.uint64)
    keys[PATTERN_COLUMN] = _PATH_RELATION_MULTIPLIERS @ relation_hashes
    keys[PATH_COLUMN] = keys[PATTERN_COLUMN] + _PATH_NODE_MULTIPLIERS @ node_hashes

    # These are views, so the assignments below write to `keys`.
    per_hop_keys = keys[PER_HOP_COLUMNS].reshape(3, *relation_hashes.shape)
    edge_keys, relation_keys, pair_keys = per_hop_keys
    edge_keys[:] = (
        node_hashes[:-1] * _EDGE_SOURCE_MULTIPLIER
        + node_hashes[1:] * _EDGE_TARGET_MULTIPLIER
        + relation_hashes * _EDGE_RELATION_MULTIPLIER
    )
    relation_keys[:] = relation_hashes * _RELATION_MULTIPLIER
    pair_keys[:] = relation_hashes * _PAIR_SECOND_MULTIPLIER
    pair_keys[1:] += relation_hashes[:-1] * _PAIR_FIRST_MULTIPLIER

    # Mix the high bits into the low bits. Then map each byte to 0x40-0x7F, so that a key is also an ASCII string.
    keys ^= keys >> np.uint64(29)
    keys &= np.uint64(0x3F3F3F3F3F3F3F3F)
    keys |= np.uint64(0x4040404040404040)
    # The relation hash of a padding hop is 0, which sets the keys of that hop to 0.
    per_hop_keys *= np.minimum(relation_hashes, np.uint64(1))
    return keys
