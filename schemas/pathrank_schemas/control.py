"""The records of the compacted control topic, which distributes models and rollout decisions to the workers."""

from typing import Any, Literal

from msgspec import Struct, field

CONTROL_FORMAT = 1
MODEL_KEY_PREFIX = b"model/"
RESERVATION_KEY_PREFIX = b"reservation/"

Action = Literal["start", "step", "complete", "stop", "rollback"]


class PublishedModel(Struct, tag="model", tag_field="kind"):
    """A published model. A tombstone (a null value) under the same key withdraws it."""

    version: str
    # In epoch seconds.
    published_at: float = field(name="at")
    # The contents of the model directory, by file name.
    files: dict[str, bytes]
    format: int = CONTROL_FORMAT


class Decision(Struct, tag="decision", tag_field="kind"):
    """One state transition of a rollout. Each decision has a unique key, so log compaction retains all of them."""

    # The id of the rollout.
    rollout: str
    action: Action
    # In epoch seconds.
    timestamp: float = field(name="at")
    # The version of the model that is rolled out.
    model: str
    # The agents that the rollout covers, or None for all agents.
    agents: list[str] | None
    # The blend weight that applies after this decision. It is 0 after a stop or a rollback.
    blend: float
    reason: str
    evidence: dict[str, Any] = {}
    format: int = CONTROL_FORMAT


class ShadowReservation(Struct, tag="reservation", tag_field="kind"):
    """Keeps a model in shadow ahead of newer models. A tombstone under the same key releases it."""

    version: str
    # In epoch seconds.
    reserved_at: float = field(name="at")
    format: int = CONTROL_FORMAT


class WorkerSettings(Struct, tag="settings", tag_field="kind"):
    """The settings of the evaluate worker that decides on rollouts, which the commands use instead of their own."""

    rollout: dict[str, Any]
    format: int = CONTROL_FORMAT


ControlRecord = PublishedModel | Decision | ShadowReservation | WorkerSettings


def build_reservation_key(version: str) -> bytes:
    """Return the Kafka key under which the model `version` is reserved in shadow and released."""
    return RESERVATION_KEY_PREFIX + version.encode()


def build_model_key(version: str) -> bytes:
    """Return the Kafka key under which the model `version` is published and withdrawn."""
    return MODEL_KEY_PREFIX + version.encode()


def build_decision_key_prefix(rollout_id: str) -> bytes:
    """Return the prefix that the Kafka keys of a rollout's decisions share, except for its completion."""
    return f"decision/{rollout_id}/".encode()


def build_record_key(record: ControlRecord) -> bytes:
    """Return the Kafka key of a control record."""
    match record:
        case PublishedModel():
            return build_model_key(record.version)
        case ShadowReservation():
            return build_reservation_key(record.version)
        case WorkerSettings():
            return b"settings"
        case Decision(action="complete"):
            # A worker ends a rollout if it cannot decode a record with the rollout's prefix. One that does not know
            # this action must keep serving the model.
            return f"completion/{record.rollout}/{record.timestamp}".encode()
        case Decision():
            return build_decision_key_prefix(record.rollout) + f"{record.action}/{record.timestamp}".encode()
