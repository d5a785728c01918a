"""`request_from_paths` and `request_from_networkx`."""

import random
from types import MappingProxyType

import networkx as nx
import numpy as np
import pytest

import pathrank
from pathrank import InvalidMessage, request_from_networkx, request_from_paths
from pathrank_schemas.errors import UnknownFieldWarning


def get_scored_paths(ranking):
    return [(result.path, result.relations, round(result.score, 9)) for result in ranking.related]


def test_networkx_nodes_can_be_tuples():
    ranking = pathrank.rank(request_from_networkx("ada", nx.grid_2d_graph(1, 2), [(0, 0)]))
    assert ranking.related[0].path == ["(0, 0)", "(0, 1)"]


@pytest.mark.parametrize("roots", [[0], [0, 5]])
def test_paths_and_roots_can_be_numpy_arrays(roots):
    ranking = pathrank.rank(request_from_paths("ada", np.array([[0, 1, 2]]), roots=np.array(roots)))
    assert [result.id for result in ranking.primaries] == list(map(str, roots))
    assert [result.path for result in ranking.related] == [["0", "1", "2"]]


def test_paths_share_edges_and_use_their_attributes():
    edges = [
        {"source": 1, "target": 2, "type": "weak", "confidence": 0.1},
        {"source": "1", "target": "2", "type": "strong"},
        {"source": 8, "target": 9},
    ]
    request = request_from_paths("ada", [[1], [1, 2], (1, 2, "c")], edges=edges, limit=5)
    assert len(request["edges"]) == 3
    assert request["paths"] == [[0], [1], [0, 2], [1, 2]]
    assert request["limit"] == 5

    ranking = pathrank.rank(request)
    assert [result.id for result in ranking.primaries] == ["1"]
    assert get_scored_paths(ranking) == [
        (["1", "2"], ["strong"], 0.7),
        (["1", "2", "c"], ["strong", "unknown"], 0.49),
    ]


def test_hop_against_an_edge_uses_that_edge():
    edges = [
        {"source": "a", "target": "g", "type": "likes", "strength": 0.2},
        {"source": "b", "target": "g", "type": "has", "strength": 0.2},
    ]
    request = request_from_paths("ada", [["a", "g", "b"], ["g", "a"]], edges=edges)
    assert (request["edges"], request["paths"], request["path_starts"]) == (edges, [[0, 1], [0]], ["a", "g"])

    ranking = pathrank.rank(request_from_paths("ada", [["a", "g", "b"]], edges=edges))
    assert get_scored_paths(ranking) == [(["a", "g", "b"], ["likes", "has"], 0.0196)]


class DriverVertex:
    def __repr__(self):
        return "v[1]"


@pytest.mark.parametrize(
    "node", [{"id": "a"}, MappingProxyType({"id": "a"}), ["a"], ({"id": "a"},), DriverVertex(), object()]
)
def test_dictionary_or_driver_object_is_not_an_id(node):
    with pytest.raises(InvalidMessage, match=r"^paths\[0\]: .* is not an id"):
        request_from_paths("ada", [["r", node]])
    with pytest.raises(InvalidMessage, match=r"^edges\[0\].source: .* is not an id"):
        request_from_paths("ada", [], edges=[{"source": node, "target": "b"}])


def test_networkx_node_can_be_an_object_only_if_it_defines_its_text():
    vertex = DriverVertex()
    assert request_from_networkx("ada", nx.Graph([("a", vertex)]), [vertex])["roots"] == ["v[1]"]
    with pytest.raises(InvalidMessage, match="is not an id"):
        request_from_networkx("ada", nx.Graph([("a", object())]), ["a"])


def test_networkx_weight_without_strength_issues_a_warning():
    graph = nx.Graph([("a", "b", {"weight": 0.5, "color": "red"})])
    with pytest.warns(UnknownFieldWarning) as warnings:
        request_from_networkx("ada", graph, ["a"])
    assert [str(warning.message) for warning in warnings] == [
        "edges[].weight: unknown field, ignored; did you mean strength?"
    ]


def test_builder_errors_name_the_invalid_value():
    with pytest.raises(InvalidMessage, match=r"paths\[0\]: 'app' is not a list"):
        request_from_paths("ada", ["app", "cdn"])
    with pytest.raises(InvalidMessage, match="'z' is not in the graph"):
        request_from_networkx("ada", nx.path_graph("ab"), ["z"])


@pytest.mark.parametrize("graph_class", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("direction", ["out", "in", "both"])
def test_reachable_subgraph_ranks_like_the_full_graph(graph_class, direction):
    rng = random.Random(3)
    graph = graph_class()
    graph.add_nodes_from((node, {"similarity": rng.random(), "color": object()}) for node in range(60))
    for _ in range(150):
        graph.add_edge(rng.randrange(60), rng.randrange(60), type="uses", confidence=rng.random())

    subgraph_request = request_from_networkx(
        "ada", graph, [0, 1, 2], direction=direction, max_hops=2, walk="strongest", limit=99
    )
    full_request = subgraph_request | {
        "nodes": [{"id": node, "similarity": similarity} for node, similarity in graph.nodes(data="similarity")],
        "edges": [{"source": source, "target": target, **data} for source, target, data in graph.edges(data=True)],
        "direction": direction if graph.is_directed() else "both",
    }

    assert len(subgraph_request["edges"]) < len(full_request["edges"])
    assert get_scored_paths(pathrank.rank(subgraph_request)) == get_scored_paths(pathrank.rank(full_request)) != []
