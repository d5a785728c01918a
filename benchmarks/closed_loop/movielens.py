"""MovieLens as a workload: recommend films from a graph of at most two hops, judged by the user's real ratings.

A request starts at a few films that a user liked in the first half of their history. It reaches other films directly,
if the same people like both, or through a genre. A film is relevant if the user liked it in the second half. The graph
is built from the first halves alone.
"""

import math
from collections import Counter, defaultdict
from functools import cache
from itertools import chain
from pathlib import Path
from random import Random

from benchmarks.closed_loop.workload import Query, Workload
from benchmarks.movielens import read_histories
from pathrank_schemas.inbound import Edge, Node, Request

_ROOT_COUNT = 3
_NEIGHBORS_PER_FILM = 8
_FILMS_PER_GENRE = 4
_MIN_LIKE_COUNT = 3
_TEST_FRACTION = 0.3
_TEST_QUERIES_PER_USER = 4


class _FilmGraph:
    """The genres and the co-liked neighbors of films, from the events in `histories`."""

    def __init__(self, histories: list[list[dict]]) -> None:
        self._genres = {event["item_id"]: event["features"] for event in chain.from_iterable(histories)}
        self._rating_counts = Counter(event["item_id"] for event in chain.from_iterable(histories))
        self._likes_by_film = defaultdict(list)
        for liked_films in map(_get_liked_films, histories):
            for film in liked_films:
                self._likes_by_film[film].append(liked_films)
        self._like_counts = Counter({film: len(likes) for film, likes in self._likes_by_film.items()})
        self._films_by_genre = defaultdict(list)
        for film, like_count in self._like_counts.items():
            for genre in self._genres[film] if like_count >= _MIN_LIKE_COUNT else ():
                self._films_by_genre[genre].append(film)
        self._find_neighbors = cache(self._compute_neighbors)

    def build_request(self, roots: list[str], seen_films: set[str], rng: Random) -> Request:
        """Return a request for the neighbors of `roots`, and a sample of the films of their genres."""
        edges = [edge for root in roots for edge in self._find_neighbors(root) if edge.target not in seen_films]
        paths = [[index] for index in range(len(edges))]
        for root in roots:
            for genre in self._genres[root]:
                genre_edge_index = len(edges)
                edges.append(Edge(root, genre, "has_genre"))
                genre_films = self._films_by_genre[genre]
                for film in rng.sample(genre_films, min(_FILMS_PER_GENRE, len(genre_films))):
                    if film not in seen_films:
                        paths.append([genre_edge_index, len(edges)])
                        edges.append(Edge(genre, film, "genre_of"))
        node_ids = dict.fromkeys([*roots, *(edge.target for edge in edges)])
        nodes = [self._build_node(node_id, roots) for node_id in node_ids]
        return Request("", "", roots=roots, nodes=nodes, edges=edges, paths=paths)

    def _build_node(self, node_id: str, roots: list[str]) -> Node:
        """Return a genre, or a film whose similarity is the highest Jaccard index of its genres and a root's."""
        if node_id not in self._genres:
            return Node(node_id, type="genre")
        genres = set(self._genres[node_id])
        similarity = max(
            len(genres.intersection(self._genres[root])) / len(genres.union(self._genres[root])) for root in roots
        )
        return Node(node_id, type="film", similarity=similarity, density=self._rating_counts[node_id])

    def _compute_neighbors(self, film: str) -> list[Edge]:
        """Return edges to the films with the highest cosine similarity of the users who liked them."""
        shared_counts = Counter(chain.from_iterable(self._likes_by_film[film]))
        cosines = {
            other: count / math.sqrt(self._like_counts[film] * self._like_counts[other])
            for other, count in shared_counts.items()
            if other != film and self._like_counts[other] >= _MIN_LIKE_COUNT
        }
        neighbors = sorted(cosines, key=cosines.__getitem__, reverse=True)[:_NEIGHBORS_PER_FILM]
        return [Edge(film, other, "liked_with", strength=cosines[other]) for other in neighbors]


def load_workload(directory: Path, rng: Random) -> Workload:
    """Return the requests of most users as traffic, and those of the others as test queries."""
    halves = [(events[: len(events) // 2], events[len(events) // 2 :]) for events in read_histories(directory).values()]
    graph = _FilmGraph([past for past, _ in halves])
    users = [
        (_get_liked_films(past), {event["item_id"] for event in past}, frozenset(_get_liked_films(future)))
        for past, future in halves
        if len(_get_liked_films(past)) >= _ROOT_COUNT
    ]

    def build_query(liked_films: list[str], seen_films: set[str], relevant_ids: frozenset[str]) -> Query:
        return Query(graph.build_request(rng.sample(liked_films, _ROOT_COUNT), seen_films, rng), relevant_ids)

    rng.shuffle(users)
    test_count = round(_TEST_FRACTION * len(users))
    traffic_users = users[test_count:]
    return Workload(
        draw_query=lambda: build_query(*rng.choice(traffic_users)),
        test_queries=[build_query(*user) for user in users[:test_count] * _TEST_QUERIES_PER_USER],
        agent_count=None,
    )


def _get_liked_films(events: list[dict]) -> list[str]:
    return [event["item_id"] for event in events if event["type"] == "save"]
