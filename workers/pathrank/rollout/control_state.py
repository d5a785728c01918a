"""The published models and the rollouts, computed by applying the records of the control topic in order.

The scope of a model or rollout is the list of agents that it covers, or None for all agents.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import msgspec

from pathrank.rollout.spool import Spool
from pathrank_models.rollout.arms import RolloutState, WeightedModel
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.ssm.artifact import CARD_FILE_NAME, HOLDOUT_FILE_NAME, ONNX_FILE_NAME, ModelArtifact, ModelError
from pathrank_models.ssm.card import ModelCard
from pathrank_schemas.control import (
    CONTROL_FORMAT,
    MODEL_KEY_PREFIX,
    RESERVATION_KEY_PREFIX,
    ControlRecord,
    Decision,
    PublishedModel,
    ShadowReservation,
    WorkerSettings,
    build_decision_key_prefix,
)

logger = logging.getLogger(__name__)

_RECORD_DECODER = msgspec.json.Decoder(ControlRecord)
_TERMINAL_ACTIONS = ("stop", "rollback")
# The empty string is not a valid agent id, so it matches only the scopes of all agents.
_UNLISTED_AGENT = ""
# The cached properties of `ControlState` that any record can invalidate.
_CACHED_INDEXES = ("live_rollouts", "_model_index", "_rollout_index")


@dataclass(frozen=True)
class ModelEntry:
    """A published model. Its files are read on demand, with `ControlState.load_artifact`."""

    card: ModelCard
    published_at: float

    @property
    def agents(self) -> list[str] | None:
        """The model's scope."""
        return self.card.agents


@dataclass
class Rollout:
    """The rollout of one model to one scope."""

    id: str
    # The model's version.
    model: str
    agents: list[str] | None
    # Oldest first, without duplicates.
    decisions: list[Decision] = field(default_factory=list)
    # True once it is stopped, rolled back or replaced. A rollout is replaced when a later one of the same scope starts
    # or, if it is complete, when that one completes.
    ended: bool = False
    # The highest step reached, even if the rollout has ended.
    blend: float = 0.0
    # The ids of the same model's shared rollouts that were running when this one was stopped or rolled back.
    # This rollout's agents do not fall back to them, since they would be served the same model again.
    blocked_rollouts: frozenset[str] = frozenset()
    # The timestamps of its earliest completion, and of its earliest stop or rollback.
    completed_at: float | None = None
    stopped_at: float | None = None

    @property
    def is_complete(self) -> bool:
        """Whether it completed before any stop or rollback, even if it has ended since.

        Timestamps decide, because compaction can change the order of records that were written twice.
        """
        if self.completed_at is None:
            return False
        return self.stopped_at is None or self.completed_at <= self.stopped_at


def normalize_scope(agents: Iterable[str] | None) -> list[str] | None:
    """Return the scope `agents` sorted and without duplicates, so that equal scopes compare equal."""
    return None if agents is None else sorted(set(agents))


def is_single_agent_scope(agents: Sized | None) -> bool:
    """Return whether the scope `agents` covers exactly one agent."""
    return agents is not None and len(agents) == 1


class _Scoped(Protocol):
    @property
    def agents(self) -> list[str] | None: ...


class _ScopeIndex[Item: _Scoped]:
    """Looks up the models or rollouts that cover an agent, in order of precedence.

    Items for that agent alone come first, then those that list it among others, then those for all agents. Within
    each of these groups the newest comes first.
    """

    def __init__(self, items_oldest_first: Iterable[Item]) -> None:
        self._global_items: list[Item] = []
        self._items_by_agent: dict[str, list[Item]] = {}
        lowest_precedence_first = sorted(items_oldest_first, key=lambda item: is_single_agent_scope(item.agents))
        for item in reversed(lowest_precedence_first):
            if item.agents is None:
                self._global_items.append(item)
            else:
                for agent_id in item.agents:
                    self._items_by_agent.setdefault(agent_id, []).append(item)

    def __getitem__(self, agent_id: str) -> list[Item]:
        agent_items = self._items_by_agent.get(agent_id)
        return agent_items + self._global_items if agent_items else self._global_items


