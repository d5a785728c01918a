from random import Random

import numpy as np
import pytest

from benchmarks.triples.graph import Triple, TripleGraph, read_triples
from benchmarks.triples.metrics import compute_filtered_mrr
from benchmarks.triples.pattern_counts import fit_pattern_scorers
from benchmarks.triples.queries import build_held_out_queries, build_request, build_training_queries


def make_family_triples(family):
    """Return triples over four entities, in which `grandparent` is the composition of two `parent` edges."""
    return [
        Triple(f"{family} old", "parent", f"{family} middle"),
        Triple(f"{family} middle", "parent", f"{family} young"),
        Triple(f"{family} old", "knows", f"{family} other"),
        Triple(f"{family} old", "grandparent", f"{family} young"),
    ]


TRIPLES = [triple for family in "abcd" for triple in make_family_triples(family)]


def test_training_request_excludes_target_edges_and_their_inverses():
    knows_middle = Triple("a old", "knows", "a middle")
    knows_young = Triple("a old", "knows", "a young")
    graph = TripleGraph([*TRIPLES, knows_middle, knows_young])
    queries = build_training_queries(graph, [*TRIPLES, knows_young], Random(0))
    edge_count = 0
    for query in queries:
        targets = query.target_tails
        for edge in build_request(graph, query).edges:
            edge_count += 1
            assert not (edge.source == query.head and edge.type == query.relation and edge.target in targets)
            assert not (edge.target == query.head and edge.source in targets and query.relation in edge.type)
    assert edge_count > len(queries)


def test_pattern_counts_predict_composed_relation_and_ties_get_mean_rank():
    *training_triples, held_out_triple = TRIPLES
    graph = TripleGraph(training_triples)
    test_triples = [held_out_triple, Triple("unknown entity", "parent", "a old")]
    test_queries = list(build_held_out_queries(graph, test_triples, training_triples))
    training_queries = build_training_queries(graph, training_triples, Random(0))
    pattern_scorer = fit_pattern_scorers(graph, training_queries, lambda query: query.candidate_paths)[0]
    assert compute_filtered_mrr(graph, test_queries, pattern_scorer, triple_count=2) == 1 / 2

    tied_mrr = compute_filtered_mrr(graph, test_queries, lambda query: np.zeros(16), triple_count=1)
    assert tied_mrr == pytest.approx(1 / 8.5)


def test_malformed_line_error_includes_line_number(tmp_path):
    (tmp_path / "valid.txt").write_text("a\tb\tc\n\nonly two\n")
    with pytest.raises(SystemExit, match="line 3"):
        read_triples(tmp_path, "dev.txt", "valid.txt")
