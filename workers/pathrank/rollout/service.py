"""The operations behind `pathrank rollout` and `pathrank model withdraw`.

Each public function blocks. It raises PathrankError if the operation is rejected, or if Kafka or Redis is unavailable.
"""

import secrets
import time

import msgspec
from msgspec import Struct

from pathrank.rollout.auto_start import build_start_decision
from pathrank.rollout.control_state import ControlState, Rollout, normalize_scope
from pathrank.rollout.control_topic import read_control_state, write_control_record, write_model_tombstone
from pathrank.rollout.forgotten_agents import find_forgotten_models
from pathrank.rollout.gate_report import build_gate_report
from pathrank.rollout.holdout import evaluate_holdout, find_incumbents
from pathrank.rollout.status import RolloutStatus, read_rollout_status
from pathrank.settings import Settings
from pathrank.storage.blocking import run_with_profile_store
from pathrank.storage.experiment_store import ExperimentStore
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.rollout.gates import Gate
from pathrank_models.ssm.card import ModelCard
from pathrank_schemas.control import Decision
from pathrank_schemas.errors import PathrankError, format_excerpt

_MAX_ENDED_ROLLOUTS_SHOWN = 5


class StatusReport(Struct):
    """The report of `pathrank rollout status`."""

    # The version that `gates` refers to; None if there is no such published model.
    model: str | None
    gates: list[Gate]
    # Why the model receives no shadow traffic; None if it does.
    idle_reason: str | None = msgspec.field(name="idle")
    # All live rollouts and the last few that ended, newest first.
    rollouts: list[RolloutStatus]
    # By the id of each running rollout: the models that serve its control arm, or none if the static scorer does.
    incumbents: dict[str, list[str]]


def start_rollout(
    settings: Settings, version: str | None, agents: list[str] | None, *, allow_restart: bool
) -> Decision:
    """Start a rollout at the first step if all gates pass, and return the `start` decision.

    `version` defaults to the newest published model, and `agents` to that model's full scope. A model that was rolled
    back is rejected unless `allow_restart` is true.
    """
    state = read_control_state(settings)
    settings = _apply_worker_thresholds(settings, state)
    version = _resolve_version(state, version)
    card = state.models[version].card
    scope = _resolve_scope(card, agents)
    _check_earlier_rollouts(state, version, scope=scope, allow_restart=allow_restart)
    incumbents = find_incumbents(state, version, scope)

    async def check_model(profile_store: ProfileStore) -> list[Gate]:
        if await find_forgotten_models(profile_store, [card]):
            raise PathrankError(f"the model {version} is withdrawn: its agent was forgotten")
        return await _evaluate_gates(version, incumbents, settings=settings, profile_store=profile_store, state=state)

    gates = run_with_profile_store(settings, check_model)
    if not all(gate.passed for gate in gates):
        raise PathrankError(_format_gate_failures(state, version, gates))
    decision = build_start_decision(
        secrets.token_hex(4), state=state, version=version, scope=scope, gates=gates, config=settings.rollout
    )
    write_control_record(settings, decision)
    return decision


def read_status(settings: Settings, version: str | None) -> StatusReport:
    """Return the gates and rollouts of the model `version`. A withdrawn model has rollouts but no gates.

    If `version` is None, the report has the gates of the newest model and the rollouts of all models.
    """
    state = read_control_state(settings)
    settings = _apply_worker_thresholds(settings, state)
    rollouts = _select_reported_rollouts(state, version)
    is_withdrawn = version and version not in state.models and rollouts
    gate_version = _resolve_version(state, version) if (version or state.models) and not is_withdrawn else None

    control_models = {
        rollout.id: state.list_control_models(rollout)
        for rollout in rollouts
        if not (rollout.ended or rollout.is_complete)
    }

    async def read_report(profile_store: ProfileStore) -> StatusReport:
        experiment_store = ExperimentStore(profile_store.connection, settings.evaluate)
        statuses = [
            await read_rollout_status(experiment_store, rollout, holdout=None, config=settings.rollout)
            for rollout in rollouts
        ]
        if gate_version is None:
            return StatusReport(model=None, gates=[], idle_reason=None, rollouts=statuses, incumbents=control_models)
        incumbents = find_incumbents(state, gate_version, state.models[gate_version].agents)
        gates = await _evaluate_gates(
            gate_version, incumbents, settings=settings, profile_store=profile_store, state=state
        )
        idle_reason = _get_idle_reason(state, gate_version)
        return StatusReport(
            model=gate_version, gates=gates, idle_reason=idle_reason, rollouts=statuses, incumbents=control_models
        )

    return run_with_profile_store(settings, read_report)


def stop_rollouts(settings: Settings, name: str | None, *, stop_all: bool, reason: str) -> list[Decision]:
    """Stop the live rollouts whose id or model version is `name`, and return the `stop` decisions.

    If `name` is None, the rollouts that are being tested match. Completed ones do too if there are no others, or if
    `stop_all` is true. Unless `stop_all` is true, it is an error if no rollout matches, or if several match and `name`
    is None. This does not use Redis.
    """
    state = read_control_state(settings)
    rollouts = [rollout for rollout in state.live_rollouts if name in (None, rollout.id, rollout.model)]
    if not (name or stop_all):
        rollouts = [rollout for rollout in rollouts if not rollout.is_complete] or rollouts
    if not rollouts and not stop_all:
        raise PathrankError(f"no rollout {format_excerpt(name)} is running" if name else "no rollout is running")
    if len(rollouts) > 1 and not (name or stop_all):
        rollout_ids = ", ".join(rollout.id for rollout in rollouts)
        raise PathrankError(f"several rollouts are running ({rollout_ids}): name one, or pass --all")
    return _write_stop_decisions(settings, rollouts, reason)