class ControlState:
    """The state that results from the control records applied so far.

    A duplicate decision has no effect, and a compacted topic gives the same rollouts as the full log does.
    """

    def __init__(self) -> None:
        # By version and by rollout id. Both are ordered from oldest to newest.
        self.models: dict[str, ModelEntry] = {}
        self.rollouts: dict[str, Rollout] = {}
        # The time at which each model was reserved in shadow, by version.
        self.reservations: dict[str, float] = {}
        # None until an evaluate worker has stored its thresholds.
        self.worker_config: RolloutConfig | None = None
        self._spool = Spool()

    def apply_record(self, key: bytes | None, value: bytes | None) -> None:
        """Apply one record of the control topic. A `value` of None is a tombstone, which deletes a record.

        An invalid record is logged and skipped. If its key is that of a decision, its rollout is ended, because the
        record may have been a rollback.
        """
        key = key or b""
        for index_name in _CACHED_INDEXES:
            self.__dict__.pop(index_name, None)
        if value is None:
            self._apply_tombstone(key)
            return
        try:
            record = _RECORD_DECODER.decode(value)
            if record.format != CONTROL_FORMAT:
                raise ValueError(f"it has format {record.format}, expected {CONTROL_FORMAT}")
            match record:
                case Decision():
                    self._apply_decision(record)
                case PublishedModel():
                    self._add_model(record, value)
                case ShadowReservation():
                    self.reservations[record.version] = record.reserved_at
                case WorkerSettings():
                    self.worker_config = _decode_rollout_config(record)
        except (ValueError, RecursionError) as error:
            logger.error("skipping the control record %r: %s", key[:100], error)
            for rollout in self.rollouts.values():
                if key.startswith(build_decision_key_prefix(rollout.id)) and not rollout.ended:
                    rollout.stopped_at = math.inf
                    self._end_rollout(rollout)

    @cached_property
    def live_rollouts(self) -> list[Rollout]:
        """The rollouts that have not ended, whether being tested or complete, oldest first."""
        return [rollout for rollout in self.rollouts.values() if not rollout.ended]

    def get_model_rollouts(self, version: str) -> list[Rollout]:
        """Return all rollouts of the model `version`, including those that have ended, oldest first."""
        return [rollout for rollout in self.rollouts.values() if rollout.model == version]

    def get_live_model_rollouts(self, version: str) -> list[Rollout]:
        """Return the rollouts of the model `version` that have not ended, oldest first."""
        return [rollout for rollout in self.live_rollouts if rollout.model == version]

    def get_agent_models(self, agent_id: str) -> list[ModelEntry]:
        """Return the published models that cover `agent_id`, in order of precedence."""
        return self._model_index[agent_id]

    def get_agent_rollout(self, agent_id: str) -> Rollout | None:
        """Return the live rollout that serves `agent_id`, or None if there is none."""
        return next(self._iterate_agent_rollouts(agent_id), None)

    def get_agent_rollout_state(self, agent_id: str) -> RolloutState | None:
        """Return the rollout that serves `agent_id` in the form that `assign_group` takes, or None if there is none.

        The incumbent of a rollout that is being tested is the next completed rollout that covers the agent.
        """
        rollouts = self._iterate_agent_rollouts(agent_id)
        rollout = next(rollouts, None)
        if rollout is None:
            return None
        incumbents = (WeightedModel(other.model, other.blend) for other in rollouts if other.is_complete)
        return RolloutState(
            id=rollout.id,
            model=rollout.model,
            blend=rollout.blend,
            incumbent=None if rollout.is_complete else next(incumbents, None),
            is_complete=rollout.is_complete,
        )

    def list_control_models(self, rollout: Rollout) -> list[str]:
        """Return the sorted versions of the incumbents that serve the control arm of `rollout`."""
        states = map(self.get_agent_rollout_state, rollout.agents or [_UNLISTED_AGENT])
        return sorted(
            {state.incumbent.version for state in states if state and state.incumbent and state.id == rollout.id}
        )

    def find_displacing_model(self, version: str) -> str | None:
        """Return the version of a model that runs in shadow instead of the published model `version`.

        Returns None if `version` has a live rollout, or runs in shadow for at least one agent.
        """
        if self.get_live_model_rollouts(version):
            return None
        agent_ids = self.models[version].agents or [_UNLISTED_AGENT]
        shadow_versions = [self.get_agent_models(agent_id)[0].card.version for agent_id in agent_ids]
        return None if version in shadow_versions else shadow_versions[0]

    def load_artifact(self, version: str) -> ModelArtifact:
        """Read the files of the model `version` from disk. Raises ModelError if it is not published."""
        if version not in self.models:
            raise ModelError(f"no model {version} is published")
        encoded_record = self._spool.read(version)
        return _decode_artifact(msgspec.json.decode(encoded_record, type=PublishedModel))

    @cached_property
    def _model_index(self) -> _ScopeIndex[ModelEntry]:
        # A reserved model counts as newer than all others.
        return _ScopeIndex(sorted(self.models.values(), key=lambda entry: entry.card.version in self.reservations))

    @cached_property
    def _rollout_index(self) -> _ScopeIndex[Rollout]:
        # A rollout that has ended remains relevant while it blocks others.
        return _ScopeIndex(
            rollout for rollout in self.rollouts.values() if rollout.blocked_rollouts or not rollout.ended
        )

    def _iterate_agent_rollouts(self, agent_id: str) -> Iterator[Rollout]:
        """Yield the live rollouts that may serve `agent_id`, in order of precedence."""
        blocked_ids: frozenset[str] = frozenset()
        for rollout in self._rollout_index[agent_id]:
            if rollout.ended:
                blocked_ids |= rollout.blocked_rollouts
            elif rollout.id not in blocked_ids:
                yield rollout

    def _apply_tombstone(self, key: bytes) -> None:
        if key.startswith(RESERVATION_KEY_PREFIX):
            self.reservations.pop(key.removeprefix(RESERVATION_KEY_PREFIX).decode(errors="replace"), None)
        else:
            self._remove_model(key.removeprefix(MODEL_KEY_PREFIX).decode(errors="replace"))

    def _apply_decision(self, decision: Decision) -> None:
        new_rollout = Rollout(id=decision.rollout, model=decision.model, agents=normalize_scope(decision.agents))
        rollout = self.rollouts.setdefault(decision.rollout, new_rollout)
        decisions = rollout.decisions
        has_terminal_decision = bool(decisions) and decisions[-1].action in _TERMINAL_ACTIONS
        is_duplicate = any(
            earlier.action == decision.action and earlier.blend == decision.blend for earlier in decisions
        )
        if decision.action in _TERMINAL_ACTIONS:
            rollout.stopped_at = _get_earlier_time(rollout.stopped_at, decision.timestamp)
            # Only the first stop or rollback is recorded.
            if not has_terminal_decision:
                decisions.append(decision)
            # If a producer retry wrote that record twice, compaction keeps only the later copy. Every copy ends the
            # rollout again, so `blocked_rollouts` is the same before and after compaction.
            if decision == decisions[-1]:
                self._end_rollout(rollout)
        elif decision.action == "complete":
            rollout.completed_at = _get_earlier_time(rollout.completed_at, decision.timestamp)
            rollout.blend = max(rollout.blend, decision.blend)
            if not is_duplicate:
                # A stop or rollback remains the last decision.
                decisions.insert(-1 if has_terminal_decision else len(decisions), decision)
        elif not rollout.ended and not is_duplicate:
            decisions.append(decision)
            rollout.blend = max(rollout.blend, decision.blend)
        self._update_replaced_rollouts(rollout.agents)

    def _update_replaced_rollouts(self, scope: list[str] | None) -> None:
        """Derive `ended` for each rollout of `scope`, independently of the order of completions and stops."""
        has_later_rollout = False
        has_later_completion = False
        for rollout in reversed(self.rollouts.values()):
            if rollout.agents == scope:
                is_replaced = has_later_completion if rollout.is_complete else has_later_rollout
                rollout.ended = is_replaced or rollout.stopped_at is not None
                has_later_rollout = True
                has_later_completion |= rollout.is_complete

    def _end_rollout(self, rollout: Rollout) -> None:
        rollout.ended = True
        if rollout.agents is not None:
            rollout.blocked_rollouts = frozenset(
                other.id
                for other in self.get_model_rollouts(rollout.model)
                if not other.ended and not is_single_agent_scope(other.agents) and other.agents != rollout.agents
            )

    def _add_model(self, record: PublishedModel, encoded_record: bytes) -> None:
        card = _decode_artifact(record).card
        # A model that is published again becomes the newest.
        self._remove_model(card.version)
        self._spool.write(card.version, encoded_record)
        self.models[card.version] = ModelEntry(card, record.published_at)

    def _remove_model(self, version: str) -> None:
        self.models.pop(version, None)
        self._spool.remove(version)


