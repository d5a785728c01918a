"""LightGBM on the path model's inputs, without those of path memory."""

from itertools import chain

import lightgbm
import numpy as np

from benchmarks.speed.peers.plain_model import PlainModel, compute_context_features, compute_edge_features
from benchmarks.speed.peers.plain_ranker import RankedRequest, rank_request
from benchmarks.speed.peers.plain_request import Request
from pathrank_models.pipeline import Interests
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.card import Vocabulary

# As under pathrank's `bounds.max_paths`, the model scores only the best candidates of a large request.
_MAX_SCORED_NODES = 1000


def train_booster(model: ModelArtifact, requests: list[dict], now: float) -> lightgbm.Booster:
    """Return LightGBM's default of 100 trees, fitted to the scores that `model` gives the paths of `requests`."""
    plain_model = PlainModel(model)
    matrices = []
    targets = []
    for request in requests:
        ranked = rank_request(Request.model_validate(request), Interests(), now)
        matrices.append(_build_feature_matrix(ranked, model.card.vocabulary, now))
        shadow_fields = plain_model.build_shadow_fields(
            ranked.related, paths_by_end_node=ranked.paths_by_end_node, nodes=ranked.nodes, now=now
        )
        targets += [path["score"] for path in shadow_fields["paths"]]
    dataset = lightgbm.Dataset(np.concatenate(matrices), np.array(targets))
    return lightgbm.train({"objective": "regression", "verbose": -1, "num_threads": 1}, dataset)


def add_model_scores(ranked: RankedRequest, booster: lightgbm.Booster, vocabulary: Vocabulary, now: float) -> None:
    """Set each related result's `model_score` to the highest score of its paths."""
    if not ranked.related:
        return
    path_scores = iter(booster.predict(_build_feature_matrix(ranked, vocabulary, now), num_threads=1).tolist())
    for result in ranked.related[:_MAX_SCORED_NODES]:
        result["model_score"] = max(next(path_scores) for _ in ranked.paths_by_end_node[result["id"]])


def _build_feature_matrix(ranked: RankedRequest, vocabulary: Vocabulary, now: float) -> np.ndarray:
    """Return a row for each path, in the order of `related`: 12 context features, and 12 for each of 5 hops."""
    related = ranked.related[:_MAX_SCORED_NODES]
    paths = (path for result in related for path in ranked.paths_by_end_node[result["id"]])
    rows = compute_context_features(related, ranked.paths_by_end_node, ranked.nodes)
    for row, path in zip(rows, paths, strict=True):
        categorical_features, numeric_features = compute_edge_features(path, ranked.nodes, now, vocabulary)
        row.extend(chain(*categorical_features, *numeric_features))
    return np.array(rows, np.float32)
