"""Team-draft interleaving: merges two orders so that ratings show which is better, whatever the position bias."""

from collections.abc import Collection, Iterable, Sequence
from hashlib import shake_128
from typing import NamedTuple

from pathrank_schemas.outbound import Team


class Pick(NamedTuple):
    """One result of an interleaved order."""

    node: int
    # None if both orders chose the node, so that its rating favors neither.
    team: Team | None


def interleave_orders(
    control: Sequence[int], candidate: Sequence[int], *, seed: bytes, protected: Collection[int] = ()
) -> list[Pick]:
    """Merge two orders of equal length into one of that length. Equal arguments give an equal result.

    In each round, both orders choose their best remaining node. If they agree, it is appended with no team. Otherwise
    both nodes are appended, in an order that one pseudorandom bit of `seed` decides. The two teams therefore have the
    same distribution of positions.

    The nodes in `protected`, which must be in both orders, are always in the result.
    """
    limit = len(control)
    random_bytes = iter(shake_128(seed).digest(limit))
    picked: set[int] = set()
    remaining_control = (node for node in control if node not in picked)
    remaining_candidate = (node for node in candidate if node not in picked)
    picks: list[Pick] = []
    for control_node, candidate_node in zip(remaining_control, remaining_candidate, strict=False):
        picked.update((control_node, candidate_node))
        if control_node == candidate_node:
            picks.append(Pick(control_node, None))
        else:
            pair = [Pick(control_node, "control"), Pick(candidate_node, "candidate")]
            picks += reversed(pair) if next(random_bytes) % 2 else pair
    return _truncate_picks(picks, limit, protected)


def _truncate_picks(picks: Iterable[Pick], limit: int, protected: Collection[int]) -> list[Pick]:
    """Return the protected picks and the first of the others, `limit` in total, in their order."""
    capacity = limit - len(protected)
    kept = []
    for pick in picks:
        if pick.node in protected:
            kept.append(pick)
        elif capacity:
            kept.append(pick)
            capacity -= 1
    return kept