def build_published_record(artifact: ModelArtifact, published_at: float) -> PublishedModel:
    """Return the control record that publishes `artifact`."""
    files = {
        CARD_FILE_NAME: msgspec.json.encode(artifact.card),
        ONNX_FILE_NAME: artifact.onnx,
        HOLDOUT_FILE_NAME: artifact.holdout,
    }
    return PublishedModel(version=artifact.card.version, published_at=published_at, files=files)


def _get_earlier_time(timestamp: float | None, other_timestamp: float) -> float:
    return other_timestamp if timestamp is None else min(timestamp, other_timestamp)


def _decode_rollout_config(record: WorkerSettings) -> RolloutConfig:
    """Return the thresholds in `record`, without those that only another version knows. Raises ValueError."""
    known_names = record.rollout.keys() & RolloutConfig.model_fields.keys()
    return RolloutConfig.model_validate({name: record.rollout[name] for name in known_names})


def _decode_artifact(record: PublishedModel) -> ModelArtifact:
    """Return the artifact in `record`. Raises ValueError if its card is invalid or a checksum does not match."""
    artifact = ModelArtifact(
        card=msgspec.json.decode(record.files.get(CARD_FILE_NAME, b""), type=ModelCard),
        onnx=record.files.get(ONNX_FILE_NAME, b""),
        holdout=record.files.get(HOLDOUT_FILE_NAME, b""),
    )
    artifact.verify()
    return artifact
