import re
from pathlib import Path

import pytest

from pathrank_models.ssm.fallback import (
    FallbackError,
    FallbackReason,
    NonFiniteScoreError,
    get_fallback_reason,
    is_expected_failure,
)

OPERATIONS_PAGE = Path(__file__).parents[3] / "docs" / "operations.md"


@pytest.mark.parametrize(
    ("error", "expected_reason", "is_expected"),
    [
        (FallbackError(FallbackReason.TIMEOUT), "timeout", True),
        (FallbackError(FallbackReason.MODEL_ERROR, "reported by the sidecar"), "model_error", True),
        (NonFiniteScoreError(), "non_finite_score", True),
        (ZeroDivisionError(), "model_error", False),
    ],
)
def test_exception_maps_to_its_fallback_reason(error, expected_reason, is_expected):
    assert get_fallback_reason(error) == expected_reason
    assert is_expected_failure(error) == is_expected


def test_fallback_reasons_equal_the_documented_reasons():
    table = re.search(r"^\| `fallback` \|.*\n((?:\|.*\n)+)", OPERATIONS_PAGE.read_text(), re.MULTILINE)[1]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines())
    assert set(re.findall(r"`(\w+)`", first_column)) == set(FallbackReason)
