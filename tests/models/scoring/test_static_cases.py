"""Compares relevance scores with the reference values in tests/cases/static.jsonl."""

import json
from pathlib import Path

import pytest

from tests.support.ranking import rank_static

CASES_PATH = Path(__file__).parents[2] / "cases" / "static.jsonl"
CASES = [json.loads(line) for line in CASES_PATH.read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_relevance_matches_reference_values(case):
    expected = case["expect"]
    ranking = rank_static(case["request"], **case["settings"])
    for list_name in ("primaries", "related"):
        relevance_by_id = {result.id: result.parts.relevance for result in getattr(ranking, list_name)}
        assert relevance_by_id == pytest.approx(expected[list_name], abs=1e-9)
    assert ranking.stats.pruned_by_floor == expected["pruned_by_floor"]
    assert not ranking.partial
