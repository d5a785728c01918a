"""Team-draft interleaving of two orders."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathrank_models.interleaving import interleave_orders

ORDERS = st.permutations(range(8))


def test_agreed_nodes_have_no_team_and_contested_nodes_form_pairs():
    outcomes = {tuple(interleave_orders([0, 1, 2, 3], [0, 3, 1, 2], seed=bytes([seed]))) for seed in range(20)}
    assert outcomes == {
        ((0, None), (1, "control"), (3, "candidate"), (2, None)),
        ((0, None), (3, "candidate"), (1, "control"), (2, None)),
    }


@given(ORDERS, ORDERS, st.integers(0, 8), st.binary(max_size=4))
def test_result_is_repeatable_and_keeps_length_and_protected_nodes(control, candidate, limit, seed):
    control = control[:limit]
    candidate = candidate[:limit]
    protected = set(control[-2:]) & set(candidate)
    picks = interleave_orders(control, candidate, seed=seed, protected=protected)
    nodes = {pick.node for pick in picks}
    assert len(picks) == len(nodes) == limit
    assert protected <= nodes <= {*control, *candidate}
    assert picks == interleave_orders(control, candidate, seed=seed, protected=protected)


def test_both_teams_get_each_position_equally_often():
    counts = Counter()
    for seed in range(4000):
        counts.update(enumerate(pick.team for pick in interleave_orders([0, 1, 2], [3, 4, 5], seed=b"%d" % seed)))
    assert len(counts) == 6
    assert list(counts.values()) == pytest.approx([2000] * 6, abs=120)
