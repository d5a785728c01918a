"""Decodes the output tensors of the ONNX graph into one prediction for each request of a batch.

The graph has two outputs, each with one column for each path:

- `terms` has four rows: the two logit terms of `network.compute_logit_terms`, then the first-order effects on the
  logit of the path's community crossings and of its hops after the first.
- `dominant` has two rows: the padded hop index and the feature index of the largest absolute gradient.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathrank_models.arrays import Float32Array, FloatArray
from pathrank_models.pipeline import Prediction
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.fallback import NonFiniteScoreError
from pathrank_models.ssm.features.edges import EDGE_FEATURES
from pathrank_models.ssm.network import EVIDENCE_TERM_ROW, LOGIT_TERM_COUNT, PATH_TERM_ROW
from pathrank_schemas.outbound import Explanation

# The tensors `terms` and `dominant`, in that order.
ModelOutputs = list[NDArray[Any]]

TERM_ROW_COUNT = 4
DOMINANT_ROW_COUNT = 2
DOMINANT_HOP_ROW = 0
_DOMINANT_FEATURE_ROW = 1

# Clamping logits to this range keeps every score strictly between 0 and 1, even for a node with very many paths.
_MIN_LOGIT = -60.0
_MAX_LOGIT = 20.0
_EDGE_FEATURE_NAMES = np.array(EDGE_FEATURES, object)


def decode_predictions(batch: InferenceBatch, outputs: Sequence[NDArray[Any]]) -> list[Prediction]:
    """Return a prediction, with an explanation of each path, for each request of `batch`.

    Raises NonFiniteScoreError if the `terms` output contains NaN or an infinity.
    """
    terms, dominant = outputs
    odds = _compute_odds(batch, terms)
    scores, scores_without_crossings, scores_without_length = _convert_to_probabilities(odds)

    padding_hop_counts = batch.max_hop_count - batch.hop_counts
    dominant_edges = dominant[DOMINANT_HOP_ROW] - padding_hop_counts
    dominant_features = _EDGE_FEATURE_NAMES[dominant[_DOMINANT_FEATURE_ROW]]
    crossing_penalties = scores_without_crossings - scores
    hop_count_factors = scores / scores_without_length
    # In the order of the fields of Explanation.
    columns = (dominant_edges, dominant_features, crossing_penalties, hop_count_factors)
    explanations = list(map(Explanation, *[column.tolist() for column in columns], strict=True))
    return _split_by_request(batch, path_odds=odds[0], path_scores=scores, explanations=explanations)


def decode_logits(batch: InferenceBatch, logits: Float32Array) -> list[Prediction]:
    """Return a prediction without explanations for each request, from the result of `ModelSession.compute_logits`.

    Raises NonFiniteScoreError if `logits` contains NaN or an infinity.
    """
    (odds,) = _compute_odds(batch, logits)
    return _split_by_request(batch, path_odds=odds, path_scores=_convert_to_probabilities(odds), explanations=[])


def _compute_odds(batch: InferenceBatch, terms: NDArray[Any]) -> FloatArray:
    """Return the odds of each path in row 0, then a row for each effect in `terms` with that effect removed."""
    if not np.isfinite(terms).all():
        raise NonFiniteScoreError("the model returned a score that is not finite")
    effects = terms[LOGIT_TERM_COUNT:]
    node_evidence = np.bincount(batch.end_node_indexes, terms[EVIDENCE_TERM_ROW])
    logits = np.zeros((1 + len(effects), terms.shape[1]))
    logits[1:] = -effects
    logits += terms[PATH_TERM_ROW] + node_evidence[batch.end_node_indexes]
    return np.exp(np.minimum(np.maximum(logits, _MIN_LOGIT), _MAX_LOGIT))


def _convert_to_probabilities(odds: FloatArray) -> FloatArray:
    return odds / (1 + odds)


def _split_by_request(
    batch: InferenceBatch, *, path_odds: FloatArray, path_scores: FloatArray, explanations: list[Explanation]
) -> list[Prediction]:
    # The odds of a node are the sum of the odds of its paths.
    node_scores = _convert_to_probabilities(np.bincount(batch.end_node_indexes, path_odds))
    return [
        Prediction(path_scores[path_slice], explanations[path_slice], node_scores[node_slice])
        for path_slice, node_slice in zip(batch.path_slices, batch.node_slices, strict=True)
    ]
