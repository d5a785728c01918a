"""When continuous training retrains."""

import pytest

from pathrank_models.training.schedule import RetrainingConfig, should_retrain


@pytest.mark.parametrize(
    ("new_count", "trained_count", "is_testing", "expected"),
    [
        (299, 0, False, False),
        (300, 0, False, True),
        (999, 2000, False, False),
        (1000, 2000, False, True),
        (4999, 50_000, False, False),
        (5000, 50_000, False, True),
        (5000, 0, True, False),
    ],
)
def test_retraining_waits_for_growth_and_for_the_live_test(new_count, trained_count, is_testing, expected):
    config = RetrainingConfig()
    assert (
        should_retrain(new_count=new_count, trained_count=trained_count, is_testing=is_testing, config=config)
        is expected
    )
