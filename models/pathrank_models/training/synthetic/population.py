"""Samples the users that the pretrained model is trained on, with both shared and individual preferences."""

from collections.abc import Iterable
from dataclasses import replace
from random import Random

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.evaluation.replay import History
from pathrank_models.training.synthetic.graphs import NODE_TYPES, RELATIONS, START_TIMESTAMP, RelationPattern
from pathrank_models.training.synthetic.users import SyntheticSession, SyntheticUser, simulate_sessions

# The subpath preferences of every user whose graph uses the pretrained vocabulary.
SHARED_PREFERENCES: dict[RelationPattern, float] = {
    ("uses", "requires"): 3.0,
    ("depends_on", "owned_by"): 3.0,
    ("learned_from", "teaches"): 3.0,
    ("triggers", "impacts"): 3.0,
    ("supersedes",): 4.0,
    ("related_to",): -1.0,
    ("contradicts",): -2.0,
}
INTENTS: list[RelationPattern] = [("blocks",), ("built",), ("produces", "consumes"), ("knows",)]

_COLD_START_PROBABILITY = 0.9
_ARRIVAL_INTERVAL_SECONDS = SECONDS_PER_DAY / 4
# A `displayed_count` above the number of results of any synthetic request.
_DISPLAY_ALL = 1000


def generate_training_history(user_count: int, seed: int) -> History:
    """Return the sessions of `user_count` users. They arrive one by one, so the latest requests are from new users."""
    rng = Random(seed)
    sessions: list[SyntheticSession] = []
    for user_index in range(user_count):
        is_cold_start = rng.random() < _COLD_START_PROBABILITY
        user = _sample_user(f"synthetic-{user_index}", rng, is_cold_start=is_cold_start)
        session_count = 1 if is_cold_start else rng.choice([3, 8, 15, 30])
        start_timestamp = START_TIMESTAMP + user_index * _ARRIVAL_INTERVAL_SECONDS
        sessions += simulate_sessions(user, session_count, rng, start_timestamp=start_timestamp)
    return build_history(sessions)


def generate_holdout_history(rng: Random, user_count: int = 15, session_count: int = 8) -> History:
    """Return the sessions of separate users, who give binary ratings and see every result regardless of its rank."""
    sessions: list[SyntheticSession] = []
    for user_index in range(user_count):
        user = _sample_user(f"held-out-{user_index}", rng, is_cold_start=False)
        user = replace(user, uses_graded_ratings=False, displayed_count=_DISPLAY_ALL)
        sessions += simulate_sessions(user, session_count, rng)
    return build_history(sessions)


def build_history(sessions: Iterable[SyntheticSession]) -> History:
    """Return the requests of `sessions` with the feedback that their users sent."""
    session_list = list(sessions)
    requests = [session.request for session in session_list]
    feedback = [rating for session in session_list for rating in session.feedback]
    return History.from_messages(requests, feedback)


def _sample_user(agent_id: str, rng: Random, *, is_cold_start: bool) -> SyntheticUser:
    """Return a random user.

    A cold-start user has a single session and therefore no path memory. It has only the shared preferences.
    """
    # Many real graphs use names outside the pretrained vocabulary. There, only memory and static evidence are useful.
    uses_known_names = rng.random() < 0.5
    if uses_known_names:
        relations = RELATIONS
        subpath_preferences = dict(SHARED_PREFERENCES)
    else:
        relations = [f"relation_{index}" for index in range(rng.choice([2, 4, 8, 20]))]
        subpath_preferences = {}
    max_hops = rng.randint(3, 5)

    exact_path_preferences: dict[RelationPattern, float] = {}
    if not is_cold_start:
        # 30% of these users prefer one exact pattern, and 30% one subpath. Independently, 20% dislike one relation.
        preference_draw = rng.random()
        if preference_draw < 0.3:
            utility = rng.uniform(6, 14)
            pattern = tuple(rng.choices(relations, k=rng.randint(2, max_hops)))
            exact_path_preferences[pattern] = utility
        elif preference_draw < 0.6:
            utility = rng.uniform(5, 12)
            pattern = tuple(rng.choices(relations, k=rng.choice([1, 2, 2, 3])))
            subpath_preferences[pattern] = utility
        if rng.random() < 0.2:
            pattern = (rng.choice(relations),)
            subpath_preferences[pattern] = -5.0

    return SyntheticUser(
        agent_id,
        subpath_preferences,
        exact_path_preferences=exact_path_preferences,
        intents=INTENTS if uses_known_names and rng.random() < 0.4 else (),
        repeat_utility=rng.choice([0, 0, 2, 4]),
        crossing_utility=-0.2,
        relevance_exponent=rng.uniform(1.5, 4),
        support_exponent=rng.uniform(0, 2),
        displayed_count=_DISPLAY_ALL if is_cold_start else rng.choice([20, _DISPLAY_ALL, _DISPLAY_ALL]),
        uses_graded_ratings=is_cold_start or rng.random() < 0.2,
        negative_rating_probability=rng.choice([0, 0.05, 0.15, 0.4]),
        relations=relations,
        node_types=NODE_TYPES if uses_known_names else ["other"],
        max_hops=max_hops,
        session_interval_seconds=rng.choice([600, 3600, SECONDS_PER_DAY]),
    )
