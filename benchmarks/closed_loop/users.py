"""Simulated users. Each maps the true relevance of the shown results to ratings, by position from 0."""

from collections.abc import Callable, Sequence
from random import Random

type User = Callable[[Sequence[bool], Random], dict[int, float]]

_RELEVANT_CLICK_PROBABILITY = 0.9
_IRRELEVANT_CLICK_PROBABILITY = 0.02
_CASCADE_CONTINUATION_PROBABILITY = 0.9


def rate_by_position(relevance: Sequence[bool], rng: Random) -> dict[int, float]:
    """Examine rank k with probability 1 / k, and give positive ratings only."""
    return {
        position: 1.0
        for position, is_relevant in enumerate(relevance)
        if rng.random() < 1 / (position + 1) and _draw_click(is_relevant, rng)
    }


def rate_until_first_click(relevance: Sequence[bool], rng: Random) -> dict[int, float]:
    """Examine the results in order, and stop at the first click or, sometimes, earlier."""
    for position, is_relevant in enumerate(relevance):
        if _draw_click(is_relevant, rng):
            return {position: 1.0}
        if rng.random() > _CASCADE_CONTINUATION_PROBABILITY:
            break
    return {}


def rate_all(relevance: Sequence[bool], rng: Random) -> dict[int, float]:
    """Rate every result 1 or -1, with the errors of the other users."""
    return {position: 1.0 if _draw_click(is_relevant, rng) else -1.0 for position, is_relevant in enumerate(relevance)}


def rate_by_coin_toss(relevance: Sequence[bool], rng: Random) -> dict[int, float]:
    """Examine rank k with probability 1 / k, and rate it 1 or -1 at random."""
    positions = [position for position in range(len(relevance)) if rng.random() < 1 / (position + 1)]
    return {position: rng.choice((1.0, -1.0)) for position in positions}


def _draw_click(is_relevant: bool, rng: Random) -> bool:
    return rng.random() < (_RELEVANT_CLICK_PROBABILITY if is_relevant else _IRRELEVANT_CLICK_PROBABILITY)


USERS: dict[str, User] = {
    "position": rate_by_position,
    "cascade": rate_until_first_click,
    "llm": rate_all,
    "coin": rate_by_coin_toss,
}
