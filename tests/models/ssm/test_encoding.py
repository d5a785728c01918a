import warnings

import numpy as np
import pytest
from msgspec.structs import replace

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.pipeline import Interests
from pathrank_models.profile.path_memory import compute_feedback_keys, format_keys
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.fallback import NonFiniteScoreError
from pathrank_models.ssm.features.edges import NUMERIC_FEATURES
from pathrank_models.ssm.features.encoding import compute_memory_keys, encode_model_inputs, has_embedding_size_mismatch
from pathrank_models.ssm.inference import predict_request
from pathrank_models.ssm.outputs import decode_predictions
from pathrank_schemas.timestamps import FINER_UNIT_THRESHOLD
from tests.support.ranking import NOW, score_static
from tests.support.training_traffic import make_scored_request

VOCABULARY = Vocabulary(node_types=["tool"], relations=["uses"], signals=["bm25"], embedding_size=2)
# It has two candidate paths: a-b and a-b-c.
CHAIN_REQUEST = {
    "roots": ["a"],
    "nodes": [
        {"id": "a", "community": 1, "density": 3},
        {"id": "b", "type": "tool", "community": 2, "density": 7, "similarity": 0.9, "features": ["rust"]},
        {"id": "c", "type": "unknown type", "community": 2, "similarity": 0.4},
    ],
    "edges": [
        {"source": "a", "target": "b", "type": "uses", "confidence": 0.9, "strength": 0.8, "association_weight": 0.6},
        {"source": "b", "target": "c", "type": "new", "created_at": NOW - 9 * SECONDS_PER_DAY, "traversal_count": 4},
    ],
}


def test_each_edge_is_encoded_as_twelve_features():
    inputs = encode_model_inputs(InferenceBatch([score_static(CHAIN_REQUEST)]), VOCABULARY)
    one_hop_path, two_hop_path = range(2)
    assert inputs["present"].tolist() == [[[0, 1], [1, 1]]]
    assert inputs["names"][:, two_hop_path].tolist() == [[0, 1, 2], [1, 0, 0]]
    expected_by_name = {
        "confidence": [-0.1, 0],
        "strength": [-0.2, 0],
        "association_weight": [-0.4, 0],
        "log_edge_age": np.log1p([0, 9]) / 4,
        "traversal_count": np.log1p([0, 4]) / 4,
        "is_community_boundary": [1, 0],
        "hop_position": [0, 1 / 5],
        "source_density": np.log1p([3, 7]) / 4,
        "target_density": np.log1p([7, 0]) / 4,
    }
    expected = [expected_by_name[name] for name in NUMERIC_FEATURES]
    np.testing.assert_allclose(inputs["numbers"][:, :, two_hop_path], expected, atol=1e-6)
    padding_features = inputs["numbers"][:, 0, one_hop_path]
    assert not padding_features.any()


@pytest.mark.parametrize(("relations", "expected_rows"), [(["uses", "^uses"], [2, 3]), (["uses"], [2, 2])])
@pytest.mark.parametrize("candidate_fields", [{"paths": [[0], [0, 1]]}, {}], ids=["given paths", "expansion"])
def test_reversed_hop_has_its_own_embedding_row_or_else_the_forward_one(relations, expected_rows, candidate_fields):
    edges = [{"source": "a", "target": "g", "type": "uses"}, {"source": "b", "target": "g", "type": "uses"}]
    scored = score_static({"roots": ["a"], "edges": edges, "direction": "both", **candidate_fields})
    batch = InferenceBatch([score_static(CHAIN_REQUEST), scored])
    relation_rows = encode_model_inputs(batch, replace(VOCABULARY, relations=relations))["names"][..., -1]
    assert relation_rows.T.tolist() == [[0, 2], [2, 0], [0, 2], expected_rows]


def test_model_scores_are_independent_of_affinity_freshness_and_dampening(pretrained_model, pretrained_session):
    baseline = score_static(CHAIN_REQUEST)
    node_a, node_b, node_c = CHAIN_REQUEST["nodes"]
    boosted_request = CHAIN_REQUEST | {"nodes": [node_a, node_b, node_c | {"published_at": NOW, "constraint": True}]}
    boosted = score_static(boosted_request, Interests({"rust": -3.0}, [], 3.0), freshness={"boost": 100})
    assert baseline.related.tolist() == boosted.related.tolist()[::-1]

    baseline_prediction = predict_request(pretrained_session, pretrained_model.card, baseline, None)
    boosted_prediction = predict_request(pretrained_session, pretrained_model.card, boosted, None)
    np.testing.assert_allclose(baseline_prediction.node_scores, boosted_prediction.node_scores[::-1], rtol=1e-5)


