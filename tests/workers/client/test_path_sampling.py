"""The sampling of paths by the request builders."""

import random
import warnings
from collections import Counter
from itertools import pairwise

import networkx as nx
import pytest

import pathrank
from pathrank import InvalidMessage, PathSamplingWarning, request_from_networkx, request_from_paths
from pathrank.client.messages import build_request
from pathrank.settings import Settings
from pathrank_schemas.limits import Limits


def build_hub_graph(film_count):
    """Return the arguments for paths from a film: `film_count` through its genre, and three of other patterns."""
    films = [f"film{index}" for index in range(film_count)]
    edges = [{"source": film, "target": "drama", "type": "genre"} for film in ["start", *films]]
    edges += [
        {"source": "start", "target": "director", "type": "directed_by"},
        {"source": "start", "target": "original", "type": "remake_of"},
        {"source": "remake", "target": "start", "type": "remake_of"},
    ]
    return {
        "paths": [["start", "drama", film] for film in films]
        + [["start", end] for end in ("director", "original", "remake")],
        "nodes": [{"id": film, "similarity": index / film_count, "text": "é" * 20} for index, film in enumerate(films)],
        "edges": edges,
    }


def build_sample(**arguments):
    with pytest.warns(PathSamplingWarning):
        return request_from_paths("ada", **arguments)


def get_related_ids(request):
    ranking = pathrank.rank(request | {"limit": 1000})
    assert ranking.error is None
    return {result.id for result in ranking.related}


def test_paths_over_the_default_limit_are_sampled_and_reported():
    with pytest.warns(PathSamplingWarning, match="sampled 1,000 of 21,732 paths, with 4 of 4") as reports:
        request = request_from_paths("ada", **build_hub_graph(21_729))
    assert reports[0].filename == __file__
    assert (reports[0].message.path_count, reports[0].message.sampled_path_count) == (21_732, 1000)
    assert len(request["paths"]) == 1000
    build_request(Limits(), request)
    assert pathrank.rank(request).stats.over_bound == 0


def test_sample_has_every_pattern_and_the_most_similar_end_nodes():
    request = build_sample(**build_hub_graph(100), max_paths=5)
    assert get_related_ids(request) == {"director", "original", "remake", "film99", "film98"}
    assert [node["id"] for node in request["nodes"]] == ["film98", "film99"]


@pytest.mark.parametrize(
    "limits", [Limits(paths=30), Limits(nodes=30), Limits(edges=30), Limits(message_bytes=6000)], ids=str
)
def test_sample_is_within_each_limit(limits):
    request = build_sample(**build_hub_graph(100), limits=limits, query="q" * 500)
    build_request(limits, request)
    related_ids = get_related_ids(request)
    assert related_ids >= {"director", "original", "remake", "film99"}
    assert len(related_ids) > 20


def test_distinct_end_nodes_precede_further_paths_to_a_similar_one():
    paths = [["start", f"via{index}", "near"] for index in range(20)] + [["start", "via0", "far"]]
    nodes = [{"id": "near", "distance": 0.1}, {"id": "far", "distance": 5}]
    edges = [{"source": "start", "target": f"via{index}", "strength": (index + 1) / 20} for index in range(20)]
    ranking = pathrank.rank(build_sample(paths=paths, nodes=nodes, edges=edges, max_paths=2))
    assert [result.path for result in ranking.related] == [["start", "via19", "near"], ["start", "via0", "far"]]


def test_sample_does_not_depend_on_the_input_order():
    paths = [["start", f"end{index}"] for index in range(200)]
    samples = [
        get_related_ids(build_sample(paths=random.Random(seed).sample(paths, 200), max_paths=3)) for seed in (1, 2)
    ]
    # The literal shows that the sample is also the same in every process.
    assert samples[0] == samples[1] == {"end16", "end27", "end48"}


@pytest.mark.parametrize(
    "control", [{"exclude": ["best"]}, {"exclude_features": ["spam"]}, {"result_types": ["film"]}, {"roots": ["best"]}]
)
def test_end_node_that_cannot_be_a_result_is_dropped_first(control):
    nodes = [{"id": "best", "similarity": 1, "features": ["spam"]}, {"id": "other", "similarity": 0.1, "type": "film"}]
    request = build_sample(paths=[["start", "best"], ["start", "other"]], nodes=nodes, max_paths=1, **control)
    assert get_related_ids(request) == {"other"}


