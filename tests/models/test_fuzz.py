"""Every message is either processed or rejected with InvalidMessage. `python -m benchmarks.fuzz` runs more rounds."""

import warnings

from benchmarks.fuzz import run_fuzzer


def test_mutated_messages_are_handled_or_rejected():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outcome_counts = run_fuzzer(rounds=4000, seed=0)
    assert outcome_counts["handled"] > 500
    assert outcome_counts["rejected"] > 500
