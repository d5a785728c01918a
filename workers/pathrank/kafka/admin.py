"""Creates and configures the topics, with enough retention to rebuild the Redis state from them."""

import logging
from contextlib import closing

from kafka.admin import ConfigResource, KafkaAdminClient
from kafka.errors import AuthorizationError, KafkaError, NoError, TopicAlreadyExistsError, for_code

from pathrank.kafka.connection import (
    build_blocking_options,
    create_consumer,
    get_max_record_bytes,
    translate_kafka_errors,
)
from pathrank.settings import Settings
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import COMPACTED_KINDS, TOPIC_KINDS, TopicKind

logger = logging.getLogger(__name__)

_MAX_DEFAULT_REPLICAS = 3
# A worker that is disconnected for longer than this would miss the tombstone of a withdrawn model.
_TOMBSTONE_RETENTION_MS = int(30 * SECONDS_PER_DAY * 1000)
# Makes the broker compact the state topic even if few of its records are obsolete, so that erased ones are removed.
_MAX_COMPACTION_LAG_MS = int(7 * SECONDS_PER_DAY * 1000)
# Workers rebuild their state from these topics.
_STATE_TOPIC_KINDS: tuple[TopicKind, ...] = ("events", "feedback", *COMPACTED_KINDS)
_NO_CONFIG_REASON = "this Kafka user may not read its configuration (DescribeConfigs)"

# kafka-python's description of each configuration entry, by name.
type _TopicConfig = dict[str, dict[str, str]]


def build_topic_config(settings: Settings, kind: TopicKind) -> dict[str, str]:
    """Return the Kafka topic configuration that `settings` require for the topic of this kind."""
    max_record_bytes = get_max_record_bytes(settings)
    if kind == "control":
        return {
            "cleanup.policy": "compact",
            "max.message.bytes": str(max_record_bytes),
            "delete.retention.ms": str(_TOMBSTONE_RETENTION_MS),
        }
    if kind == "state":
        return {
            "cleanup.policy": "compact",
            "max.message.bytes": str(max_record_bytes),
            "max.compaction.lag.ms": str(_MAX_COMPACTION_LAG_MS),
        }
    retention_days_by_kind = {
        "requests": settings.kafka.requests_retention_days,
        "rankings": settings.kafka.rankings_retention_days or settings.kafka.requests_retention_days,
        "shadow": settings.kafka.shadow_retention_days,
    }
    horizon_days = settings.affinity.horizon_seconds / SECONDS_PER_DAY
    retention_days = retention_days_by_kind.get(kind, horizon_days + 1)
    return {
        "cleanup.policy": "delete",
        "max.message.bytes": str(max_record_bytes),
        "retention.ms": str(int(retention_days * SECONDS_PER_DAY * 1000)),
        "retention.bytes": "-1",
    }


def prepare_topics(settings: Settings) -> None:
    """Ensure that the brokers are reachable and that every topic exists. Raises PathrankError otherwise.

    With `kafka.manage_topics`, this creates and configures the topics. Without it, this only checks that they exist.
    """
    with translate_kafka_errors(settings):
        if not settings.kafka.manage_topics:
            _check_topics_exist(settings)
            return
        try:
            configure_topics(settings)
        except AuthorizationError as error:
            raise PathrankError(
                f"this Kafka user is not authorized to manage the topics ({error}): run `pathrank topics` as an "
                "authorized user, and set kafka.manage_topics to false"
            ) from None


def _check_topics_exist(settings: Settings) -> None:
    required_topics = {settings.kafka.topics[kind] for kind in TOPIC_KINDS}
    with closing(create_consumer(settings)) as consumer:
        missing_topics = required_topics - consumer.topics()
    if missing_topics:
        raise PathrankError(f"there is no topic {min(missing_topics)}: run `pathrank topics`")


def configure_topics(settings: Settings, overwrite: bool = False) -> None:
    """Create the missing topics, and reconfigure any that a broker auto-created with its own defaults.

    A value that an operator set on a topic is kept, unless it would lose state or `overwrite` is true. Raises
    PathrankError if the broker rejects a change, and kafka-python's errors otherwise.
    """
    kinds_by_topic = {settings.kafka.topics[kind]: kind for kind in TOPIC_KINDS}
    with closing(KafkaAdminClient(**build_blocking_options(settings))) as admin:
        existing_topics = sorted(kinds_by_topic.keys() & admin.list_topics())
        missing_kinds = [kind for topic, kind in kinds_by_topic.items() if topic not in existing_topics]
        if missing_kinds:
            _create_topics(admin, settings, missing_kinds)
        if not existing_topics:
            return
        for topic, current_config in _describe_configs(admin, existing_topics).items():
            if overwrite and not current_config:
                raise PathrankError(f"cannot configure topic {topic}: {_NO_CONFIG_REASON}")
            kind = kinds_by_topic[topic]
            if changes := _select_changes(kind, current_config, build_topic_config(settings, kind), overwrite):
                _alter_topic_config(admin, topic, changes)


