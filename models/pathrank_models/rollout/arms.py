"""Assigns a request to an arm of a rollout, and builds the ranking of that arm."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct, msgpack

from pathrank_models.arrays import compute_geometric_mean
from pathrank_models.blending import blend_scores, mark_protected_nodes
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.graph.normalization import normalize_name
from pathrank_models.interleaving import interleave_orders
from pathrank_models.prediction import Prediction
from pathrank_models.responses import build_blended_ranking, build_static_ranking
from pathrank_models.scoring.personalization import ScoredRequest
from pathrank_schemas.outbound import Group, Ranking, Result

_CONTROL_SHARE = 0.5


class WeightedModel(NamedTuple):
    """A model and its blend weight."""

    version: str
    weight: float


class RolloutState(Struct, frozen=True, kw_only=True):
    """What a ranker needs to know about the rollout that covers an agent."""

    id: str
    model: str
    blend: float
    # The model that serves the control arm of the live test, or None if the static scorer does.
    incumbent: WeightedModel | None = None
    is_complete: bool = False


class Assignment(Struct, frozen=True, kw_only=True):
    """The arm of one request, and the models that its ranking needs."""

    rollout: RolloutState
    group: Group
    # The model of the order that is served or, in the interleaved group, of the control order. None is static.
    base_model: WeightedModel | None
    # The model that is interleaved with that order, if any.
    candidate: WeightedModel | None = None
    interleaving_seed: bytes = b""

    @property
    def versions(self) -> list[str]:
        """The versions of the models whose predictions `build_group_ranking` needs."""
        return [model.version for model in (self.base_model, self.candidate) if model]


def get_session_key(session_id: str | None, requested_at: float) -> str | int:
    """Return what identifies a session among those of its agent: `session_id`, or else the UTC day's number."""
    return int(requested_at // SECONDS_PER_DAY) if session_id is None else session_id


def assign_group(
    rollout: RolloutState,
    *,
    agent_id: str,
    session_id: str | None,
    request_id: str,
    requested_at: float,
    holdback: float,
) -> Assignment:
    """Return the arm of a request, which depends only on a hash of the rollout, the agent and the session.

    `requested_at` is in epoch seconds. `holdback` is the share of sessions that a completed rollout leaves static.
    Those sessions were all in the control group, so completion takes the model away from no session.
    """
    session = msgpack.encode((rollout.id, agent_id, get_session_key(session_id, requested_at)))
    quantile = int.from_bytes(blake2b(session, digest_size=6).digest()) / 2**48
    model = WeightedModel(rollout.model, rollout.blend)
    if rollout.is_complete:
        if quantile < holdback:
            return Assignment(rollout=rollout, group="holdback", base_model=None)
        return Assignment(rollout=rollout, group="model", base_model=model)
    if quantile < _CONTROL_SHARE:
        return Assignment(rollout=rollout, group="control", base_model=rollout.incumbent)
    return Assignment(
        rollout=rollout,
        group="interleaved",
        base_model=rollout.incumbent,
        candidate=model,
        interleaving_seed=msgpack.encode((rollout.id, agent_id, request_id)),
    )


def build_group_ranking(
    scored: ScoredRequest, assignment: Assignment, predictions: Mapping[str, Prediction | str]
) -> Ranking:
    """Return the ranking of the arm in `assignment`, with the fields that describe how it was served.

    `predictions` has the prediction or the fallback reason of each of `assignment.versions`. It may be empty if the
    request has no paths. If the candidate has no prediction, the control order is served. If the base model has none,
    the static order is served. Either way the request remains in its group, and `fallback` has the reason.
    """
    base_model = assignment.base_model
    candidate = assignment.candidate
    outcomes = [predictions.get(version) for version in assignment.versions]
    base_outcome = outcomes[0] if base_model else None
    base_prediction = base_outcome if isinstance(base_outcome, Prediction) else None
    base_weight = base_model.weight if base_model else 0.0

    ranking = _build_order(scored, base_prediction, base_weight)
    candidate_outcome = outcomes[-1] if candidate else None
    if candidate and isinstance(candidate_outcome, Prediction) and (base_prediction or not base_model):
        # The candidate's weight comes out of the incumbent's, so the last step tests the order that completion serves.
        incumbent_weight = max(base_weight - candidate.weight, 0.0)
        total_weight = candidate.weight + incumbent_weight
        if base_prediction and incumbent_weight:
            candidate_outcome = _mix_predictions(candidate_outcome, base_prediction, candidate.weight / total_weight)
        candidate_ranking = _build_order(scored, candidate_outcome, total_weight)
        ranking.related = _interleave_results(scored, ranking, candidate_ranking, assignment.interleaving_seed)

    rollout = assignment.rollout
    ranking.rollout = rollout.id
    ranking.blend = rollout.blend
    ranking.group = assignment.group
    ranking.fallback = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
    if assignment.versions:
        ranking.arm = "blended"
        ranking.model = assignment.versions[-1]
    if rollout.incumbent and not rollout.is_complete:
        ranking.incumbent = rollout.incumbent.version
    return ranking


def _build_order(scored: ScoredRequest, prediction: Prediction | None, blend_weight: float) -> Ranking:
    if prediction is None:
        return build_static_ranking(scored)
    return build_blended_ranking(scored, prediction, blend_scores(scored, prediction, blend_weight))


def _mix_predictions(candidate: Prediction, incumbent: Prediction, candidate_share: float) -> Prediction:
    """Return the weighted geometric mean of two models' scores, with the candidate's explanations."""
    return replace(
        candidate,
        path_scores=compute_geometric_mean(candidate.path_scores, incumbent.path_scores, candidate_share),
        node_scores=compute_geometric_mean(candidate.node_scores, incumbent.node_scores, candidate_share),
    )


def _interleave_results(scored: ScoredRequest, control: Ranking, candidate: Ranking, seed: bytes) -> list[Result]:
    """Interleave the related results of two rankings. A result has the path and the scores that its team gave it.

    A result on which both agree is taken from `candidate`.
    """
    node_index_by_id = scored.graph.node_index_by_id
    control_results = {node_index_by_id[normalize_name(result.id)]: result for result in control.related}
    candidate_results = {node_index_by_id[normalize_name(result.id)]: result for result in candidate.related}
    protected = set(scored.related[mark_protected_nodes(scored)].tolist())

    results = []
    for node, team in interleave_orders(list(control_results), list(candidate_results), seed=seed, protected=protected):
        result = control_results[node] if team == "control" else candidate_results[node]
        result.team = team
        results.append(result)
    return results
