"""The decision to hold, step up, complete, stop or roll back a rollout."""

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from benchmarks.rollout import SCENARIOS, SessionSimulator, simulate_rollout
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.decisions import RolloutEvidence, decide_rollout
from pathrank_models.rollout.gates import HoldoutMetrics, PairedMrr
from pathrank_models.rollout.outcomes import ArmStatistics, RequestOutcome, measure_request, summarize_session

CONFIG = RolloutConfig()
HOLDOUT = HoldoutMetrics(request_count=100, static_mrr=0.5, model_mrr=0.6)


def build_group(group, rated_count, *, unrated_count=0, reciprocal_rank=0.5):
    """Return the statistics of sessions whose reciprocal ranks alternate around `reciprocal_rank`."""
    sessions = [[RequestOutcome(reciprocal_rank + 0.2 * (-1) ** number, 0)] for number in range(rated_count)]
    sessions += [[]] * unrated_count
    return sum((summarize_session(group, outcomes) for outcomes in sessions), ArmStatistics())


def build_arms(session_count, *, wins=0, losses=0, **treatment_options):
    arms = build_group("control", session_count) + build_group("interleaved", session_count, **treatment_options)
    return replace(arms, wins=wins, losses=losses)


def decide_action(blend, step, all_steps=None):
    return decide_rollout(blend, RolloutEvidence(step, all_steps or step), CONFIG).action


@pytest.mark.parametrize(
    ("scenario", "min_share", "max_share"), [("good", 0.9, 1), ("equal", 0, 0.05), ("deceptive", 0, 0)]
)
def test_share_of_simulated_rollouts_that_complete(scenario, min_share, max_share):
    simulator = SessionSimulator(SCENARIOS[scenario], seed=[0], pool_size=8000)
    actions = [simulate_rollout(simulator, CONFIG, check_interval=200).action for _ in range(60)]
    assert min_share <= actions.count("complete") / len(actions) <= max_share


def test_session_has_one_vote_and_counts_negative_ratings():
    won = measure_request([(1, "control", -1), (4, "candidate", 0.3), (2, None, 1)])
    lost = measure_request([(1, "control", 1)])
    assert (won, lost) == ((0.5, 1.3), (1, -1))
    for outcomes, expected in [([won] * 9, (1, 0)), ([won, lost, lost], (0, 1)), ([], (0, 0))]:
        arms = summarize_session("interleaved", outcomes)
        assert (arms.wins, arms.losses, arms.treatment.rewards.count) == (*expected, 1)


def test_each_increase_requires_min_sessions_in_each_arm_at_current_step():
    all_steps = build_arms(500, wins=300, losses=100)
    sufficient = build_arms(50, wins=40, losses=5)
    assert decide_action(0.1, replace(sufficient, control=build_arms(49).control), all_steps) == "hold"

    decisions = [decide_rollout(blend, RolloutEvidence(sufficient, all_steps), CONFIG) for blend in CONFIG.steps]
    expected = [("step", 0.25), ("step", 0.5), ("step", 1), ("complete", 1)]
    assert [(decision.action, decision.blend) for decision in decisions] == expected


def test_trailing_model_stops_only_at_first_step_and_after_min_sessions():
    assert decide_action(0.1, build_arms(100, wins=23, losses=26)) == "hold"
    assert [decide_action(blend, build_arms(100, wins=24, losses=26)) for blend in (0.1, 0.25)] == ["stop", "hold"]


def test_completion_ignores_wins_at_lower_blends():
    step = build_arms(100, wins=20, losses=20)
    all_steps = build_arms(500, wins=300, losses=100)
    assert [decide_action(blend, step, all_steps) for blend in (0.5, 1)] == ["step", "hold"]


@pytest.mark.parametrize(
    ("session_count", "win_count", "expected_action"), [(500, 100, "hold"), (5000, 2000, "stop"), (10_000, 5, "stop")]
)
def test_rollout_without_gain_holds_then_stops(session_count, win_count, expected_action):
    arms = build_arms(session_count, wins=win_count, losses=win_count, reciprocal_rank=0.7)
    assert decide_action(0.25, arms) == expected_action


@pytest.mark.parametrize(
    ("regression", "expected_reason"),
    [
        ({"suppressed_constraints": 1}, "suppressed a constraint"),
        ({"holdout": replace(HOLDOUT, suppressed_constraints=1)}, "suppressed a constraint"),
        ({"holdout": replace(HOLDOUT, model_mrr=0.2, overall={"static": PairedMrr(100, 0.5, 0.2, 0.01)})}, "holdout"),
        ({"current_step": build_arms(100, wins=10, losses=60)}, "10 interleaved sessions won and 60 lost"),
        ({"current_step": build_arms(100, reciprocal_rank=0.3)}, "100 and 100 sessions at this step"),
        ({"all_steps": build_arms(900, wins=300, reciprocal_rank=0.45)}, "at all steps"),
        ({"current_step": build_group("control", 100) + build_group("interleaved", 0, unrated_count=100)}, "0.000"),
    ],
)
def test_regression_rolls_back_despite_significant_gain(regression, expected_reason):
    evidence = RolloutEvidence(build_arms(100), build_arms(900, wins=300), holdout=HOLDOUT)
    assert decide_rollout(0.25, evidence, CONFIG).action == "step"
    decision = decide_rollout(0.25, replace(evidence, **regression), CONFIG)
    assert (decision.action, decision.blend) == ("rollback", 0)
    assert expected_reason in decision.reason


@pytest.mark.parametrize(
    ("model_rated_count", "expected_action", "has_gain"),
    [(950, "hold", False), (1700, "hold", True), (300, "rollback", False)],
)
def test_completed_rollout_is_compared_with_smaller_holdback(model_rated_count, expected_action, has_gain):
    holdback = build_group("holdback", 50, unrated_count=50)
    arms = holdback + build_group("model", model_rated_count, unrated_count=1900 - model_rated_count)
    decision = decide_rollout(1, RolloutEvidence(arms, ArmStatistics()), CONFIG, is_complete=True)
    assert (decision.action, decision.tests[0].decided) == (expected_action, has_gain)


@pytest.mark.parametrize("steps", [[], [0.5, 0.25], [0.5, 0.5], [0, 1], [1.5]])
def test_config_rejects_steps_that_are_not_increasing_or_out_of_range(steps):
    with pytest.raises(ValidationError):
        RolloutConfig(steps=steps)
