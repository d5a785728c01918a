"""The last step of the pipeline: convert scores to the outbound messages, rankings and shadow records."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from pathrank_models.arrays import FloatArray, IntArray
from pathrank_models.blending import BlendedScores, blend_scores, find_model_best_paths
from pathrank_models.prediction import Prediction
from pathrank_models.scoring.personalization import ScoredRequest
from pathrank_models.scoring.selection import Selection, move_to_front
from pathrank_schemas.decoding import extract_request_ids
from pathrank_schemas.inbound import MAX_HOPS
from pathrank_schemas.outbound import Parts, Ranking, Result, ShadowPath, ShadowRecord, Signals

# A dot product with this vector counts the true values in each row of a per-hop mask, faster than `sum(axis=1)`.
_ONE_PER_HOP = np.ones(MAX_HOPS, np.intp)


def build_static_ranking(scored: ScoredRequest) -> Ranking:
    """Return the ranking by static score."""
    served = scored.served_related
    path_rows = scored.best_path_rows[served.indexes]
    return _assemble_ranking(scored, served, path_rows, relevance=scored.relevance, score=scored.score)


def build_blended_ranking(scored: ScoredRequest, prediction: Prediction, blended: BlendedScores) -> Ranking:
    """Return the ranking by blended score, in which each related result has the model's score and explanation."""
    # Primaries are never blended, so they keep their static values.
    relevance = scored.relevance.copy()
    relevance[scored.related] = blended.relevance
    score = scored.score.copy()
    score[scored.related] = blended.score
    path_rows = blended.path_rows[blended.served.indexes]
    ranking = _assemble_ranking(scored, blended.served, path_rows, relevance=relevance, score=score)

    model_scores = prediction.node_scores[blended.served.indexes].tolist()
    for result, path_row, model_score in zip(ranking.related, path_rows.tolist(), model_scores, strict=True):
        result.model_score = model_score
        result.explanation = prediction.explanations[path_row]
    return ranking


def build_error_ranking(raw: bytes | None, reason: str) -> Ranking | None:
    """Return the response to the rejected request `raw`, or None if its request id cannot be decoded."""
    ids = extract_request_ids(raw)
    if ids is None:
        return None
    request_id, agent_id = ids
    return Ranking(request_id=request_id, agent_id=agent_id, error=reason)


def build_shadow_record(scored: ScoredRequest, model_version: str | None, outcome: Prediction | str) -> ShadowRecord:
    """Return the record that compares the static order with the model's order, which is that of blend weight 1.

    `outcome` is the model's prediction, or the fallback reason if there is none. With a fallback, both orders are
    static. With `diversity`, each order starts with the results of its ranking.
    """
    traversal = scored.traversal
    related_ids = scored.graph.node_id_array[scored.related]
    static_order = related_ids[_get_full_order(scored, np.arange(len(related_ids)), scored.served_related)].tolist()
    record = ShadowRecord(traversal.request_id, traversal.agent_id, model_version, static_order=static_order)
    if isinstance(outcome, str):
        record.fallback = outcome
        record.model_order = static_order
        return record

    blended = blend_scores(scored, outcome, blend_weight=1.0)
    record.model_order = related_ids[_get_full_order(scored, blended.order, blended.served)].tolist()
    record.suppressed_constraints = blended.suppressed_constraints
    record.paths = _build_shadow_paths(scored, outcome)
    # Signals describe the model's best path, which differs from the shown path only for a protected node.
    best_path_rows = find_model_best_paths(scored, outcome) if traversal.constraints else blended.path_rows
    record.signals = dict(zip(related_ids.tolist(), _build_signals(scored, outcome, best_path_rows), strict=True))
    return record


def _get_full_order(scored: ScoredRequest, score_order: IntArray, served: Selection) -> IntArray:
    return move_to_front(score_order, served.indexes) if scored.traversal.request.diversity else score_order


def _assemble_ranking(
    scored: ScoredRequest, served: Selection, path_rows: IntArray, *, relevance: FloatArray, score: FloatArray
) -> Ranking:
    """Return a ranking of the `served` related nodes, shown with `path_rows`. `relevance` and `score` are by node."""
    traversal = scored.traversal
    stats = scored.stats
    if displaced_count := scored.served_primaries.displaced_count + served.displaced_count:
        stats = replace(stats, displaced_by_diversity=displaced_count)
    session_id = traversal.request.session_id
    primaries = scored.primaries[scored.served_primaries.indexes]
    results = _build_results(scored, primaries, path_rows, relevance=relevance, score=score)
    return Ranking(
        request_id=traversal.request_id,
        agent_id=traversal.agent_id,
        session_id=None if session_id is None else str(session_id),
        partial=bool(stats.too_long or stats.over_bound or traversal.walk.is_budget_exhausted),
        primaries=results[: len(primaries)],
        related=results[len(primaries) :],
        constraints=traversal.constraints,
        stats=stats,
    )


# The functions below build structs by mapping the constructor over one list per field, which avoids a Python loop
# iteration for each struct. The lists must be in the order of the struct's fields.


def _build_results(
    scored: ScoredRequest, primaries: IntArray, path_rows: IntArray, *, relevance: FloatArray, score: FloatArray
) -> list[Result]:
    """Return a result for each node of `primaries`, followed by one for the end node of each path in `path_rows`."""
    graph = scored.graph
    paths = scored.paths[path_rows]
    primary_count = len(primaries)
    nodes = np.concatenate((primaries, paths.end_nodes))

    # The path of a primary consists of the node itself, so it has no relations, no decay and no hub factor.
    related_path_ids, related_relations = paths.get_caller_ids_and_relations(graph)
    path_ids = [[node_id] for node_id in graph.node_id_array[primaries].tolist()] + related_path_ids
    relations: list[list[str]] = [[] for _ in range(primary_count)] + related_relations
    decay = [1.0] * primary_count + paths.decay.tolist()
    dampening = scored.dampening[nodes]
    dampening[primary_count:] *= scored.hub_factors[path_rows]
    similarity = [None if math.isnan(value) else value for value in scored.similarity[nodes].tolist()]

    parts = map(
        Parts,
        similarity,
        decay,
        scored.structure[nodes].tolist(),
        relevance[nodes].tolist(),
        scored.affinity[nodes].tolist(),
        scored.freshness[nodes].tolist(),
        dampening.tolist(),
        strict=True,
    )
    node_ids = [ids[-1] for ids in path_ids]
    scores = score[nodes].tolist()
    static_scores = scored.score[nodes].tolist()
    return list(map(Result, node_ids, path_ids, relations, scores, static_scores, parts, strict=True))


def _build_shadow_paths(scored: ScoredRequest, prediction: Prediction) -> list[ShadowPath]:
    path_ids, relations = scored.paths.get_caller_ids_and_relations(scored.graph)
    model_scores = prediction.path_scores.tolist()
    static_scores = scored.score[scored.paths.end_nodes].tolist()
    return list(map(ShadowPath, path_ids, relations, model_scores, static_scores, prediction.explanations, strict=True))


def _build_signals(scored: ScoredRequest, prediction: Prediction, path_rows: IntArray) -> Iterator[Signals]:
    paths = scored.paths
    crosses_community = scored.graph.crosses_community[paths.edges.take(path_rows, axis=0)]
    return map(
        Signals,
        prediction.path_scores[path_rows].tolist(),
        paths.hop_counts[path_rows].tolist(),
        paths.confidence[path_rows].tolist(),
        crosses_community.dot(_ONE_PER_HOP).tolist(),
        strict=True,
    )
