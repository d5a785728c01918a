"""A direct implementation of the shadow record: features from a loop over paths, and one ONNX call per request.

The feature formulas repeat those of `pathrank_models.ssm.features` on purpose, so that each checks the other.
"""

import math
from collections import defaultdict

import numpy as np

from benchmarks.speed.peers.plain_request import Edge, Node
from benchmarks.speed.peers.textbook_scan import export_textbook_scan
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.context import count_context_features
from pathrank_models.ssm.features.edges import EDGE_FEATURES
from pathrank_models.ssm.inference import ModelSession

# Maps a node id to the paths that end at that node, in descending order of static score.
PathsByEndNode = dict[str, list[dict]]

_MAX_HOPS = 5
_STATIC_FEATURE_COUNT = 12
_SIMILARITY_SCALE = 4
_MIN_CONTEXT_FEATURE = -8


class PlainModel:
    """Scores one request's paths with the weights of `model` and the textbook scan."""

    def __init__(self, model: ModelArtifact) -> None:
        self._vocabulary = model.card.vocabulary
        self._session = ModelSession(export_textbook_scan(model.onnx))

    def build_shadow_fields(
        self, related: list[dict], *, paths_by_end_node: PathsByEndNode, nodes: dict[str, Node], now: float
    ) -> dict:
        """Return the shadow record's `static_order`, `model_order`, `paths` and `signals` for the `related` results.

        Raises ArithmeticError if the model returns a non-finite score.
        """
        paths = [path for result in related for path in paths_by_end_node[result["id"]]]
        context_rows = compute_context_features(related, paths_by_end_node, nodes)
        inputs = self._encode_inputs(paths, context_rows, nodes=nodes, now=now)
        term_array, dominant_array = self._session.run(inputs)
        if not np.isfinite(term_array).all():
            raise ArithmeticError("the model returned a non-finite score")
        terms_by_path = term_array.T.tolist()
        dominant_by_path = dominant_array.T.tolist()

        # A path's logit is its own term plus the evidence terms of all paths that end at the same node.
        evidence_by_node: dict[str, float] = defaultdict(float)
        for path, (_, evidence, _, _) in zip(paths, terms_by_path, strict=True):
            evidence_by_node[path["path"][-1]] += evidence

        static_scores = {result["id"]: result["score"] for result in related}
        odds_by_node: dict[str, float] = defaultdict(float)
        hub_factor_by_node = {}
        path_records = []
        signals: dict[str, dict] = {}
        for path, terms, (dominant_hop, dominant_feature) in zip(paths, terms_by_path, dominant_by_path, strict=True):
            path_term, _, crossing_term, length_term = terms
            node_id = path["path"][-1]
            logit = path_term + evidence_by_node[node_id]
            score = _sigmoid(logit)
            odds_by_node[node_id] += math.exp(logit)
            path_records.append(
                {
                    "path": path["path"],
                    "relations": path["relations"],
                    "score": score,
                    "static_score": static_scores[node_id],
                    "explanation": {
                        "dominant_edge": dominant_hop - _MAX_HOPS + len(path["edges"]),
                        "dominant_feature": EDGE_FEATURES[dominant_feature],
                        "community_crossing_penalty": _sigmoid(logit - crossing_term) - score,
                        "hop_count_factor": score / _sigmoid(logit - length_term),
                    },
                }
            )
            if node_id not in signals or score > signals[node_id]["best_path_ssm_score"]:
                hub_factor_by_node[node_id] = path["hub_factor"]
                signals[node_id] = {
                    "best_path_ssm_score": score,
                    "path_hop_count": len(path["edges"]),
                    "min_edge_confidence": path["confidence"],
                    "community_crossings": sum(_crosses_communities(edge, nodes) for edge in path["edges"]),
                }

        def compute_model_score(result: dict) -> float:
            node_id = result["id"]
            parts = result["parts"]
            # The hub factor of the model's best path replaces that of the static best path.
            static_best_path = paths_by_end_node[node_id][0]
            dampening = parts["dampening"] / static_best_path["hub_factor"] * hub_factor_by_node[node_id]
            probability = odds_by_node[node_id] / (1 + odds_by_node[node_id])
            return probability * parts["affinity"] * parts["freshness"] * dampening

        return {
            "static_order": [result["id"] for result in related],
            "model_order": [result["id"] for result in sorted(related, key=compute_model_score, reverse=True)],
            "paths": path_records,
            "signals": signals,
        }

    def _encode_inputs(
        self, paths: list[dict], context_rows: list[list[float]], *, nodes: dict[str, Node], now: float
    ) -> dict[str, np.ndarray]:
        """Return the ONNX input tensors. Path memory, signals and the query embedding are all zeros."""
        edge_features = (compute_edge_features(path, nodes, now, self._vocabulary) for path in paths)
        categorical_features, numeric_features = zip(*edge_features, strict=True)
        context_feature_count = count_context_features(self._vocabulary)
        context = np.zeros((context_feature_count, len(paths)), np.float32)
        context[:_STATIC_FEATURE_COUNT] = np.array(context_rows).T
        hop_mask = [[hop >= _MAX_HOPS - len(path["edges"]) for path in paths] for hop in range(_MAX_HOPS)]
        return {
            "names": np.array(categorical_features, np.int32).transpose(1, 0, 2).copy(),
            "numbers": np.array(numeric_features, np.float32).T.copy(),
            "present": np.array([hop_mask], np.float32),
            "context": context,
            "query": np.zeros((max(self._vocabulary.embedding_size, 1), 1), np.float32),
            "owners": np.ones((1, len(paths)), np.float32),
        }


