"""Decides whether a rollout holds its blend, steps up, completes, stops or is rolled back."""

from typing import Literal

from msgspec import Struct, field

from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.gates import HoldoutMetrics, find_holdout_regression
from pathrank_models.rollout.outcomes import ArmStatistics, GroupStatistics
from pathrank_models.rollout.sequential import Moments, compute_sign_test_e_value, compute_two_sample_e_value

# The fraction of `RolloutConfig.rollback_error` that each guardrail may spend. A guardrail that restarts at each step
# divides its fraction equally among the periods in which it runs.
_INTERLEAVING_ERROR_FRACTION = 0.5
_OVERALL_REWARD_ERROR_FRACTION = 0.15
_STEP_REWARD_ERROR_FRACTION = 0.2
_POSITIVE_SESSIONS_ERROR_FRACTION = 0.15
# A rollout stops if its rated sessions reach this multiple of `min_sessions` while `wins + losses < min_sessions`.
_MAX_SESSIONS_PER_UNTIED_SESSION = 200


class RolloutEvidence(Struct, frozen=True):
    """All the measurements that a decision is based on. It is stored with the decision in the control topic."""

    # After completion, this compares the model with the holdback.
    current_step: ArmStatistics = field(name="step")
    # The sessions before completion.
    all_steps: ArmStatistics = field(name="whole")
    suppressed_constraints: int = 0
    # None until the holdout set has been evaluated again.
    holdout: HoldoutMetrics | None = field(default=None, name="benchmark")


class SequentialTest(Struct, frozen=True):
    """The state of one sequential test."""

    name: str
    # The measurement in words.
    summary: str = field(name="figure")
    e_value: float = field(name="evidence")
    threshold: float
    # True if `e_value` has reached `threshold` and there are enough sessions.
    decided: bool


class RolloutDecision(Struct, frozen=True):
    """What to do with a live rollout, and why."""

    action: Literal["hold", "step", "complete", "stop", "rollback"]
    # The blend weight to serve after the action.
    blend: float
    reason: str
    # The test for a gain comes first.
    tests: list[SequentialTest]


def decide_rollout(
    blend: float, evidence: RolloutEvidence, config: RolloutConfig, *, is_complete: bool = False
) -> RolloutDecision:
    """Return the decision for a rollout that currently serves `blend`.

    Any regression causes a rollback, even if a gain is proven. The tests are sequential, so calling this repeatedly
    does not inflate their error rates. The stop at the first step is a plain comparison of wins and losses, with no
    such bound: it can end the rollout of a model that is only slightly better.
    """
    if is_complete:
        return _decide_completed_rollout(blend, evidence, config)

    step = evidence.current_step
    next_blend = config.get_next_step(blend)
    gain_test = _run_gain_test(evidence, is_last_step=next_blend is None, config=config)
    futility_test = _run_futility_test(step, config)
    guardrails = [
        _run_loss_test(step, config),
        *_run_step_guardrails(step, "at this step", config),
        _run_reward_test(
            "served_overall",
            arms=evidence.all_steps,
            period_label="at all steps",
            alpha=_OVERALL_REWARD_ERROR_FRACTION * config.rollback_error,
            config=config,
        ),
    ]
    tests = [gain_test, futility_test, *guardrails]

    if regression := _find_regression(evidence, guardrails, config):
        return RolloutDecision("rollback", blend=0.0, reason=regression, tests=tests)
    if gain_test.decided:
        reason = f"the model's order is better: {gain_test.summary}"
        return RolloutDecision("step" if next_blend else "complete", next_blend or blend, reason=reason, tests=tests)
    if stop_reason := _find_futility(blend, step, futility_test, config):
        return RolloutDecision("stop", blend=0.0, reason=stop_reason, tests=tests)

    session_count = _count_rated_sessions(step)
    if session_count < config.min_sessions:
        reason = (
            f"waiting for {config.min_sessions} sessions with feedback in each arm; the smaller has {session_count}"
        )
    else:
        reason = f"not enough evidence yet that the model's order is better: {gain_test.summary}"
    return RolloutDecision("hold", blend=blend, reason=reason, tests=tests)


