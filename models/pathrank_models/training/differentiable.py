"""The autograd backend of the network.

These primitives replace autograd's built-in equivalents, which would promote float32 to float64. In each `defvjp`
call, the outer function receives the primitive's result and arguments, and returns the vector-Jacobian product.
"""

from dataclasses import dataclass
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive

from pathrank_models.arrays import IntArray
from pathrank_models.ssm.card import UNKNOWN_ROW
from pathrank_models.ssm.network import Tensor


def _sum_repeated_columns(gradient: Tensor, counts: IntArray) -> Tensor:
    """Return the gradient of `_repeat_columns`: the sum over the copies of each column."""
    first_columns = counts.cumsum() - counts
    return np.add.reduceat(gradient, first_columns, axis=1)


def _scatter_rows(gradient: Tensor, indexes: Tensor, table: Tensor) -> Tensor:
    """Return the gradient of `_gather_rows`: for each row of `table`, the sum over its lookups.

    `UNKNOWN_ROW` gets no gradient, so the embedding of padding and of unknown names stays zero.
    """
    indexes = indexes.ravel()
    # numpy's stable sort is a radix sort for 16-bit integers.
    order = indexes.astype(np.uint16).argsort(kind="stable")
    lookup_counts = np.bincount(indexes, minlength=len(table))
    # The lookups of the unknown row are sorted first, and are skipped.
    unknown_count = lookup_counts[UNKNOWN_ROW]
    sorted_gradients = gradient.reshape(len(indexes), -1).take(order[unknown_count:], axis=0)
    lookup_counts[UNKNOWN_ROW] = 0
    group_ends = lookup_counts.cumsum()

    ones = np.ones(len(indexes), table.dtype)
    table_gradient = np.zeros_like(table)
    for row in np.flatnonzero(lookup_counts):
        table_gradient[row] = ones[: lookup_counts[row]] @ sorted_gradients[group_ends[row - 1] : group_ends[row]]
    return table_gradient


def _scatter_slice(gradient: Tensor, source: Tensor, index: Any) -> Tensor:
    """Return the gradient of `take_slice`: `gradient` at `index`, and zeros elsewhere."""
    source_gradient = np.zeros_like(source)
    source_gradient[index] = gradient
    return source_gradient


_relu = primitive(lambda x: np.maximum(x, 0))
defvjp(_relu, lambda y, x: lambda gradient: gradient * (y > 0))

# This form of the sigmoid cannot overflow.
_sigmoid = primitive(lambda x: 0.5 + 0.5 * np.tanh(0.5 * x))
defvjp(_sigmoid, lambda y, x: lambda gradient: gradient * y * (1 - y))

_repeat_columns = primitive(lambda x, counts: x.repeat(counts, axis=1))
defvjp(_repeat_columns, lambda y, x, counts: lambda gradient: _sum_repeated_columns(gradient, counts))

_gather_rows = primitive(lambda table, indexes: table.take(indexes, axis=0))
defvjp(_gather_rows, lambda y, table, indexes: lambda gradient: _scatter_rows(gradient, indexes, table))

take_slice = primitive(lambda x, index: x[index])
defvjp(take_slice, lambda y, x, index: lambda gradient: _scatter_slice(gradient, x, index))

# The gradient is cast back, so the backward pass through the network stays in float32.
cast_to_float64 = primitive(lambda x: x.astype(np.float64))
defvjp(cast_to_float64, lambda y, x: lambda gradient: gradient.astype(x.dtype))

# `groups` holds the group index of each of `values`. The result has one sum for each group.
sum_by_group = primitive(lambda values, groups: np.bincount(groups, values))
defvjp(sum_by_group, lambda y, values, groups: lambda gradient: gradient[groups])


@dataclass(frozen=True)
class ArrayOperations:
    """Implements `network.Operations` for a batch whose requests are concatenated along the path axis."""

    # The number of paths of each request.
    path_counts: IntArray

    relu = staticmethod(_relu)
    sigmoid = staticmethod(_sigmoid)
    exp = staticmethod(anp.exp)
    gather_rows = staticmethod(_gather_rows)

    def select_last_hop(self, x: Tensor) -> Tensor:
        return take_slice(x, np.s_[:, -1])

    def slice_top_left(self, matrices: Tensor, size: int) -> Tensor:
        return take_slice(matrices, np.s_[..., :size, :size])

    def broadcast_to_paths(self, by_request: Tensor) -> Tensor:
        return _repeat_columns(by_request, self.path_counts)