@pytest.mark.parametrize("magnitude", [1.7e308, 5e-324, 0])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_values_encode_and_score_without_warnings(pretrained_model, pretrained_session, magnitude, sign):
    node = {"density": magnitude, "similarity": sign * magnitude}
    edge = {
        "traversal_count": magnitude,
        "confidence": min(magnitude, 1),
        "strength": min(magnitude, 1),
        "created_at": min(sign * magnitude, FINER_UNIT_THRESHOLD - 1),
    }
    scored = score_static(
        {
            "roots": ["a"],
            "query_embedding": [sign * magnitude] * 8,
            "nodes": [
                node | {"id": "b", "signals": {"bm25": magnitude}},
                node | {"id": "c", "signals": {"bm25": -magnitude}},
            ],
            "edges": [edge | {"source": "a", "target": "b"}, edge | {"source": "b", "target": "c"}],
        }
    )
    path_memory = np.full((*compute_memory_keys(scored).shape, 2), 1e9)
    with warnings.catch_warnings(action="error"):
        inputs = encode_model_inputs(InferenceBatch([scored]), replace(VOCABULARY, embedding_size=8), [path_memory])
        prediction = predict_request(pretrained_session, pretrained_model.card, scored, path_memory)
    assert all(np.abs(tensor).max() < 100 for tensor in inputs.values())
    assert all(0 < score < 1 for score in (*prediction.path_scores, *prediction.node_scores))


def test_query_embedding_of_another_size_is_ignored_and_reported(pretrained_model, pretrained_session):
    card = pretrained_model.card
    absent = score_static(CHAIN_REQUEST | {"query_embedding": None})
    matching = score_static(CHAIN_REQUEST | {"query_embedding": [1.0] + [0.0] * 7})
    mismatched = score_static(CHAIN_REQUEST | {"query_embedding": [1.0, 2.0]})

    def predict_path_scores(scored):
        return predict_request(pretrained_session, card, scored, None).path_scores.tolist()

    assert predict_path_scores(mismatched) == predict_path_scores(absent)
    assert predict_path_scores(matching) != predict_path_scores(absent)
    assert has_embedding_size_mismatch(mismatched, card.vocabulary)
    assert not has_embedding_size_mismatch(matching, card.vocabulary)
    assert not has_embedding_size_mismatch(absent, card.vocabulary)


def test_long_query_embedding_is_folded_to_a_unit_vector():
    embedding = np.random.default_rng(0).normal(size=3072).tolist()
    batch = InferenceBatch([score_static(CHAIN_REQUEST | {"query_embedding": embedding})])
    query = encode_model_inputs(batch, replace(VOCABULARY, embedding_size=3072))["query"]
    assert query.shape == (512, 1)
    assert np.linalg.norm(query) == pytest.approx(1)


def test_absent_path_memory_encodes_as_zero_path_memory():
    scored = make_scored_request(20)
    batch = InferenceBatch([scored])
    zero_memory = np.zeros((*compute_memory_keys(scored).shape, 2))
    absent_context = encode_model_inputs(batch, VOCABULARY, [None])["context"]
    zero_context = encode_model_inputs(batch, VOCABULARY, [zero_memory])["context"]
    assert np.array_equal(absent_context, zero_context)


def test_feedback_is_stored_under_the_keys_that_the_model_reads():
    scored = make_scored_request(50)
    path_node_ids, path_relations = scored.paths.get_ids_and_relations(scored.graph)
    for keys, node_ids, relations in zip(compute_memory_keys(scored), path_node_ids, path_relations, strict=True):
        distinct_keys = list(dict.fromkeys(filter(None, format_keys(keys))))
        assert distinct_keys == compute_feedback_keys(node_ids, relations)


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf, -np.inf])
def test_non_finite_score_is_rejected(pretrained_model, pretrained_session, non_finite_value):
    batch = InferenceBatch([score_static(CHAIN_REQUEST)])
    terms, dominant = pretrained_session.run(encode_model_inputs(batch, pretrained_model.card.vocabulary))
    terms[0, 1] = non_finite_value
    with pytest.raises(NonFiniteScoreError):
        decode_predictions(batch, [terms, dominant])
