"""Clusters the query vectors of a training set into the groups that pattern statistics are conditioned on."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from pathrank_models.arrays import FloatArray
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.query import compute_query_vector, get_query_size
from pathrank_models.training.splits import compute_query_key
from pathrank_schemas.inbound import Request

MAX_GROUPS = 256
# Vectors are categories, such as one-hot relations, if they occur in at least this many distinct queries on average.
_MIN_QUERIES_PER_CATEGORY = 2
# Other vectors are clustered into groups of about this many distinct queries.
_QUERIES_PER_CLUSTER = 40
_KMEANS_ITERATION_COUNT = 5


def identify_query(request: Request) -> Hashable:
    """Return a value that is equal for requests with the same query and the same roots."""
    return compute_query_key(request), frozenset(request.roots or ())


def compute_centroids(requests: Iterable[Request], vocabulary: Vocabulary) -> FloatArray:
    """Return the centroids of spherical k-means, with the shape (group, query dimension).

    `requests` are distinct queries. The initial centroids are their most frequent vectors, so each category is a group.
    """
    optional_vectors = (compute_query_vector(request, vocabulary) for request in requests)
    query_counts = Counter(vector.tobytes() for vector in optional_vectors if vector is not None and vector.any())
    if not query_counts:
        return np.empty((0, get_query_size(vocabulary)))
    vectors = np.array([np.frombuffer(vector) for vector, _ in query_counts.most_common()])
    weights = np.array([count for _, count in query_counts.most_common()])

    is_categorical = weights.mean() >= _MIN_QUERIES_PER_CATEGORY
    group_count = len(vectors) if is_categorical else weights.sum() // _QUERIES_PER_CLUSTER + 1
    centroids = vectors[: min(group_count, MAX_GROUPS)]
    for _ in range(_KMEANS_ITERATION_COUNT):
        similarities = vectors @ centroids.T
        # A vector without a positive similarity belongs to no group, as in `PatternStatistics.find_group`.
        member_weights = weights * (similarities.max(axis=1) > 0)
        sums = np.zeros_like(centroids)
        np.add.at(sums, similarities.argmax(axis=1), vectors * member_weights[:, None])
        sums = sums[sums.any(axis=1)]
        centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return centroids
