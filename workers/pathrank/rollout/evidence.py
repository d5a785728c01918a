"""Reads the evidence on which a rollout's next decision is based."""

from collections import Counter

from pathrank.experiments import counters
from pathrank.rollout.control_state import Rollout
from pathrank.storage.experiment_store import ExperimentStore
from pathrank_models.rollout.decisions import RolloutEvidence
from pathrank_models.rollout.gates import HoldoutMetrics, HoldoutResult


async def read_rollout_evidence(
    experiment_store: ExperimentStore, rollout: Rollout, holdout: HoldoutResult | None
) -> tuple[RolloutEvidence, Counter[str]]:
    """Return the evidence for the step that `rollout` is at when this is called, and all of the rollout's counters.

    Raises one of `REDIS_ERRORS` while Redis is unavailable.
    """
    period = counters.COMPLETED_PERIOD if rollout.is_complete else counters.format_step_period(rollout.blend)
    tables = [counters.ROLLOUT_TABLE_PREFIX + rollout.id, counters.MODEL_TABLE_PREFIX + rollout.model]
    rollout_counts, model_counts = await experiment_store.read_totals(tables)
    evidence = RolloutEvidence(
        current_step=counters.decode_arm_statistics(rollout_counts, period),
        all_steps=counters.decode_arm_statistics(rollout_counts, counters.ALL_STEPS_PERIOD),
        suppressed_constraints=model_counts["suppressed"],
        holdout=holdout if isinstance(holdout, HoldoutMetrics) else None,
    )
    return evidence, rollout_counts
