"""Computes BM25 weights as a sparse matrix."""

import numpy as np
from scipy.sparse import csr_array

_K1 = 1.2
_B = 0.75


def compute_idf(document_frequencies: np.ndarray, document_count: int) -> np.ndarray:
    """Return the inverse document frequency of each term, which is always positive."""
    return np.log(1 + (document_count - document_frequencies + 0.5) / (document_frequencies + 0.5))


def compute_bm25_weights(term_counts: csr_array) -> csr_array:
    """Return weights with the shape of `term_counts`, (document, term). A score is the sum over the query's terms."""
    document_count, term_count = term_counts.shape
    idf = compute_idf(np.bincount(term_counts.indices, minlength=term_count), document_count)
    lengths = term_counts.sum(axis=1)
    saturation = (_K1 * (1 - _B + _B * lengths / lengths.mean())).repeat(np.diff(term_counts.indptr))
    weights = idf[term_counts.indices] * term_counts.data * (_K1 + 1) / (term_counts.data + saturation)
    return csr_array((weights, term_counts.indices, term_counts.indptr), shape=term_counts.shape)
