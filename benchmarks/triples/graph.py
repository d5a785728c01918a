"""Loads files of triples, and enumerates the paths of one or two hops in the training graph."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pathrank_schemas.inbound import Edge

# The index of the second edge in a one-hop path. It selects the last element of the per-edge arrays of TripleGraph.
NO_EDGE = -1


class Triple(NamedTuple):
    head: str
    relation: str
    tail: str


def read_triples(directory: Path, *file_names: str) -> list[Triple]:
    """Return the distinct triples in the first of `file_names` that exists in `directory`.

    Each line holds a head, a relation and a tail, separated by tabs or else by whitespace. Raises SystemExit if none
    of the files exists, if a line is malformed, or if the file has no triples.
    """
    path = next((directory / name for name in file_names if (directory / name).is_file()), None)
    if path is None:
        raise SystemExit(f"{directory} has no {' or '.join(file_names)}")
    triples = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if not line.strip():
            continue
        fields = line.strip().split("\t" if "\t" in line else None)
        if len(fields) != 3:
            raise SystemExit(f"{path}: line {line_number}: expected head, relation and tail, but found {line!r}")
        triples.append(Triple(*fields))
    if not triples:
        raise SystemExit(f"{path} contains no triples")
    return list(dict.fromkeys(triples))


@dataclass(frozen=True)
class PathSet:
    """Paths of one or two hops from one head, as parallel arrays of shape (path,)."""

    first_edges: np.ndarray
    # NO_EDGE for a one-hop path.
    second_edges: np.ndarray
    end_entities: np.ndarray
    # Identifies the path's sequence of relations, including their directions.
    pattern_ids: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> PathSet:
        return PathSet(
            first_edges=self.first_edges[rows],
            second_edges=self.second_edges[rows],
            end_entities=self.end_entities[rows],
            pattern_ids=self.pattern_ids[rows],
        )


class TripleGraph:
    """A directed graph with two edges per triple: triple i is edge 2i, and its inverse is edge 2i + 1.

    Edge types are numbered in the same way: relation r has type 2r, and its inverse has type 2r + 1.
    """

    def __init__(self, triples: list[Triple]) -> None:
        arcs = []
        for triple in triples:
            arcs.append(triple)
            arcs.append(Triple(triple.tail, f"inverse of {triple.relation}", triple.head))
        self.entities = sorted({arc.head for arc in arcs})
        self.relations = sorted({triple.relation for triple in triples})
        self.entity_indexes = {name: index for index, name in enumerate(self.entities)}
        self.relation_indexes = {name: index for index, name in enumerate(self.relations)}
        self.edge_indexes = {triple: 2 * index for index, triple in enumerate(triples)}

        # An edge's strength is the inverse square root of the number of edges with the same source and relation.
        fan_out = Counter((arc.head, arc.relation) for arc in arcs)
        self.edges = [
            Edge(head, tail, relation, strength=round(fan_out[head, relation] ** -0.5, 3))
            for head, relation, tail in arcs
        ]

        # Both arrays end with an extra element for NO_EDGE.
        self.edge_strengths = np.array([*(edge.strength for edge in self.edges), 1.0])
        forward_types = 2 * np.array([self.relation_indexes[triple.relation] for triple in triples])
        edge_types = forward_types.repeat(2) + np.arange(len(arcs)) % 2
        no_edge_type = 2 * len(self.relations)
        self.edge_types = np.append(edge_types, no_edge_type)
        self._edge_type_count = no_edge_type + 1
        self.pattern_count = self._edge_type_count**2

        edge_sources = np.array([self.entity_indexes[arc.head] for arc in arcs])
        self._edge_targets = np.array([self.entity_indexes[arc.tail] for arc in arcs])
        self.out_degrees = np.bincount(edge_sources)
        self._outgoing_edges = np.split(edge_sources.argsort(kind="stable"), self.out_degrees.cumsum()[:-1])
        self.find_paths = lru_cache(maxsize=256)(self._find_paths)

    def _find_paths(self, head_index: int) -> PathSet:
        """Return every path of one or two hops from the entity `head_index` that ends at another entity."""
        direct_edges = self._outgoing_edges[head_index]
        continuations = [self._outgoing_edges[neighbor] for neighbor in self._edge_targets[direct_edges]]
        continuation_counts = [len(edges) for edges in continuations]
        first_edges = np.concatenate((direct_edges, direct_edges.repeat(continuation_counts)))
        second_edges = np.concatenate((np.full(len(direct_edges), NO_EDGE), *continuations))
        last_edges = np.where(second_edges == NO_EDGE, first_edges, second_edges)
        paths = PathSet(
            first_edges=first_edges,
            second_edges=second_edges,
            end_entities=self._edge_targets[last_edges],
            pattern_ids=self.edge_types[first_edges] * self._edge_type_count + self.edge_types[second_edges],
        )
        return paths[paths.end_entities != head_index]
