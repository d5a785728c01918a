"""The vocabulary entries of reversed relations, and the size of the largest model."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from pathrank_models.ssm.features.query import MAX_QUERY_SIZE
from pathrank_models.ssm.pattern_statistics import PatternStatistics
from pathrank_models.training.pattern_counts import MAX_CELLS
from pathrank_models.training.query_groups import MAX_GROUPS
from pathrank_models.training.vocabulary import learn_vocabulary
from pathrank_models.training.weights import initialize_weights
from pathrank_schemas.inbound import Edge, Node, Request


@pytest.mark.parametrize(
    ("direction", "expected_relations"), [(None, {"uses"}), ("both", {"uses", "^uses", "^unknown"})]
)
def test_reversed_relations_are_learned_only_from_requests_that_allow_them(direction, expected_relations):
    request = Request("r", "ada", roots=["a"], edges=[Edge("b", "a", "uses"), Edge("c", "b")], direction=direction)
    assert set(learn_vocabulary([request] * 3).relations) == expected_relations


def test_largest_model_has_under_50000_parameters_and_a_vocabulary_under_1_mb():
    signals = dict.fromkeys(map(str, range(50)), 1.0)
    nodes = [Node(str(index), type=f"type{index}", text="text", signals=signals) for index in range(300)]
    edges = [Edge("0", "1", f"relation{index}", signals=signals) for index in range(600)]
    requests = [Request("r", "ada", query="text", query_embedding=[1.0] * 8192, nodes=nodes, edges=edges)] * 3
    vocabulary = learn_vocabulary(requests)
    assert (len(vocabulary.signals), len(vocabulary.edge_signals), vocabulary.has_coverage) == (32, 16, True)
    weights = initialize_weights(vocabulary, np.random.default_rng(0))
    assert sum(value.size for value in weights.values()) < 50_000

    statistics = PatternStatistics.from_centroids(np.ones((MAX_GROUPS, MAX_QUERY_SIZE)))
    statistics = statistics.with_cells(np.arange(MAX_CELLS), np.ones((2, MAX_CELLS)))
    assert len(msgspec.json.encode(replace(vocabulary, patterns=statistics))) < 1_000_000
