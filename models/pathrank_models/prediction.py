"""The output of a model for one request."""

from dataclasses import dataclass

from pathrank_models.arrays import FloatArray
from pathrank_schemas.outbound import Explanation


@dataclass(slots=True)
class Prediction:
    """A model's scores for the candidates of a `ScoredRequest`. Every score is in (0, 1)."""

    # One score and one explanation for each row of `ScoredRequest.paths`.
    path_scores: FloatArray
    explanations: list[Explanation]
    # For each node of `ScoredRequest.related`: the combined score of the paths that end at it.
    node_scores: FloatArray
