"""The orientation of given paths, and the paths that are dropped because they lead back to a start node."""

import pytest
from hypothesis import given

from pathrank_schemas.errors import InvalidMessage
from tests.support.graphs import EXPANSION_REQUESTS
from tests.support.ranking import rank_static, score_static

CONVERGING_EDGES = [
    {"source": "a", "target": "g", "type": "in_group", "strength": 0.2},
    {"source": "b", "target": "g", "type": "owns", "strength": 0.2},
]


def make_edges(*endpoint_pairs):
    return [{"source": source, "target": target} for source, target in endpoint_pairs]


def test_reversed_hop_keeps_its_relation_and_strength():
    (result,) = rank_static({"edges": CONVERGING_EDGES, "paths": [[0, 1]], "direction": "both"}).related
    assert result.path == ["a", "g", "b"]
    assert result.relations == ["in_group", "owns"]
    assert result.score == pytest.approx(0.0196)


@pytest.mark.parametrize(
    ("endpoint_pairs", "request_fields", "expected_path"),
    [
        (["ab"], {"direction": "both"}, "ab"),
        (["ab"], {"direction": "in"}, "ba"),
        (["ab"], {"direction": "both", "roots": ["b"]}, "ba"),
        (["ab"], {"direction": "in", "roots": ["a"]}, "ab"),
        (["ab"], {"direction": "both", "path_starts": ["b"]}, "ba"),
        (["12"], {"direction": "both", "path_starts": [2]}, "21"),
        (["ba", "bc"], {"direction": "both"}, "abc"),
        (["ba", "cb"], {"direction": "in"}, "abc"),
        (["ab", "bc"], {"direction": "in"}, "abc"),
        (["ab", "bc"], {"direction": "in", "roots": ["c"]}, "cba"),
        (["ab", "ab", "bc"], {"direction": "both"}, "babc"),
        (["ba", "bc", "dc", "de", "fe"], {"direction": "both"}, "abcdef"),
    ],
)
def test_path_is_oriented_by_its_start_its_edges_and_the_roots(endpoint_pairs, request_fields, expected_path):
    edges = [edge | {"type": "".join(sorted(edge.values()))} for edge in make_edges(*endpoint_pairs)]
    (result,) = rank_static({"edges": edges, "paths": [list(range(len(edges)))], **request_fields}).related
    assert "".join(result.path) == expected_path
    assert result.relations == ["".join(sorted(expected_path[hop : hop + 2])) for hop in range(len(edges))]


@given(EXPANSION_REQUESTS)
def test_paths_of_an_expansion_rank_equally_when_they_are_given(request):
    paths = score_static(request).paths
    edge_indexes = [[edge for edge in row if edge >= 0] for row in paths.edges.tolist()]
    assert rank_static(request | {"paths": edge_indexes}).related == rank_static(request).related


def test_too_long_path_is_dropped_from_paths_with_reversed_hops():
    request = {"edges": CONVERGING_EDGES, "paths": [[0, 1], [1]], "direction": "in", "max_hops": 1}
    ranking = rank_static(request)
    assert [result.path for result in ranking.related] == [["g", "b"]]
    assert ranking.stats.too_long == 1


@pytest.mark.parametrize(
    ("request_fields", "error_pattern"),
    [
        ({"paths": [[0, 1]]}, r'paths\[0\]: edge 1 does not start where edge 0 ends; set `direction` to "both"'),
        ({"paths": [[0], [0, 1, 2]], "direction": "both"}, r"paths\[1\]: edge 2 has no end where edge 1 leads"),
        ({"paths": [[0, 9]], "direction": "both"}, r"paths\[0\]: there is no edge 9"),
        ({"paths": [[0, 1]], "path_starts": ["g"]}, r"paths\[0\]: edge 1 has no end where edge 0 leads"),
        ({"paths": [[0]], "path_starts": ["b"]}, r"path_starts\[0\]: 'b' is not an end of edge 0"),
        ({"paths": [[0]], "path_starts": ["a", "b"]}, "path_starts: has 2 ids, but `paths` has 1"),
    ],
)
def test_disconnected_path_or_invalid_start_is_rejected(request_fields, error_pattern):
    with pytest.raises(InvalidMessage, match=error_pattern):
        rank_static({"edges": CONVERGING_EDGES + make_edges("xy"), **request_fields})


@pytest.mark.parametrize("direction", ["out", "both"])
def test_cycles_and_paths_between_roots_are_dropped_and_counted(direction):
    edges = make_edges("aa", "ab", "ba", "xy")
    paths = [[0], [1, 2], [3], [1]]
    ranking = rank_static({"roots": ["x", "y"], "edges": edges, "paths": paths, "direction": direction})
    assert [result.id for result in ranking.related] == ["b"]
    assert ranking.stats.ends_at_start == 3
    assert not ranking.partial