def list_retention_problems(settings: Settings) -> list[str]:
    """Return a message for each topic that a state rebuild reads, if its retention is too short or cannot be read."""
    kinds_by_topic = {settings.kafka.topics[kind]: kind for kind in _STATE_TOPIC_KINDS}
    try:
        with closing(KafkaAdminClient(**build_blocking_options(settings))) as admin:
            current_configs = _describe_configs(admin, list(kinds_by_topic))
    except KafkaError as error:
        return [f"cannot verify the retention of the topics: DescribeConfigs failed with {error}"]
    problems = []
    for topic, current_config in current_configs.items():
        kind = kinds_by_topic[topic]
        required_config = build_topic_config(settings, kind)
        del required_config["max.message.bytes"]
        required_config.pop("max.compaction.lag.ms", None)
        if not current_config:
            problems.append(
                f"cannot verify the retention of topic {topic}, which needs {required_config}: {_NO_CONFIG_REASON}"
            )
        problems += (
            f"topic {topic} has {name}={current_config[name]['value']} and needs {required_value}, so its retention "
            "would leave a state rebuild incomplete: run `pathrank topics`"
            for name, required_value in _select_changes(kind, current_config, required_config).items()
        )
    return problems


def _describe_configs(admin: KafkaAdminClient, topics: list[str]) -> dict[str, _TopicConfig]:
    """Return each topic's configuration. kafka-python returns an empty one if the broker rejects the request."""
    resources = [ConfigResource("TOPIC", topic) for topic in topics]
    return admin.describe_configs(resources, config_filter="all")["topic"]  # type: ignore[no-any-return]


def _create_topics(admin: KafkaAdminClient, settings: Settings, kinds: list[TopicKind]) -> None:
    kafka = settings.kafka
    replica_count = kafka.replication or min(len(admin.describe_cluster()["brokers"]), _MAX_DEFAULT_REPLICAS)
    # An acknowledged record then survives the loss of one broker, and writes continue without that broker.
    durability_config = {"min.insync.replicas": "2"} if replica_count >= 3 else {}
    new_topics = {
        kafka.topics[kind]: {
            "num_partitions": 1 if kind in COMPACTED_KINDS else kafka.partitions,
            "replication_factor": replica_count,
            "configs": build_topic_config(settings, kind) | durability_config,
        }
        for kind in kinds
    }
    # kafka-python's own exception would quote the entire request and response.
    for result in admin.create_topics(new_topics, raise_errors=False)["topics"]:
        error_type = for_code(result["error_code"])
        if issubclass(error_type, AuthorizationError):
            raise error_type(result["name"])
        # Workers that start at the same time race to create the topics.
        if error_type not in (NoError, TopicAlreadyExistsError):
            raise _build_rejection(f"create topic {result['name']}", str(error_type(result["error_message"])))
    admin.wait_for_topics(list(new_topics))


def _alter_topic_config(admin: KafkaAdminClient, topic: str, changes: dict[str, str]) -> None:
    logger.info("configuring %s: %s", topic, changes)
    result = admin.alter_configs([ConfigResource("TOPIC", topic, changes)], raise_on_unknown=False)["topic"][topic]
    if result != "OK":
        raise _build_rejection(f"set {changes} on topic {topic}", result)


def _build_rejection(action: str, reason: str) -> PathrankError:
    return PathrankError(f"the broker rejected the request to {action}: {' '.join(reason.split())}")


def _select_changes(
    kind: TopicKind, current_config: _TopicConfig, required_config: dict[str, str], overwrite: bool = False
) -> dict[str, str]:
    """Return the entries of `required_config` that must be set. With `overwrite`, those are all that differ."""
    return {
        name: required_value
        for name, required_value in required_config.items()
        if name in current_config
        and current_config[name]["value"] != required_value
        and (overwrite or _is_change_required(kind, name, current_config[name], required_value))
    }


def _is_change_required(kind: TopicKind, name: str, current_entry: dict[str, str], required_value: str) -> bool:
    """Return whether the config entry `name`, which differs from `required_value`, must be changed."""
    current_value = current_entry["value"]
    is_set_by_operator = current_entry["config_source"] == "DYNAMIC_TOPIC_CONFIG"
    if name == "max.compaction.lag.ms":
        return int(current_value) > int(required_value) and not is_set_by_operator
    # Every other entry but the cleanup policy is a numeric limit, where -1 means unlimited.
    if name != "cleanup.policy" and (current_value == "-1" or 0 <= int(required_value) <= int(current_value)):
        return False
    would_lose_state = kind in _STATE_TOPIC_KINDS and name != "max.message.bytes"
    return would_lose_state or not is_set_by_operator
