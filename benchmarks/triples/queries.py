"""Builds link-prediction queries, and converts them to pathrank requests."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from benchmarks.triples.graph import NO_EDGE, PathSet, Triple, TripleGraph
from pathrank_models.arrays import select_min_per_group
from pathrank_schemas.inbound import Node, Request

MAX_PATHS_PER_REQUEST = 600
# The tails of one head and relation are split among at most this many training queries.
_MAX_TAIL_SPLITS = 4
_MAX_TRAINING_QUERIES = 4000


@dataclass(frozen=True)
class Query:
    """A head and a relation, with the tails to predict and the paths that a scorer may use."""

    head: str
    relation: str
    target_tails: list[str]
    # Every path to an entity that is not already a known tail.
    all_paths: PathSet
    # The subset of `all_paths` that the request contains.
    candidate_paths: PathSet


# Maps a query to the scores of all entities, with shape (entity,). An entity that no path reaches scores -inf.
type EntityScorer = Callable[[Query], np.ndarray]


def build_training_queries(
    graph: TripleGraph, triples: list[Triple], rng: Random, fraction: float = 1.0
) -> list[Query]:
    """Return shuffled queries that each hide some tails of one head and relation, and treat the rest as known.

    `fraction` is the share of these queries that is sampled.
    """
    splits = []
    for (head, relation), tails in _group_tails(triples).items():
        rng.shuffle(tails)
        for split_index in range(min(len(tails), _MAX_TAIL_SPLITS)):
            target_tails = tails[split_index::_MAX_TAIL_SPLITS]
            known_tails = [tail for tail in tails if tail not in target_tails]
            splits.append((head, relation, target_tails, known_tails))
    sampled_splits = rng.sample(splits, round(fraction * min(len(splits), _MAX_TRAINING_QUERIES)))
    # Sorting groups the queries by head, so that the graph's path cache is effective.
    queries = [
        _build_query(graph, head, relation, target_tails=target_tails, known_tails=known_tails)
        for head, relation, target_tails, known_tails in sorted(sampled_splits)
    ]
    rng.shuffle(queries)
    return queries


def build_held_out_queries(graph: TripleGraph, triples: list[Triple], known_triples: list[Triple]) -> Iterator[Query]:
    """Yield one query per head and relation in `triples`, with the tails in `known_triples` filtered out.

    A head or relation that is not in `graph` yields no query, so its triples count as misses.
    """
    known_tails_by_key = _group_tails(known_triples)
    for (head, relation), target_tails in sorted(_group_tails(triples).items()):
        if head in graph.entity_indexes and relation in graph.relation_indexes:
            known_tails = [tail for tail in known_tails_by_key[head, relation] if tail not in target_tails]
            yield _build_query(graph, head, relation, target_tails=target_tails, known_tails=known_tails)


def build_request(graph: TripleGraph, query: Query) -> Request:
    """Return a request with the query's candidate paths, and its relation as a one-hot query embedding.

    Nodes have no type, so the model can learn only patterns of relations.
    """
    candidates = query.candidate_paths
    edge_pairs = np.stack((candidates.first_edges, candidates.second_edges), axis=1)
    used_edges, request_edge_indexes = np.unique(edge_pairs, return_inverse=True)
    if NO_EDGE in used_edges:
        # NO_EDGE sorts first. Removing it shifts every index down by one, which maps its own index to NO_EDGE.
        used_edges = used_edges[1:]
        request_edge_indexes = request_edge_indexes - 1
    edges = [graph.edges[index] for index in used_edges]
    paths = [
        [first] if second == NO_EDGE else [first, second]
        for first, second in request_edge_indexes.reshape(-1, 2).tolist()
    ]
    node_ids = dict.fromkeys([query.head, *(edge.target for edge in edges)])
    nodes = [Node(node_id, density=int(graph.out_degrees[graph.entity_indexes[node_id]])) for node_id in node_ids]
    return Request(
        request_id="query",
        agent_id="linker",
        timestamp=0,
        query_embedding=[float(relation == query.relation) for relation in graph.relations],
        roots=[query.head],
        nodes=nodes,
        edges=edges,
        paths=paths,
    )


def _group_tails(triples: list[Triple]) -> defaultdict[tuple[str, str], list[str]]:
    """Return the tails of each (head, relation) pair."""
    tails_by_key = defaultdict(list)
    for head, relation, tail in triples:
        tails_by_key[head, relation].append(tail)
    return tails_by_key


def _build_query(
    graph: TripleGraph, head: str, relation: str, *, target_tails: list[str], known_tails: list[str]
) -> Query:
    """Return a query without the paths that end at a known tail, or that use a target triple or its inverse."""
    target_triples = (Triple(head, relation, tail) for tail in target_tails)
    hidden_edges = [graph.edge_indexes[triple] for triple in target_triples if triple in graph.edge_indexes]
    known_entities = [graph.entity_indexes[tail] for tail in known_tails if tail in graph.entity_indexes]

    paths = graph.find_paths(graph.entity_indexes[head])
    # Clearing the lowest bit maps an inverse edge to its forward edge.
    uses_hidden_edge = np.isin(paths.first_edges & ~1, hidden_edges) | np.isin(paths.second_edges & ~1, hidden_edges)
    ends_at_known_tail = np.isin(paths.end_entities, known_entities)
    paths = paths[~(uses_hidden_edge | ends_at_known_tail)]
    return Query(
        head=head,
        relation=relation,
        target_tails=target_tails,
        all_paths=paths,
        candidate_paths=_select_candidate_paths(graph, paths, graph.relation_indexes[relation]),
    )


def _select_candidate_paths(graph: TripleGraph, paths: PathSet, relation_index: int) -> PathSet:
    """Select up to MAX_PATHS_PER_REQUEST paths, round-robin over their end entities.

    An entity contributes only its strongest path for each pattern: one-hop paths first, then paths that use the
    query's relation, then the rest, each group in descending order of strength.
    """
    strengths = graph.edge_strengths[paths.first_edges] * graph.edge_strengths[paths.second_edges]
    strongest_rows = select_min_per_group(paths.end_entities * graph.pattern_count + paths.pattern_ids, -strengths)
    paths = paths[strongest_rows]
    strengths = strengths[strongest_rows]

    query_edge_type = 2 * relation_index
    starts_with_relation = graph.edge_types[paths.first_edges] == query_edge_type
    ends_with_relation = graph.edge_types[paths.second_edges] == query_edge_type
    uses_relation = starts_with_relation | ends_with_relation
    has_two_hops = paths.second_edges != NO_EDGE
    order = np.lexsort((-strengths, ~uses_relation, has_two_hops, paths.end_entities))
    paths = paths[order]
    strengths = strengths[order]

    rank_within_entity = np.arange(len(order)) - paths.end_entities.searchsorted(paths.end_entities)
    return paths[np.lexsort((-strengths, rank_within_entity))[:MAX_PATHS_PER_REQUEST]]
