"""Reads and writes the control topic for commands. Each function blocks, and raises PathrankError if Kafka fails."""

import msgspec

from pathrank.kafka.admin import prepare_topics
from pathrank.kafka.connection import open_producer
from pathrank.kafka.topic_reader import read_topic
from pathrank.rollout.control_state import ControlState
from pathrank.settings import Settings
from pathrank_schemas.control import Decision, PublishedModel, build_model_key, build_record_key


def read_control_state(settings: Settings) -> ControlState:
    """Read the control topic up to its current end, after creating any missing topics."""
    prepare_topics(settings)
    state = ControlState()
    for record in read_topic(settings, "control"):
        state.apply_record(record.key, record.value)
    return state


def write_control_record(settings: Settings, record: PublishedModel | Decision) -> None:
    """Write a model or a decision, and wait for Kafka's acknowledgment."""
    _send_record(settings, build_record_key(record), msgspec.json.encode(record))


def write_model_tombstone(settings: Settings, version: str) -> None:
    """Write the tombstone that withdraws the model `version`, and wait for Kafka's acknowledgment."""
    _send_record(settings, build_model_key(version), None)


def _send_record(settings: Settings, key: bytes, value: bytes | None) -> None:
    with open_producer(settings) as producer:
        producer.send(settings.kafka.topics["control"], value=value, key=key).get()
