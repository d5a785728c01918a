"""Encodes a batch of scored requests as the input tensors of the ONNX graph.

| tensor    | shape                | contents                                                  |
|-----------|----------------------|-----------------------------------------------------------|
| `names`   | (hop, path, 3)       | the embedding rows of the categorical edge features       |
| `numbers` | (9, hop, path)       | the numeric edge features                                 |
| `present` | (1, hop, path)       | 1 for an edge and 0 for padding                           |
| `context` | (feature, path)      | the features of each path as a unit                       |
| `query`   | (dimension, request) | the unit-length query vector, or zeros                    |
| `owners`  | (request, path)      | 1 where the path belongs to the request, and 0 elsewhere  |
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathrank_models.pipeline import ScoredRequest
from pathrank_models.profile.path_memory import MemoryKeys, compute_path_keys
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.context import PathMemories, compute_context_features, write_memory_features
from pathrank_models.ssm.features.edges import compute_edge_features
from pathrank_models.ssm.features.query import compute_query_vector, get_query_size

ModelInputs = dict[str, NDArray[Any]]


def encode_model_inputs(batch: InferenceBatch, vocabulary: Vocabulary, path_memories: PathMemories = ()) -> ModelInputs:
    """Return the input tensors for `batch`, by name.

    `path_memories` has one element for each request. If it is empty, the path memory features are zero.
    """
    request_count = len(batch.requests)
    query = np.zeros((get_query_size(vocabulary), request_count), np.float32)
    owners = np.zeros((request_count, len(batch.hop_counts)), np.float32)
    for request_index, scored in enumerate(batch.requests):
        owners[request_index, batch.path_slices[request_index]] = 1
        if (query_vector := compute_query_vector(scored.traversal.request, vocabulary)) is not None:
            query[:, request_index] = query_vector

    edge_features = compute_edge_features(batch, vocabulary)
    context = compute_context_features(batch, vocabulary, edge_features, query)
    if path_memories:
        write_memory_features(context, batch, path_memories)
    return {
        "names": edge_features.categorical,
        "numbers": edge_features.numeric,
        "present": edge_features.present,
        "context": context,
        "query": query,
        "owners": owners,
    }


def compute_memory_keys(scored_request: ScoredRequest) -> MemoryKeys:
    """Return the path memory keys that the model reads, with the shape (path, key).

    Many keys repeat. The key 0 is padding, under which nothing is stored.
    """
    return compute_path_keys(scored_request.graph, scored_request.paths)


def has_embedding_size_mismatch(scored_request: ScoredRequest, vocabulary: Vocabulary) -> bool:
    """Return whether the request has a `query_embedding` that the model ignores, because its length differs."""
    embedding = scored_request.traversal.request.query_embedding or ()
    return len(embedding) not in (0, vocabulary.embedding_size)
