"""The status of a rollout, as shown by `pathrank rollout status` and the dashboard."""

from collections import Counter

from msgspec import Struct, field

from pathrank.experiments import counters
from pathrank.rollout.control_state import Rollout
from pathrank.rollout.evidence import read_rollout_evidence
from pathrank.storage.experiment_store import ExperimentStore
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.decisions import SequentialTest, decide_rollout
from pathrank_models.rollout.gates import HoldoutResult

_STATE_BY_TERMINAL_ACTION = {"stop": "stopped", "rollback": "rolled back"}


class StepStatus(Struct):
    """The measurements at one step of a rollout."""

    blend: float
    reached: bool
    # These four describe the rated sessions of the control arm and of the interleaved arm.
    static_sessions: int
    blended_sessions: int
    static_mrr: float
    blended_mrr: float
    # The number of interleaved sessions that the model won, and lost.
    wins: int
    losses: int


class HoldbackStatus(Struct):
    """The comparison of a completed rollout with its holdback, over all sessions since completion."""

    holdback_sessions: int
    model_sessions: int
    holdback_reward: float
    model_reward: float


class DecisionStatus(Struct):
    """A recorded decision, without the agent ids of its scope."""

    action: str
    timestamp: float = field(name="at")
    blend: float
    reason: str
    evidence: dict[str, object]


class RolloutStatus(Struct):
    """The state, measurements and decision history of one rollout."""

    id: str
    model: str
    # None if the rollout covers all agents. The ids are not shown, because a `forget` cannot erase them from decisions.
    agent_count: int | None = field(name="agents")
    # "running", "completed", "stopped", "rolled back" or "replaced".
    state: str
    # The blend weight being served, which is 0 once the rollout has ended.
    blend: float
    reason: str
    steps: list[StepStatus]
    tests: list[SequentialTest]
    decisions: list[DecisionStatus]
    blended_requests: int
    # The number of blended requests that fell back to the static ranking.
    fallbacks: int
    sessions_in_both_arms: int
    # See `Rollout.blocked_rollouts`.
    blocked_rollouts: list[str] = field(name="barred")
    # None unless the rollout has completed.
    holdback: HoldbackStatus | None


def get_recorded_state(rollout: Rollout) -> tuple[str, str]:
    """Return the `RolloutStatus.state` of `rollout`, and the reason for it that the control topic holds."""
    last_decision = rollout.decisions[-1]
    if not rollout.ended:
        return "completed" if rollout.is_complete else "running", last_decision.reason
    if last_decision.action in _STATE_BY_TERMINAL_ACTION:
        return _STATE_BY_TERMINAL_ACTION[last_decision.action], last_decision.reason
    return "replaced", "a later rollout took over its agents"


async def read_rollout_status(
    experiment_store: ExperimentStore, rollout: Rollout, holdout: HoldoutResult | None, config: RolloutConfig
) -> RolloutStatus:
    """Return the status of `rollout`. Raises one of `REDIS_ERRORS` while Redis is unavailable."""
    evidence, counts = await read_rollout_evidence(experiment_store, rollout, holdout)
    next_decision = decide_rollout(rollout.blend, evidence, config, is_complete=rollout.is_complete)
    state_name, recorded_reason = get_recorded_state(rollout)
    decisions = [
        DecisionStatus(
            action=decision.action,
            timestamp=decision.timestamp,
            blend=decision.blend,
            reason=decision.reason,
            evidence=decision.evidence,
        )
        for decision in rollout.decisions
    ]
    return RolloutStatus(
        id=rollout.id,
        model=rollout.model,
        agent_count=None if rollout.agents is None else len(rollout.agents),
        state=state_name,
        blend=0.0 if rollout.ended else rollout.blend,
        reason=recorded_reason if rollout.ended else next_decision.reason,
        steps=_build_step_statuses(rollout, counts, config),
        tests=next_decision.tests,
        decisions=decisions,
        blended_requests=counts["served"],
        fallbacks=counts["fallbacks"],
        sessions_in_both_arms=counts["both_arms"],
        blocked_rollouts=sorted(rollout.blocked_rollouts),
        holdback=_build_holdback_status(counts) if rollout.is_complete else None,
    )


def _build_holdback_status(counts: Counter[str]) -> HoldbackStatus:
    arms = counters.decode_arm_statistics(counts, counters.COMPLETED_PERIOD)
    return HoldbackStatus(
        holdback_sessions=arms.control.rewards.count,
        model_sessions=arms.treatment.rewards.count,
        holdback_reward=arms.control.rewards.mean,
        model_reward=arms.treatment.rewards.mean,
    )


def _build_step_statuses(rollout: Rollout, counts: Counter[str], config: RolloutConfig) -> list[StepStatus]:
    """Return the steps that `rollout` has reached, followed by the configured steps above its current blend."""
    reached_blends = {decision.blend for decision in rollout.decisions} - {0}
    remaining_blends = {blend for blend in config.steps if blend > rollout.blend}
    steps = []
    for blend in sorted(reached_blends | remaining_blends):
        period = counters.format_step_period(blend)
        arms = counters.decode_arm_statistics(counts, period)
        static = counters.decode_moments(counts, period, "static")
        blended = counters.decode_moments(counts, period, "blended")
        step = StepStatus(
            blend=blend,
            reached=blend in reached_blends,
            static_sessions=static.count,
            blended_sessions=blended.count,
            static_mrr=static.mean,
            blended_mrr=blended.mean,
            wins=arms.wins,
            losses=arms.losses,
        )
        steps.append(step)
    return steps
