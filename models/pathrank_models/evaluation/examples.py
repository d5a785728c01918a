"""Labeled examples: requests as they were scored, with the ratings that they later received."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.examination import NO_POSITION, Display, compute_log_odds, get_examination
from pathrank_models.evaluation.served import ShownItem
from pathrank_models.pipeline import ScoredRequest, blend_scores, score_request
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.batch import InferenceBatch, split_into_batches
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.ssm.inference import ModelSession
from pathrank_models.ssm.outputs import decode_logits
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Request

# Keeps the logarithm of a score finite.
_MIN_SCORE = 1e-6


@dataclass(slots=True)
class LabeledExample:
    """One scored request, with a rating for each candidate path that the user rated."""

    scored: ScoredRequest
    # The agent's path memory just before the request, with shape (path, key, 2): the decayed sums of positive and
    # negative ratings. None if the agent had no path memory.
    path_memory: FloatArray | None
    feedback: Sequence[ValidatedFeedback]
    # One rating for each of `scored.paths`; NaN where the path is unrated.
    ratings: FloatArray
    # The timestamp of the oldest message that the example depends on. A `forget` at or after it removes the example.
    oldest_timestamp: float = -math.inf
    # The displayed results, in order. If they are unknown, every candidate counts as examined.
    shown: Sequence[ShownItem] | None = None
    # The estimated examination of each position of `shown`. None until it is estimated, or if `shown` is None.
    examination_curve: FloatArray | None = None

    @classmethod
    def from_feedback(
        cls,
        scored: ScoredRequest,
        path_memory: FloatArray | None,
        feedback: Sequence[ValidatedFeedback],
        oldest_timestamp: float = -math.inf,
        shown: Sequence[ShownItem] | None = None,
    ) -> LabeledExample:
        """Label the candidate paths of `scored` with `feedback`.

        A path gets its latest rating, or the lowest of those with the same timestamp. Feedback on anything that is
        not a candidate path, such as a primary, is ignored.
        """
        sorted_feedback = sorted(feedback, key=lambda message: (message.timestamp, -message.rating))
        rating_by_path = {(*message.path, *message.relations): message.rating for message in sorted_feedback}
        candidates = zip(*scored.paths.get_ids_and_relations(scored.graph), strict=True)
        ratings = [rating_by_path.get((*node_ids, *relations), np.nan) for node_ids, relations in candidates]
        return cls(
            scored=scored,
            path_memory=path_memory,
            feedback=feedback,
            ratings=np.array(ratings, float),
            oldest_timestamp=oldest_timestamp,
            shown=shown,
        )

    @property
    def gains(self) -> FloatArray:
        """The relevance label of each node in `scored.related`: the highest rating of its paths, and at least 0."""
        gains = np.zeros(len(self.scored.related))
        np.fmax.at(gains, self.scored.end_node_indexes, self.ratings)
        return gains

    @property
    def is_rated(self) -> BoolArray:
        """For each node in `scored.related`, whether any of its paths is rated."""
        is_rated = np.zeros(len(self.scored.related), bool)
        is_rated[self.scored.end_node_indexes[~np.isnan(self.ratings)]] = True
        return is_rated

    @property
    def positions(self) -> IntArray:
        """The index in `shown` of each node in `scored.related`, or `NO_POSITION`."""
        positions: IntArray = np.full(len(self.scored.graph.node_ids), NO_POSITION)
        for position, item in enumerate(self.shown or ()):
            if (node := self.scored.graph.node_index_by_id.get(item.id)) is not None:
                positions[node] = position
        return positions[self.scored.related]

    @property
    def is_exposed(self) -> BoolArray:
        """For each node in `scored.related`, whether the user may have seen it. A rating proves that they did."""
        is_exposed: BoolArray = (self.positions != NO_POSITION) | self.is_rated | (self.shown is None)
        return is_exposed

    @property
    def examination(self) -> FloatArray:
        """The relative probability that the user examined each node in `scored.related`."""
        if self.examination_curve is None:
            return self.is_exposed.astype(float)
        return get_examination(self.examination_curve, self.positions) * self.is_exposed

    def build_display(self) -> Display:
        """Return the shown candidates, in the order of `scored.related`. There are none if `shown` is None."""
        positions = self.positions
        is_shown = positions != NO_POSITION
        items = [self.shown[position] for position in positions[is_shown].tolist()] if self.shown else []
        static_scores = self.scored.score[self.scored.related[is_shown]]
        # A score that the ranking lacks is a constant, which cancels within the request.
        served_scores = np.array([1.0 if item.score is None else item.score for item in items])
        model_scores = np.array([0.5 if item.model_score is None else item.model_score for item in items])
        log_scores = np.log(np.maximum((static_scores, served_scores), _MIN_SCORE))
        return Display(
            positions=positions[is_shown],
            is_rated=self.is_rated[is_shown],
            log_scores=np.column_stack((*log_scores, compute_log_odds(model_scores))),
        )


@dataclass(slots=True)
class RankedExample:
    """One scorer's ranking of the candidates of an example."""

    # Indexes into `ScoredRequest.related`, best first.
    order: IntArray
    # For each node in `ScoredRequest.related`, the row in `ScoredRequest.paths` of the path shown with it.
    shown_paths: IntArray
    # The scorer's score for each of `ScoredRequest.paths`.
    path_scores: FloatArray
    # The scorer's score for each node in `ScoredRequest.related`.
    node_scores: FloatArray
    suppressed_constraints: int = 0


def score_without_profile(request: Request, config: ScoringConfig) -> ScoredRequest:
    """Score a past request without affinity and mutes, which affect every scorer equally.

    Raises InvalidMessage if the ranker would reject the request.
    """
    return score_request(request, config, now=None)


def rank_examples(examples: Iterable[LabeledExample], model: ModelArtifact | None) -> list[RankedExample]:
    """Rank each example with `model`, or with the static scorer if `model` is None.

    A model's order is the one at blend 1, as in shadow records. Raises NonFiniteScoreError.
    """
    if model is None:
        return [get_static_ranking(example.scored) for example in examples]

    session = ModelSession(model.onnx)
    rankings = []
    for batch_examples in split_into_batches(examples, lambda example: example.scored):
        batch = InferenceBatch([example.scored for example in batch_examples])
        path_memories = [example.path_memory for example in batch_examples]
        inputs = encode_model_inputs(batch, model.card.vocabulary, path_memories)
        predictions = decode_logits(batch, session.compute_logits(inputs))
        for example, prediction in zip(batch_examples, predictions, strict=True):
            blended = blend_scores(example.scored, prediction, 1.0)
            ranked = RankedExample(
                order=blended.order,
                shown_paths=blended.path_rows,
                path_scores=prediction.path_scores,
                node_scores=prediction.node_scores,
                suppressed_constraints=blended.suppressed_constraints,
            )
            rankings.append(ranked)
    return rankings


def get_static_ranking(scored: ScoredRequest) -> RankedExample:
    """Return the static scorer's ranking, which is the order that `scored.related` already has."""
    return RankedExample(
        order=np.arange(len(scored.related)),
        shown_paths=scored.best_path_rows,
        path_scores=scored.score[scored.paths.end_nodes],
        node_scores=scored.score[scored.related],
    )
