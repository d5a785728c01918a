"""NumPy array types, and the array operations that several modules share.

The arrays of one request are small, so the fixed cost of a NumPy call matters more than its cost per element. Some of
these helpers exist only because they have less overhead than the equivalent NumPy function.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]
ObjectArray = NDArray[np.object_]


def to_float_array(values: Sequence[object]) -> FloatArray:
    """Convert numbers to a one-dimensional array, in which None becomes NaN."""
    return np.fromiter(values, float, len(values))


def to_int_array(values: Iterable[int]) -> IntArray:
    """Convert integers to a read-only, one-dimensional array, in about half the time that `np.array` takes."""
    integers = tuple(values)
    packed = struct.Struct(f"{len(integers)}n").pack(*integers)
    return np.frombuffer(packed, np.intp)


def make_filled_array(shape: int | tuple[int, int], value: float) -> NDArray[Any]:
    """Return the equivalent of `np.full(shape, value)`, without the overhead of its argument handling."""
    array = np.empty(shape, type(value))
    array.fill(value)
    return array


def concatenate_arrays[A: NDArray[Any]](arrays: Sequence[A], axis: int = 0) -> A:
    """Concatenate `arrays` along `axis`. A single array is returned without a copy, so do not modify the result."""
    return arrays[0] if len(arrays) == 1 else cast(A, np.concatenate(arrays, axis))


def mark_run_starts(values: NDArray[np.integer]) -> BoolArray:
    """Return a mask that is true at the first element of each run of equal values."""
    is_start = np.empty(len(values), bool)
    is_start[:1] = True
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def select_first_per_group(groups: IntArray, order: IntArray) -> IntArray:
    """Return one index into `groups` for each distinct group: the one that comes first in `order`.

    `order` is a permutation of the indexes of `groups`. The result is sorted by group.
    """
    grouped_order = order[groups[order].argsort(kind="stable")]
    return grouped_order[mark_run_starts(groups[grouped_order])]


def select_min_per_group(groups: IntArray, *sort_keys: FloatArray | IntArray) -> IntArray:
    """Return one index into `groups` for each distinct group: the one with the smallest `sort_keys`.

    The first key is the most significant, and the lowest index wins a tie. The result is sorted by group.
    """
    return select_first_per_group(groups, np.lexsort(sort_keys[::-1]))


def compute_geometric_mean(first: FloatArray, second: FloatArray, first_weight: float) -> FloatArray:
    """Return the weighted geometric mean `first ** first_weight * second ** (1 - first_weight)`.

    At a weight of 0 or 1, the result is one of the inputs, not a copy.
    """
    if first_weight == 0:
        return second
    if first_weight == 1:
        return first
    return first**first_weight * second ** (1 - first_weight)
