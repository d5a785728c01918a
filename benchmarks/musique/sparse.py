"""Builds and reads the sparse matrices of the index."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
from scipy.sparse import csr_array


def build_count_matrix(rows: Sequence[Collection[int]], column_count: int) -> csr_array:
    """Return a float32 matrix of how often each column index occurs in each of `rows`."""
    row_indexes = np.arange(len(rows)).repeat([len(row) for row in rows])
    column_indexes = np.fromiter(chain.from_iterable(rows), np.intp)
    counts = np.ones(len(column_indexes), np.float32)
    return csr_array((counts, (row_indexes, column_indexes)), shape=(len(rows), column_count))


def expand_rows(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges from `offsets[row]` to `offsets[row + 1]`, such as those of a CSR matrix's `indptr`.

    Returns, for each element, the index of its row in `rows`, and the element itself. This has a fraction of the
    fixed cost of SciPy's row indexing.
    """
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    owners = np.arange(len(rows)).repeat(lengths)
    return owners, np.arange(len(owners)) + (starts - lengths.cumsum() + lengths)[owners]


def sum_rows(matrix: csr_array, rows: np.ndarray) -> np.ndarray:
    """Return the sum of `matrix[rows]` over its rows, as a dense vector."""
    _, entries = expand_rows(matrix.indptr, rows)
    return np.bincount(matrix.indices[entries], matrix.data[entries], matrix.shape[1])
