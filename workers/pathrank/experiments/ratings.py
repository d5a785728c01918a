"""Resolves all forms of feedback in a request's row into one rating for each path."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec import msgpack

from pathrank.experiments.records import (
    DISPLAY_FIELD,
    RANKING_FIELD,
    StoredRanking,
    StoredRating,
    hash_path,
    truncate_names,
    unpack_ranks,
    unpack_served_paths,
)
from pathrank.storage.experiment_store import REPEATED_FIELD_PREFIX, ExperimentRow, compute_digest
from pathrank_schemas.decoding import MAX_CLOCK_SKEW_SECONDS
from pathrank_schemas.feedback import ItemSignal, resolve_rating
from pathrank_schemas.outbound import Team


class ServedPath(NamedTuple):
    """The path with which a result was served."""

    hash: int
    node_ids: list[str]
    relations: list[str]


class ResolvedRating(NamedTuple):
    """The rating that all messages about one path amount to."""

    path_hash: int
    end_node_hash: int
    relations: list[str]
    # 0 if every signal was withdrawn.
    rating: float
    # The latest message of each form and source, by the name of its field.
    messages: dict[str, StoredRating]


class RatedRequest:
    """A served ranking with its feedback."""

    def __init__(self, row: ExperimentRow) -> None:
        self._row = row
        self.ranking = msgpack.decode(row.values[RANKING_FIELD], type=StoredRanking)
        self._served_ranks = unpack_ranks(self.ranking.served_order)

    @classmethod
    def from_row(cls, row: ExperimentRow) -> RatedRequest | None:
        """Return the request in `row`, or None if its ranking has not arrived."""
        return cls(row) if RANKING_FIELD in row.values else None

    @cached_property
    def served_paths(self) -> dict[int, ServedPath]:
        """The served paths, by the hash of their end node."""
        # The ranking may have no stored paths.
        nodes_and_paths = zip(self._served_ranks, unpack_served_paths(self.ranking), strict=False)
        return {node_hash: ServedPath(hash_path(*path), *path) for node_hash, path in nodes_and_paths}

    @cached_property
    def shown_nodes(self) -> list[int]:
        """The hashes of the related results that the caller displayed, in order. By default, all that were served."""
        shown_order = self._row.values.get(DISPLAY_FIELD, self.ranking.served_order)
        return [node_hash for node_hash in unpack_ranks(shown_order) if node_hash in self._served_ranks]

    @cached_property
    def ratings(self) -> list[ResolvedRating]:
        """The ratings in a deterministic pseudorandom order, so that any prefix is an unbiased sample."""
        # Imported history is ranked again, and a rating that predates a ranking is no evidence about that ranking.
        min_timestamp = self.ranking.timestamp - MAX_CLOCK_SKEW_SECONDS
        messages_by_path: defaultdict[int, dict[str, StoredRating]] = defaultdict(dict)
        for name, value in self._row.values.items():
            if name.startswith(REPEATED_FIELD_PREFIX):
                stored = msgpack.decode(value, type=StoredRating)
                if stored.timestamp > min_timestamp and self._attach_served_path(stored):
                    messages_by_path[stored.path_hash][name] = stored
        path_hashes = sorted(messages_by_path, key=lambda path_hash: compute_digest(self._row.id, str(path_hash)))
        return [_resolve_messages(messages_by_path[path_hash]) for path_hash in path_hashes]

    @cached_property
    def node_ratings(self) -> dict[int, float]:
        """The highest rating of the paths to each rated node, by the node's hash."""
        ascending = sorted(self.ratings, key=lambda resolved: resolved.rating)
        return {resolved.end_node_hash: resolved.rating for resolved in ascending}

    def list_rated_results(self) -> Iterator[tuple[int, Team | None, float]]:
        """Yield the displayed rank, the team and the rating of each served result that has a rating.

        Results that a display report omits rank after the displayed ones.
        """
        teams: dict[int, Team] = dict.fromkeys(self.ranking.control_ranks, "control")
        teams.update(dict.fromkeys(self.ranking.candidate_ranks, "candidate"))
        for rank, node_hash in enumerate(dict.fromkeys([*self.shown_nodes, *self._served_ranks]), 1):
            if node_hash in self.node_ratings:
                yield rank, teams.get(self._served_ranks[node_hash]), self.node_ratings[node_hash]

    def _attach_served_path(self, stored: StoredRating) -> bool:
        """Set the path of an item signal to the served one. Return False if its item is not a related result."""
        if stored.request_id is None:
            return True
        served_path = self.served_paths.get(stored.end_node_hash)
        if served_path is None:
            return False
        stored.path_hash = served_path.hash
        stored.relations = truncate_names(served_path.relations)
        return True


def _resolve_messages(messages: dict[str, StoredRating]) -> ResolvedRating:
    """Return the rating of the path that all of `messages` are about."""
    signals = [
        # `resolve_rating` does not read the ids.
        ItemSignal("", "", "", stored.source, None if stored.is_withdrawn else stored.rating, stored.timestamp)
        for stored in messages.values()
    ]
    first_message = next(iter(messages.values()))
    return ResolvedRating(
        path_hash=first_message.path_hash,
        end_node_hash=first_message.end_node_hash,
        relations=first_message.relations,
        rating=resolve_rating(signals) or 0.0,
        messages=messages,
    )
