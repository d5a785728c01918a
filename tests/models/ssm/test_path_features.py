"""The context features that describe a full path: edge signals and query coverage. Also the query's terms."""

import warnings

import numpy as np
import pytest
from msgspec.structs import replace

from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.context import ContextLayout
from pathrank_models.ssm.features.coverage import CoverageRow
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.ssm.features.query import hash_query_terms
from tests.support.ranking import score_static

VOCABULARY = Vocabulary(
    node_types=[], relations=[], signals=[], embedding_size=0, edge_signals=["overlap"], has_coverage=True
)
LAYOUT = ContextLayout.from_vocabulary(VOCABULARY)


def encode_chain(texts=(None,) * 4, edge_signals=(None,) * 3, query=None, vocabulary=VOCABULARY):
    """Return the model inputs of the paths a-b, a-b-c and a-b-c-d, in that order."""
    nodes = [{"id": node_id, "text": text} for node_id, text in zip("abcd", texts, strict=True)]
    edges = [
        {"source": source, "target": target, "signals": signals}
        for source, target, signals in zip("abc", "bcd", edge_signals, strict=True)
    ]
    request = {"roots": ["a"], "nodes": nodes, "edges": edges, "query": query, "min_score": 0.5}
    scored = score_static(request, dampening={"gravity": 1})
    assert scored.paths.hop_counts.tolist() == [1, 2, 3]
    return encode_model_inputs(InferenceBatch([scored]), vocabulary)


def compute_coverage(texts, query):
    """Return the coverage rows as shares in [0, 1]."""
    return encode_chain(texts, query=query)["context"][LAYOUT.coverage] / 4


def test_edge_signal_is_reduced_over_the_hops_that_have_it():
    context = encode_chain(edge_signals=[{"overlap": 3}, {"overlap": 1}, {"overlap": None, "other": 9}])["context"]
    minima, maxima, last_values, last_gaps, sum_gaps = context[LAYOUT.edge_signals]
    np.testing.assert_allclose(np.sinh(2 * minima), [3, 1, 1], rtol=1e-5)
    np.testing.assert_allclose(np.sinh(2 * maxima), [3, 3, 3], rtol=1e-5)
    np.testing.assert_allclose(np.sinh(2 * last_values), [3, 1, 0], rtol=1e-5)
    np.testing.assert_allclose(last_gaps, [0, -4 / 3, -2], rtol=1e-5)
    assert sum_gaps.tolist() == [-2, 0, 0]


def test_extreme_edge_signals_are_bounded():
    with warnings.catch_warnings(action="error"):
        inputs = encode_chain(edge_signals=[{"overlap": 1.7e308}, {"overlap": 1.7e308}, {"overlap": -1.7e308}])
    assert np.abs(inputs["context"]).max() < 100


def test_coverage_is_the_union_along_the_path_weighted_by_rarity():
    texts = ["Films", "a film by Wálter", "he DIRECTED it; a film", "no match: microfilm"]
    coverage = compute_coverage(texts, "Who is the director of the film with Walter and Zorro?")
    common_weight, rare_weight = np.log1p([4 / 3, 4])
    common, rare = np.array([common_weight, rare_weight]) / (common_weight + 2 * rare_weight)
    expected_by_row = {
        CoverageRow.PATH: [common + rare, 1, 1],
        CoverageRow.END_NODE: [common + rare, common + rare, 0],
        CoverageRow.ADDED_BY_END_NODE: [rare, rare, 0],
        len(CoverageRow) + CoverageRow.PATH: [-rare, 0, 0],
    }
    for row, expected in expected_by_row.items():
        np.testing.assert_allclose(coverage[row], expected, atol=1e-6)


def test_coverage_after_the_start_ignores_a_root_whose_text_is_the_query():
    coverage = compute_coverage(["red green", "red", "green", None], "red green")
    np.testing.assert_allclose(coverage[CoverageRow.PATH], [1, 1, 1])
    np.testing.assert_allclose(coverage[CoverageRow.AFTER_START], [0.5, 1, 1])


def test_coverage_matches_a_script_without_spaces():
    coverage = compute_coverage([None, "我住在东京", "著名的大学很多", "天气"], "东京的大学")
    assert 0 < coverage[CoverageRow.PATH, 0] < coverage[CoverageRow.PATH, 1] == pytest.approx(1)
    assert coverage[CoverageRow.END_NODE, 2] == 0


@pytest.mark.parametrize(
    ("text", "query"), [("film", None), (None, "film"), ("the film", "what is the"), ("film", "novel"), ("film", "?")]
)
def test_coverage_is_zero_without_a_shared_content_word(text, query):
    assert not compute_coverage([text] * 4, query).any()


def test_coverage_uses_the_first_stems_of_a_long_query():
    query = " ".join(map(str, range(100, 9000)))
    assert compute_coverage([None, "131", "132", None], query)[CoverageRow.END_NODE].tolist() == [1, 0, 0]


def test_query_vector_marks_the_known_words_and_word_pairs():
    vocabulary = replace(VOCABULARY, query_terms=sorted(hash_query_terms("who wrote") | hash_query_terms("when")))
    in_order, reordered, unknown = (
        encode_chain(query=query, vocabulary=vocabulary)["query"] for query in ("Who wrote Emma?", "wrote who", "Emma")
    )
    assert [np.count_nonzero(vector) for vector in (in_order, reordered, unknown)] == [3, 2, 0]
    assert np.linalg.norm(in_order) == pytest.approx(1)