def test_constraint_stays_in_the_sample():
    graph = build_hub_graph(100)
    graph["nodes"][0]["constraint"] = True
    assert pathrank.rank(build_sample(**graph, max_paths=5)).constraints == ["film0"]


def test_unused_nodes_are_dropped_without_a_warning():
    nodes = [{"id": index} for index in range(50)]
    with warnings.catch_warnings(action="error"):
        request = request_from_paths("ada", [[1, 2], [3]], nodes=nodes, limits=Limits(nodes=10))
    assert request["nodes"] == nodes[1:4]


def test_limit_that_the_environment_raises_applies(monkeypatch):
    monkeypatch.setenv("PATHRANK_LIMITS_MESSAGE_BYTES", "9000000")
    nodes = [{"id": end, "text": "x" * 3_000_000} for end in "bc"]
    assert len(request_from_paths("ada", [["a", "b"], ["a", "c"]], nodes=nodes)["paths"]) == 2


def test_request_that_cannot_fit_is_rejected():
    arguments = {"nodes": [{"id": "b", "text": "x" * 3000}], "limits": Limits(message_bytes=2000)}
    with pytest.raises(InvalidMessage, match=r"^paths: none fits"):
        request_from_paths("ada", [["a", "b"]], **arguments)
    with pytest.raises(InvalidMessage, match=r"^roots: .*limits.message_bytes"):
        request_from_paths("ada", [["b"]], **arguments)
    with pytest.raises(InvalidMessage, match=r"^max_paths: must be at least 1"):
        request_from_paths("ada", [["a", "b"]], max_paths=0)


def test_networkx_subgraph_is_sampled_by_pattern():
    hub_graph = build_hub_graph(100)
    graph = nx.DiGraph((edge["source"], edge["target"], edge) for edge in hub_graph["edges"])
    graph.add_nodes_from((node["id"], node) for node in hub_graph["nodes"])
    with pytest.warns(PathSamplingWarning, match="5 of 5 relation patterns"):
        request = request_from_networkx("ada", graph, ["start"], direction="both", limits=Limits(edges=6))
    assert "paths" not in request
    assert Counter(edge["type"] for edge in request["edges"]) == {"genre": 3, "remake_of": 2, "directed_by": 1}
    assert get_related_ids(request) == {"drama", "director", "original", "remake", "film99", "film98"}


def test_builders_pass_through_edge_signals_and_request_controls():
    controls = {
        "exclude_seen": ["open"],
        "exclude_features": ["x"],
        "result_types": ["a"],
        "diversity": 0.5,
        "preset": "p",
    }
    edges = [{"source": "a", "target": end, "signals": {"bm25": 3}} for end in "bc"]
    graph = nx.DiGraph((edge["source"], edge["target"], edge) for edge in edges)
    with warnings.catch_warnings(action="ignore", category=PathSamplingWarning):
        for max_paths in (None, 1):
            for request in (
                request_from_paths("ada", [["a", "b"], ["a", "c"]], edges=edges, max_paths=max_paths, **controls),
                request_from_networkx("ada", graph, ["a"], max_paths=max_paths, **controls),
            ):
                assert request.items() >= controls.items()
                assert [edge["signals"] for edge in request["edges"]] == [{"bm25": 3}] * (max_paths or 2)


@pytest.mark.parametrize("seed", range(40))
def test_random_sample_is_accepted_and_has_only_given_paths(seed):
    rng = random.Random(seed)
    paths = [rng.sample(range(60), rng.randint(2, 4)) for _ in range(80)]
    edges = [
        {"source": source, "target": target, "type": rng.choice("abc")}
        for path in paths
        for source, target in (rng.sample(hop, 2) for hop in pairwise(path))
    ]
    nodes = [{"id": rng.randrange(60), "similarity": rng.random()} for _ in range(rng.choice([0, 90]))]
    limits = Limits(**{rng.choice(["nodes", "edges", "paths"]): 25, "message_bytes": rng.choice([2500, 10**6])})
    request = build_sample(paths=paths, nodes=nodes, edges=edges, limits=limits)
    ranking = pathrank.rank(request, settings=Settings(limits=limits))
    assert ranking.error is None
    assert ranking.related
    assert all(list(map(int, result.path)) in paths for result in ranking.related)
