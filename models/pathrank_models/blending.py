"""The optional fifth step of the pipeline: blend the static scores with a model's prediction."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, compute_geometric_mean, mark_run_starts
from pathrank_models.prediction import Prediction
from pathrank_models.scoring.personalization import ScoredRequest
from pathrank_models.scoring.selection import Selection, select_results


@dataclass(slots=True)
class BlendedScores:
    """The scores and the order of a request's related nodes after blending."""

    scored: ScoredRequest
    # These three arrays have an entry for each node of `ScoredRequest.related`.
    # The row of the path to show: the model's best path, or the static best path if the node is protected.
    path_rows: IntArray
    relevance: FloatArray
    score: FloatArray
    # Indexes into `ScoredRequest.related`, sorted by descending blended score.
    order: IntArray
    # The results, after `diversity` and `limit`, among `ScoredRequest.related`.
    served: Selection

    @property
    def suppressed_constraints(self) -> int:
        """The number of static results with a constraint on their path that the blended ranking lacks.

        Rollouts monitor that it is 0. It compares only the paths that the two rankings show, and shares no step with
        `blend_scores`, so that it detects an error there.
        """
        scored = self.scored
        constraint_nodes = set(scored.graph.constraints)
        if not constraint_nodes:
            return 0
        static_rows = set(scored.best_path_rows[scored.served_related.indexes].tolist())
        missing_rows = static_rows.difference(self.path_rows[self.served.indexes].tolist())
        return sum(not constraint_nodes.isdisjoint(scored.paths.nodes[row].tolist()) for row in missing_rows)


def blend_scores(scored: ScoredRequest, prediction: Prediction, blend_weight: float) -> BlendedScores:
    """Replace each related node's relevance with the weighted geometric mean of it and the model's score.

    `blend_weight` is the weight of the model, from 0 to 1. Affinity, freshness and dampening apply as before.

    A node is protected if the static ranking returns it with a constraint on its path. A protected node keeps that
    path and stays in the ranking, whatever the model predicts.
    """
    related = scored.related
    path_rows = find_model_best_paths(scored, prediction)
    is_protected = None
    if scored.traversal.constraints:
        is_protected = mark_protected_nodes(scored)
        path_rows = np.where(is_protected, scored.best_path_rows, path_rows)

    relevance = compute_geometric_mean(prediction.node_scores, scored.relevance[related], blend_weight)
    node_factors = scored.affinity * scored.freshness * scored.dampening
    score = relevance * node_factors[related] * scored.hub_factors[path_rows]
    # As in the static ranking, ties are broken by structure and then by id. Scores of 0 keep their static order.
    order = np.lexsort((related, -scored.structure[related], -score))
    order[np.count_nonzero(score) :].sort()

    indexes, displaced_count = select_results(
        scored.traversal,
        related[order],
        score[order],
        limit=scored.limit,
        is_protected=None if is_protected is None else is_protected[order],
    )
    served = Selection(order[indexes], displaced_count)
    return BlendedScores(
        scored=scored, path_rows=path_rows, relevance=relevance, score=score, order=order, served=served
    )


def mark_protected_nodes(scored: ScoredRequest) -> BoolArray:
    """Return, for each related node, whether the static ranking returns it with a constraint on its path."""
    served = scored.served_related.indexes
    static_path_nodes = scored.paths.nodes[scored.best_path_rows[served]]
    is_protected = np.zeros(len(scored.related), bool)
    is_protected[served] = scored.graph.is_constraint[static_path_nodes].any(axis=1)
    return is_protected


def find_model_best_paths(scored: ScoredRequest, prediction: Prediction) -> IntArray:
    """Return the row of the path with the highest model score for each related node. The lowest row wins a tie."""
    # The paths are grouped by end node, and `best_path_rows` has the first row of each group.
    max_scores = np.maximum.reduceat(prediction.path_scores, scored.best_path_rows)
    rows: IntArray = (prediction.path_scores == max_scores[scored.end_node_indexes]).nonzero()[0]
    if len(rows) == len(scored.best_path_rows):
        return rows
    return rows[mark_run_starts(scored.end_node_indexes[rows])]