def _decide_completed_rollout(blend: float, evidence: RolloutEvidence, config: RolloutConfig) -> RolloutDecision:
    """Measure the gain of a completed rollout over its holdback, and roll it back if there is a regression."""
    arms = evidence.current_step
    gain_test = _build_test(
        "holdback_gain",
        summary=_format_rewards(arms, "since completion"),
        e_value=compute_two_sample_e_value(arms.treatment.rewards, arms.control.rewards, config.expected_effect),
        alpha=config.promotion_error,
        has_enough_sessions=_can_compare_arms(arms, config),
    )
    guardrails = _run_step_guardrails(arms, "since completion", config)
    tests = [gain_test, *guardrails]
    if regression := _find_regression(evidence, guardrails, config):
        return RolloutDecision("rollback", blend=0.0, reason=regression, tests=tests)
    return RolloutDecision("hold", blend=blend, reason="the model serves all but the holdback", tests=tests)


def _find_regression(evidence: RolloutEvidence, guardrails: list[SequentialTest], config: RolloutConfig) -> str | None:
    """Return the reason for a rollback, or None if there is no regression."""
    holdout = evidence.holdout
    suppressed_count = evidence.suppressed_constraints + (holdout.suppressed_constraints if holdout else 0)
    if suppressed_count:
        return f"the model suppressed a constraint ({suppressed_count} in total)"
    if holdout and (holdout_regression := find_holdout_regression(holdout, config)):
        return holdout_regression
    for guardrail in guardrails:
        if guardrail.decided:
            return f"the blended arm is worse: {guardrail.summary}"
    return None


def _find_futility(blend: float, step: ArmStatistics, test: SequentialTest, config: RolloutConfig) -> str | None:
    """Return the reason to stop a rollout that is unlikely ever to prove a gain, or None if it should go on."""
    if test.decided:
        return f"the model has no gain to prove: {test.summary}"
    summary = _format_wins(step, "at this step")
    if step.wins + step.losses < config.min_sessions:
        if step.treatment.rated_sessions >= _MAX_SESSIONS_PER_UNTIED_SESSION * config.min_sessions:
            return f"the model changes too few of {step.treatment.rated_sessions} rated sessions: {summary}"
    elif blend <= config.steps[0] < config.steps[-1] and step.wins <= step.losses:
        # A low blend swaps only results that the control order nearly ties, where a better model wins most clearly.
        # It also changes so little that a significant loss would take thousands of sessions.
        return f"the model does not lead at the first step: {summary}"
    return None


def _run_gain_test(evidence: RolloutEvidence, *, is_last_step: bool, config: RolloutConfig) -> SequentialTest:
    """Test whether the candidate wins more interleaved sessions than it loses.

    A step up may use the sessions of earlier steps. Completion may not, because a small weight of a model can improve
    an order that the model alone makes worse.
    """
    arms = evidence.current_step if is_last_step else evidence.all_steps
    return _build_test(
        "interleaving_gain",
        summary=_format_wins(arms, "at this step" if is_last_step else "at all steps"),
        e_value=compute_sign_test_e_value(arms.wins, arms.losses, config.expected_effect),
        alpha=config.promotion_error,
        has_enough_sessions=_count_rated_sessions(evidence.current_step) >= config.min_sessions,
    )


def _run_futility_test(step: ArmStatistics, config: RolloutConfig) -> SequentialTest:
    """Test whether the candidate's win rate is below `config.min_win_rate`, so that no rollout runs forever."""
    return _build_test(
        "no_gain",
        summary=f"{_format_wins(step, 'at this step')}, for a required win rate of {config.min_win_rate:.0%}",
        e_value=compute_sign_test_e_value(
            step.losses, step.wins, config.expected_effect, null_share=1 - config.min_win_rate
        ),
        alpha=config.rollback_error,
        has_enough_sessions=step.wins + step.losses >= config.min_sessions,
    )