def withdraw_model(settings: Settings, version: str) -> list[Decision]:
    """Stop the live rollouts of the model `version`, withdraw the model, and return the `stop` decisions."""
    state = read_control_state(settings)
    rollouts = state.get_live_model_rollouts(_resolve_version(state, version))
    decisions = _write_stop_decisions(settings, rollouts, "its model was withdrawn by the operator")
    write_model_tombstone(settings, version)
    return decisions


def _apply_worker_thresholds(settings: Settings, state: ControlState) -> Settings:
    """Return `settings` with the `rollout` section of the evaluate workers, if they have stored it."""
    return settings.model_copy(update={"rollout": state.worker_config or settings.rollout})


def _resolve_version(state: ControlState, version: str | None) -> str:
    """Return `version`, or the newest version if it is None. Raises PathrankError if no such model is published."""
    if version is None:
        if not state.models:
            raise PathrankError("no model is published: see `pathrank train` and `pathrank model publish`")
        return next(reversed(state.models))
    if version not in state.models:
        raise PathrankError(f"no model {format_excerpt(version)} is published: see `pathrank model list`")
    return version


def _resolve_scope(card: ModelCard, agents: list[str] | None) -> list[str] | None:
    """Return the sorted scope of a new rollout. Raises PathrankError if an agent is invalid or not the model's."""
    if not agents:
        return normalize_scope(card.agents or None)
    # Command-line bytes that are not UTF-8 arrive as surrogates, which do not survive this round trip.
    if not all(agent_id and agent_id == agent_id.encode(errors="replace").decode() for agent_id in agents):
        raise PathrankError("--agent requires a non-empty id in UTF-8")
    if card.agents is not None and (out_of_scope := set(agents) - set(card.agents)):
        raise PathrankError(f"the model {card.version} does not serve the agent {format_excerpt(min(out_of_scope))}")
    return normalize_scope(agents)


def _check_earlier_rollouts(state: ControlState, version: str, *, scope: list[str] | None, allow_restart: bool) -> None:
    """Raise PathrankError if the model is already live in `scope`, or was rolled back and may not restart."""
    for rollout in state.get_model_rollouts(version):
        if not rollout.ended and rollout.agents == scope:
            raise PathrankError(f"the model {version} is already in rollout {rollout.id}, at blend {rollout.blend:g}")
        last_decision = rollout.decisions[-1]
        if last_decision.action == "rollback" and not allow_restart:
            raise PathrankError(
                f"the model {version} was rolled back ({last_decision.reason}); pass --again to start it anyway"
            )


async def _evaluate_gates(
    version: str, incumbents: list[str], *, settings: Settings, profile_store: ProfileStore, state: ControlState
) -> list[Gate]:
    """Evaluate the holdout set, which takes seconds, and check the gates with the result."""
    holdout = await evaluate_holdout(version, incumbents, settings=settings, profile_store=profile_store, state=state)
    experiment_store = ExperimentStore(profile_store.connection, settings.evaluate)
    report = await build_gate_report(experiment_store, version, holdout, config=settings.rollout, now=time.time())
    return report.gates


def _format_gate_failures(state: ControlState, version: str, gates: list[Gate]) -> str:
    failed_gates = [gate for gate in gates if not gate.passed]
    lines = [f"the model {version} fails {len(failed_gates)} of {len(gates)} gates:"]
    lines += [f"  {gate.name}: {gate.summary} (needs {gate.requirement})" for gate in failed_gates]
    if idle_reason := _get_idle_reason(state, version):
        lines.append(idle_reason)
    return "\n".join(lines)


def _get_idle_reason(state: ControlState, version: str) -> str | None:
    other_version = state.find_displacing_model(version)
    if other_version is None:
        return None
    if other_version in state.reservations:
        return f"{other_version} runs in shadow instead, until it starts its rollout or fails its gates"
    return (
        f"{other_version} runs in shadow instead, so this model collects no evidence until {other_version} is withdrawn"
    )


def _select_reported_rollouts(state: ControlState, version: str | None) -> list[Rollout]:
    """Return the live rollouts and the last few ended ones, newest first. A `version` of None selects all models."""
    rollouts = [rollout for rollout in reversed(state.rollouts.values()) if version in (None, rollout.model)]
    recently_ended_ids = [rollout.id for rollout in rollouts if rollout.ended][:_MAX_ENDED_ROLLOUTS_SHOWN]
    return [rollout for rollout in rollouts if not rollout.ended or rollout.id in recently_ended_ids]


def _write_stop_decisions(settings: Settings, rollouts: list[Rollout], reason: str) -> list[Decision]:
    decisions = [
        Decision(
            rollout=rollout.id,
            action="stop",
            timestamp=time.time(),
            model=rollout.model,
            agents=rollout.agents,
            blend=0.0,
            reason=reason,
        )
        for rollout in rollouts
    ]
    for decision in decisions:
        write_control_record(settings, decision)
    return decisions