def compute_edge_features(path: dict, nodes: dict[str, Node], now: float, vocabulary: Vocabulary) -> tuple[list, list]:
    """Return the 3 categorical and the 9 numeric features of each hop, zero-padded at the front to 5 hops."""
    padding_count = _MAX_HOPS - len(path["edges"])
    node_type_rows = vocabulary.node_type_rows
    categorical_features = [[0] * 3] * padding_count
    numeric_features = [[0.0] * 9] * padding_count
    for hop, edge in enumerate(path["edges"]):
        source = nodes[edge.source]
        target = nodes[edge.target]
        categorical_features.append(
            [
                node_type_rows.get(source.type, 0),
                node_type_rows.get(target.type, 0),
                vocabulary.relation_rows.get(edge.type, 0),
            ]
        )
        numeric_features.append(
            [
                edge.confidence - 1,
                edge.strength - 1,
                edge.association_weight - 1,
                0 if edge.created_at is None else math.log1p(max(now - edge.created_at, 0) / 86400) / 4,
                math.log1p(edge.traversal_count) / 4,
                _crosses_communities(edge, nodes),
                hop / _MAX_HOPS,
                math.log1p(source.density) / 4,
                math.log1p(target.density) / 4,
            ]
        )
    return categorical_features, numeric_features


def compute_context_features(
    related: list[dict], paths_by_end_node: PathsByEndNode, nodes: dict[str, Node]
) -> list[list[float]]:
    """Return the 12 static context features of each path, with paths in the order of `related`."""
    features_by_node = [
        [
            _compute_scaled_log(result["parts"]["relevance"]),
            _compute_scaled_log(result["parts"]["structure"]),
            _compute_scaled_log(sum(path["score"] for path in paths_by_end_node[result["id"]])),
            _SIMILARITY_SCALE * result["parts"]["similarity"],
        ]
        for result in related
    ]
    maxima = [max(column) for column in zip(*features_by_node, strict=True)]
    rows = []
    for result, node_features in zip(related, features_by_node, strict=True):
        paths = paths_by_end_node[result["id"]]
        _, log_structure, log_support, similarity = node_features
        differences = [value - maximum for value, maximum in zip(node_features, maxima, strict=True)]
        shared_features = [*differences, log_structure, log_support, similarity, _compute_scaled_log(len(paths))]
        for path in paths:
            log_score = _compute_scaled_log(path["score"])
            node_ids = path["path"]
            start_similarity = _SIMILARITY_SCALE * nodes[node_ids[0]].similarity
            via_similarity = _SIMILARITY_SCALE * nodes[node_ids[-2]].similarity
            row = [*shared_features, log_score, log_score - log_support, start_similarity, via_similarity]
            rows.append([max(value, _MIN_CONTEXT_FEATURE) for value in row])
    return rows


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-logit))


def _crosses_communities(edge: Edge, nodes: dict[str, Node]) -> bool:
    source_community = nodes[edge.source].community
    target_community = nodes[edge.target].community
    return source_community != target_community and source_community is not None and target_community is not None


def _compute_scaled_log(value: float) -> float:
    return math.log(max(value, 1e-30)) / 2