def _run_loss_test(step: ArmStatistics, config: RolloutConfig) -> SequentialTest:
    """Test whether the candidate loses more interleaved sessions than it wins."""
    return _build_test(
        "interleaving_loss",
        summary=_format_wins(step, "at this step"),
        e_value=compute_sign_test_e_value(step.losses, step.wins, config.expected_effect),
        alpha=_INTERLEAVING_ERROR_FRACTION * config.rollback_error / len(config.steps),
        has_enough_sessions=step.treatment.rated_sessions >= config.min_sessions,
    )


def _run_step_guardrails(arms: ArmStatistics, period_label: str, config: RolloutConfig) -> list[SequentialTest]:
    """Test whether the control arm has a higher reward, or a higher share of sessions with a positive rating."""
    # The time after completion is one more period.
    error_per_period = config.rollback_error / (len(config.steps) + 1)
    reward_test = _run_reward_test(
        "served_at_step",
        arms=arms,
        period_label=period_label,
        alpha=_STEP_REWARD_ERROR_FRACTION * error_per_period,
        config=config,
    )
    control = _get_positive_moments(arms.control)
    treatment = _get_positive_moments(arms.treatment)
    positive_sessions_test = _build_test(
        "pleased_sessions",
        summary=f"{treatment.mean:.1%} of sessions have a positive rating against {control.mean:.1%}, {period_label}",
        e_value=compute_two_sample_e_value(control, treatment, config.expected_effect),
        alpha=_POSITIVE_SESSIONS_ERROR_FRACTION * error_per_period,
        has_enough_sessions=_can_compare_arms(arms, config),
    )
    return [reward_test, positive_sessions_test]


def _run_reward_test(
    name: str, *, arms: ArmStatistics, period_label: str, alpha: float, config: RolloutConfig
) -> SequentialTest:
    """Test whether the control arm's sessions have a higher mean reward than the other arm's."""
    return _build_test(
        name,
        summary=_format_rewards(arms, period_label),
        e_value=compute_two_sample_e_value(arms.control.rewards, arms.treatment.rewards, config.expected_effect),
        alpha=alpha,
        has_enough_sessions=_can_compare_arms(arms, config),
    )


def _can_compare_arms(arms: ArmStatistics, config: RolloutConfig) -> bool:
    """Return whether there are enough sessions, and enough rated ones, for the normal approximation.

    The model's own arm needs no rated session, because a harmful model may get none.
    """
    smaller_count = min(arms.control.rewards.count, arms.treatment.rewards.count)
    if smaller_count < config.min_sessions:
        return False
    both_arms = arms.control + arms.treatment
    expected_rated_count = smaller_count * both_arms.rated_sessions / both_arms.rewards.count
    return expected_rated_count >= config.min_sessions / 2 or arms.control.rated_sessions >= config.min_sessions


def _count_rated_sessions(arms: ArmStatistics) -> int:
    return min(arms.control.rated_sessions, arms.treatment.rated_sessions)


def _get_positive_moments(group: GroupStatistics) -> Moments:
    """Return the moments of a sample that is 1 for each session with a positive rating, and 0 for each other."""
    return Moments(group.rewards.count, total=group.positive_sessions, sum_of_squares=group.positive_sessions)


def _format_wins(arms: ArmStatistics, period_label: str) -> str:
    return f"{arms.wins} interleaved sessions won and {arms.losses} lost {period_label}"


def _format_rewards(arms: ArmStatistics, period_label: str) -> str:
    control = arms.control.rewards
    treatment = arms.treatment.rewards
    return (
        f"reward {treatment.mean:.3f} against {control.mean:.3f}, "
        f"in {treatment.count} and {control.count} sessions {period_label}"
    )


def _build_test(name: str, *, summary: str, e_value: float, alpha: float, has_enough_sessions: bool) -> SequentialTest:
    threshold = 1 / alpha
    decided = has_enough_sessions and e_value >= threshold
    return SequentialTest(name, summary=summary, e_value=e_value, threshold=threshold, decided=decided)
