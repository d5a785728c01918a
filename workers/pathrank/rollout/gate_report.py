"""Assembles the inputs of a model's gates and checks them, for the rollout commands and the dashboard."""

from dataclasses import dataclass

from pathrank.experiments.aggregates import SessionSample, read_session_samples, read_shadow_metrics
from pathrank.storage.experiment_store import ExperimentStore
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.gates import Gate, HoldoutResult, check_gates


@dataclass(frozen=True)
class GateReport:
    """The result of every gate for one model."""

    gates: list[Gate]
    # The sample that the `correlation` gate was measured on, newest first.
    session_samples: list[SessionSample]


async def build_gate_report(
    experiment_store: ExperimentStore, version: str, holdout: HoldoutResult | None, *, config: RolloutConfig, now: float
) -> GateReport:
    """Check the gates of the model `version` against `holdout` and the model's shadow metrics in Redis.

    `holdout` is None while its first evaluation is running. Raises one of `REDIS_ERRORS` while Redis is unavailable.
    """
    samples = await read_session_samples(experiment_store, version)
    rated_sessions = [sample.paths for sample in samples]
    shadow = await read_shadow_metrics(experiment_store, version, rated_sessions=rated_sessions, now=now)
    gates = check_gates(holdout or "the holdout evaluation is running", shadow, config)
    return GateReport(gates, samples)
