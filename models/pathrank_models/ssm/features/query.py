"""The vector that conditions the model on a request's query: its `query_embedding`, or else the terms of `query`."""

from itertools import pairwise
from zlib import crc32

import numpy as np

from pathrank_models.arrays import FloatArray, to_float_array
from pathrank_models.scoring.words import fold_text, has_spaced_script
from pathrank_models.ssm.card import Vocabulary
from pathrank_schemas.inbound import Request

# A longer query embedding is folded to this size, which bounds the model's parameter count.
MAX_QUERY_SIZE = 512
# Bounds the cost of a request.
_MAX_QUERY_CHARACTERS = 1000


def get_query_size(vocabulary: Vocabulary) -> int:
    """Return the length of the query vector. That of a model without query conditioning is a single zero."""
    return min(len(vocabulary.query_terms) or vocabulary.embedding_size or 1, MAX_QUERY_SIZE)


def compute_query_vector(request: Request, vocabulary: Vocabulary) -> FloatArray | None:
    """Return a vector of unit length or of zeros, or None if `request` lacks the field that `vocabulary` requires."""
    if vocabulary.query_terms and request.query:
        vector = np.zeros(len(vocabulary.query_terms))
        indexes = vocabulary.query_term_indexes
        vector[[indexes[term] for term in hash_query_terms(request.query) if term in indexes]] = 1
    elif request.query_embedding and len(request.query_embedding) == vocabulary.embedding_size:
        vector = to_float_array(request.query_embedding)
        # Dividing by the largest magnitude first keeps the squared norm from overflowing or underflowing.
        vector = vector / (np.abs(vector).max() or 1.0)
        if len(vector) > MAX_QUERY_SIZE:
            vector = np.bincount(np.arange(len(vector)) % MAX_QUERY_SIZE, vector).astype(float)
    else:
        return None
    unit_vector: FloatArray = vector / (np.sqrt(vector @ vector) or 1.0)
    return unit_vector


def hash_query_terms(query: str) -> set[int]:
    """Return the CRC-32 of each word of `query` and of each pair of successive words."""
    words = split_query(query)
    return {crc32(term.encode()) for term in (*words, *map(" ".join, pairwise(words)))}


def split_query(query: str) -> list[str]:
    """Return the folded words of `query`. In a script without spaces, each pair of successive characters is a word."""
    words: list[str] = []
    for token in fold_text(query[:_MAX_QUERY_CHARACTERS]).split():
        words += [token] if has_spaced_script(token) else map("".join, pairwise(token))
    return words
