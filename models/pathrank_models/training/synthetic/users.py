"""Simulates a user who finds a few paths of each request relevant, and rates the displayed results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from random import Random

import numpy as np

from pathrank_models.arrays import select_min_per_group
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import ScoredRequest, score_request
from pathrank_models.training.synthetic.graphs import (
    NODE_TYPES,
    RELATIONS,
    START_TIMESTAMP,
    RandomGraph,
    RelationPattern,
)
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Request

QUERY_EMBEDDING_SIZE = 8

# The utility that a path gains from each relation pattern.
Preferences = Mapping[RelationPattern, float]

_SCORING_CONFIG = ScoringConfig()
_FEEDBACK_DELAY_SECONDS = 30
_MAX_SUBPATH_LENGTH = 3
_MAX_INJECTED_SUBPATHS = 3


@dataclass(frozen=True)
class SyntheticUser:
    """The parameters of a simulated user. The utility of a path is the log odds that the user finds it relevant."""

    agent_id: str
    # These apply to a path that contains the pattern, of at most three relations.
    subpath_preferences: Preferences = field(default_factory=dict)
    _: KW_ONLY
    # These apply to a path whose relations equal the pattern.
    exact_path_preferences: Preferences = field(default_factory=dict)
    # Each request's `query_embedding` selects one of these subpath patterns, which then has `intent_utility`.
    intents: Sequence[RelationPattern] = ()
    intent_utility: float = 4.0
    # The utility of a path that was relevant in an earlier session.
    repeat_utility: float = 0.0
    # The utility of each community boundary that a path crosses.
    crossing_utility: float = 0.0
    # The odds are proportional to the end node's static relevance raised to this power.
    relevance_exponent: float = 3.0
    # They are also proportional to this power of the end node's support (its sum of path scores) over its structure.
    support_exponent: float = 0.0
    # The user sees and rates only this many results of the static ranking.
    displayed_count: int = 20
    # The probability that the user rates a displayed non-relevant result negatively.
    negative_rating_probability: float = 0.25
    # If true, the user instead rates every displayed result by its probability of relevance, without sampling noise.
    uses_graded_ratings: bool = False
    # The parameters of the user's graph.
    relations: Sequence[str] = tuple(RELATIONS)
    node_types: Sequence[str] = tuple(NODE_TYPES)
    max_hops: int = 4
    session_interval_seconds: float = 3600.0


@dataclass(frozen=True)
class SyntheticSession:
    """One request and its ratings."""

    request: Request
    # A positive rating for every relevant path, whether or not it was displayed.
    ground_truth: list[ValidatedFeedback]
    # The ratings that the user sent.
    feedback: list[ValidatedFeedback]


def simulate_sessions(
    user: SyntheticUser, session_count: int, rng: Random, start_timestamp: float = START_TIMESTAMP
) -> Iterator[SyntheticSession]:
    """Lazily yield `session_count` consecutive sessions of `user` on one new random graph."""
    simulator = _SessionSimulator(user, rng)
    for session_index in range(session_count):
        timestamp = start_timestamp + session_index * user.session_interval_seconds
        yield simulator.simulate_session(f"r{session_index}", timestamp)


class _SessionSimulator:
    """Holds the state that persists between one user's sessions: the graph, and the paths that were relevant."""

    def __init__(self, user: SyntheticUser, rng: Random) -> None:
        self._user = user
        self._rng = rng
        self._graph = RandomGraph(rng, relations=user.relations, node_types=user.node_types, max_hops=user.max_hops)
        self._previously_relevant_paths: set[tuple[str, ...]] = set()

    def simulate_session(self, request_id: str, timestamp: float) -> SyntheticSession:
        user = self._user
        preferences, query_embedding = self._sample_intent()
        request = self._graph.generate_request(
            agent_id=user.agent_id,
            request_id=request_id,
            timestamp=timestamp,
            injected_patterns=self._sample_injected_patterns(),
        )
        request.query_embedding = query_embedding
        scored = score_request(request, _SCORING_CONFIG, now=None)
        path_node_ids, path_relations = scored.paths.get_ids_and_relations(scored.graph)

        utilities = self._compute_utilities(scored, preferences, path_relations)
        for path_index, node_ids in enumerate(path_node_ids):
            if tuple(node_ids) in self._previously_relevant_paths:
                utilities[path_index] += user.repeat_utility
        relevant_paths = self._sample_relevant_paths(utilities)
        self._previously_relevant_paths.update(tuple(path_node_ids[path_index]) for path_index in relevant_paths)

        def build_feedback(path_index: int, rating: float) -> ValidatedFeedback:
            return ValidatedFeedback(
                agent_id=user.agent_id,
                request_id=request_id,
                path=path_node_ids[path_index],
                relations=path_relations[path_index],
                rating=rating,
                timestamp=timestamp + _FEEDBACK_DELAY_SECONDS,
            )

        ratings = self._sample_ratings(scored, utilities, relevant_paths)
        return SyntheticSession(
            request,
            ground_truth=[build_feedback(path_index, 1.0) for path_index in relevant_paths],
            feedback=[build_feedback(path_index, rating) for path_index, rating in ratings.items()],
        )

    def _sample_intent(self) -> tuple[Preferences, list[float] | None]:
        """Return the subpath preferences of one request, and a noisy one-hot embedding of its intent, if any."""
        user = self._user
        if not user.intents:
            return user.subpath_preferences, None
        intent_index = self._rng.randrange(len(user.intents))
        preferences = {**user.subpath_preferences, user.intents[intent_index]: user.intent_utility}
        one_hot = [float(dimension == intent_index) for dimension in range(QUERY_EMBEDDING_SIZE)]
        return preferences, [round(value + self._rng.gauss(0, 0.1), 2) for value in one_hot]

    def _sample_injected_patterns(self) -> list[RelationPattern]:
        """Return some of the user's patterns, and some of those reversed, as hard negatives."""
        user = self._user
        rng = self._rng
        patterns = [*user.exact_path_preferences] * 2
        subpaths = [*user.subpath_preferences, *user.intents]
        for subpath in rng.sample(subpaths, min(len(subpaths), _MAX_INJECTED_SUBPATHS)):
            padding_length = rng.randint(0, max(user.max_hops - len(subpath), 0))
            padding = rng.choices(user.relations, k=padding_length)
            offset = rng.randint(0, padding_length)
            patterns.append((*padding[:offset], *subpath, *padding[offset:]))
        reversed_patterns = [pattern[::-1] for pattern in patterns if len(pattern) > 1 and rng.random() < 0.5]
        return patterns + reversed_patterns

    def _compute_utilities(
        self, scored: ScoredRequest, preferences: Preferences, path_relations: list[list[str]]
    ) -> list[float]:
        """Return the utility of each candidate path, without `repeat_utility`."""
        user = self._user
        paths = scored.paths
        support = np.bincount(paths.end_nodes, paths.score)
        crossing_counts = scored.graph.crosses_community[paths.edges].sum(axis=1).tolist()
        utilities = []
        for path_index, end_node in enumerate(paths.end_nodes.tolist()):
            static_utility = user.relevance_exponent * math.log(scored.relevance[end_node])
            static_utility += math.log(paths.score[path_index] / support[end_node])
            static_utility += user.support_exponent * math.log(support[end_node] / scored.structure[end_node])

            pattern = tuple(path_relations[path_index])
            pattern_utility = math.fsum(preferences.get(subpath, 0.0) for subpath in _collect_subpaths(pattern))
            pattern_utility += user.exact_path_preferences.get(pattern, 0.0)
            utilities.append(static_utility + pattern_utility + user.crossing_utility * crossing_counts[path_index])
        return utilities

    def _sample_relevant_paths(self, utilities: list[float]) -> list[int]:
        """Return one or two path indexes, sampled without replacement from the softmax of `utilities`."""
        # This is the Gumbel-max trick.
        noisy_utilities = [utility - math.log(self._rng.expovariate(1)) for utility in utilities]
        order = sorted(range(len(utilities)), key=noisy_utilities.__getitem__, reverse=True)
        return order[: self._rng.randint(1, 2)]

    def _sample_ratings(
        self, scored: ScoredRequest, utilities: list[float], relevant_paths: list[int]
    ) -> dict[int, float]:
        """Return the user's ratings by path index. Only paths to displayed results are rated."""
        user = self._user
        displayed_paths = scored.best_path_rows[: user.displayed_count].tolist()
        ratings = {index: -1.0 for index in displayed_paths if self._rng.random() < user.negative_rating_probability}
        ratings |= dict.fromkeys(relevant_paths, 1.0)
        if user.uses_graded_ratings:
            ratings = _compute_graded_ratings(scored, utilities)
        return {
            index: rating for index, rating in ratings.items() if scored.end_node_indexes[index] < user.displayed_count
        }


def _collect_subpaths(pattern: RelationPattern) -> set[RelationPattern]:
    """Return the distinct runs of up to `_MAX_SUBPATH_LENGTH` consecutive relations in `pattern`."""
    lengths = range(1, _MAX_SUBPATH_LENGTH + 1)
    return {pattern[start : start + length] for length in lengths for start in range(len(pattern))}


def _compute_graded_ratings(scored: ScoredRequest, utilities: list[float]) -> dict[int, float]:
    """Rate the best path to each node by the node's probability of relevance, relative to the most probable node."""
    path_odds = np.exp(np.array(utilities) - max(utilities, default=0))
    node_odds = np.bincount(scored.end_node_indexes, path_odds)
    node_ratings = (node_odds / node_odds.max(initial=1e-9)).round(3).tolist()
    best_paths = select_min_per_group(scored.end_node_indexes, -path_odds).tolist()
    return {path_index: rating for path_index, rating in zip(best_paths, node_ratings, strict=True) if rating}
