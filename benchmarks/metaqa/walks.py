"""Samples walks from a question's entity, without its answers or its hop count."""

from collections import defaultdict
from random import Random

from benchmarks.metaqa.dataset import HOP_COUNTS, Graph
from pathrank_schemas.inbound import Edge


def sample_walks(
    graph: Graph, root: str, rng: Random, *, walks_per_pattern: int, paths_per_pattern: int
) -> tuple[list[Edge], list[list[int]]]:
    """Return the edges and paths of a request, with up to `paths_per_pattern` acyclic walks for each pattern.

    Each hop extends up to `walks_per_pattern` walks of a pattern, as a limit in each step of a database query would.
    """
    selected_walks: list[list[Edge]] = []
    walks_by_pattern: dict[tuple[str, ...], list[list[Edge]]] = {(): [[]]}
    for _ in HOP_COUNTS:
        extensions = defaultdict(list)
        for pattern, walks in walks_by_pattern.items():
            for walk in walks:
                visited = [root, *(edge.target for edge in walk)]
                for relation, edges in graph[visited[-1]].items():
                    sampled_edges = _sample_up_to(edges, walks_per_pattern, rng)
                    extensions[*pattern, relation] += [
                        [*walk, edge] for edge in sampled_edges if edge.target not in visited
                    ]
        walks_by_pattern = {
            pattern: _sample_up_to(walks, walks_per_pattern, rng) for pattern, walks in extensions.items()
        }
        for walks in walks_by_pattern.values():
            selected_walks += _sample_up_to(walks, paths_per_pattern, rng)

    edges_by_identity = {id(edge): edge for walk in selected_walks for edge in walk}
    edge_indexes = {identity: index for index, identity in enumerate(edges_by_identity)}
    return list(edges_by_identity.values()), [[edge_indexes[id(edge)] for edge in walk] for walk in selected_walks]


def _sample_up_to[T](items: list[T], max_count: int, rng: Random) -> list[T]:
    return items if len(items) <= max_count else rng.sample(items, max_count)
