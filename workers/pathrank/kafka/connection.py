"""Connection options for both Kafka libraries, and factories for blocking producers and consumers."""

import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.cluster import ClusterMetadata
from kafka.errors import KafkaError, KafkaTimeoutError

from pathrank.kafka.header_names import tolerate_invalid_header_names
from pathrank.settings import KafkaSettings, Settings
from pathrank_schemas.errors import PathrankError

# Bounds the delay until a worker notices an added partition, a deleted topic or a broker that has left the cluster.
METADATA_MAX_AGE_MS = 1000
_MAX_PROBE_SECONDS = 3


def build_connection_options(settings: Settings) -> dict[str, Any]:
    """Return the address, TLS and SASL keyword arguments that kafka-python and aiokafka both accept.

    Raises PathrankError if a certificate or key file cannot be loaded.
    """
    kafka = settings.kafka
    options: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in kafka.servers.split(",")],
        "client_id": "pathrank",
        "security_protocol": kafka.security_protocol,
    }
    if kafka.security_protocol.endswith("SSL"):
        options["ssl_context"] = _create_ssl_context(kafka)
    if kafka.sasl_password:
        options["sasl_mechanism"] = kafka.sasl_mechanism
        options["sasl_plain_username"] = kafka.sasl_username
        options["sasl_plain_password"] = kafka.sasl_password.get_secret_value()
    return options


def _create_ssl_context(kafka: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kafka.ssl_cafile)
        if kafka.ssl_certfile:
            context.load_cert_chain(kafka.ssl_certfile, kafka.ssl_keyfile)
    except OSError as error:
        raise PathrankError(f"bad setting kafka.ssl_cafile, ssl_certfile or ssl_keyfile: {error}") from None
    return context


def build_blocking_options(settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments for any kafka-python client."""
    kafka = settings.kafka
    api_version = tuple(map(int, kafka.api_version.split("."))) if kafka.api_version else None
    return build_connection_options(settings) | {
        "bootstrap_timeout_ms": 1000 * kafka.connect_timeout_seconds,
        "api_version": api_version,
    }


def get_max_record_bytes(settings: Settings) -> int:
    """Return the size of the largest record that the topics accept.

    It exceeds `limits.message_bytes`, so that an oversized message reaches a worker and is rejected with a reason.
    """
    return max(2 * settings.limits.message_bytes, 8 * 1024 * 1024)


@contextmanager
def translate_kafka_errors(settings: Settings) -> Iterator[None]:
    """Convert a kafka-python error in the block into a PathrankError that names the brokers and the cause.

    After a timeout, this blocks for up to 3 more seconds to diagnose the connection.
    """
    try:
        yield
    except KafkaError as error:
        cause = None
        if isinstance(error, KafkaTimeoutError):
            # Imported here so that a client whose connection works never loads aiokafka.
            from pathrank.kafka.probe import diagnose_connection

            timeout_seconds = min(settings.kafka.connect_timeout_seconds, _MAX_PROBE_SECONDS)
            cause = diagnose_connection(timeout_seconds, **build_connection_options(settings))
        raise PathrankError(f"cannot use Kafka at {settings.kafka.servers} (kafka.servers): {cause or error}") from None


def create_producer(settings: Settings, **options: Any) -> KafkaProducer:
    """Return a blocking producer, with `options` overriding the defaults. Raises PathrankError on a Kafka error."""
    defaults = {"max_request_size": get_max_record_bytes(settings)}
    with translate_kafka_errors(settings):
        producer = KafkaProducer(**build_blocking_options(settings) | defaults | options)
    _disable_topic_creation(producer._metadata)
    return producer


def _disable_topic_creation(metadata: ClusterMetadata) -> None:
    """Keep a client from making a broker create a missing topic. kafka-python ignores its own option for this."""
    metadata.config["allow_auto_create_topics"] = False


def create_consumer(settings: Settings, **options: Any) -> KafkaConsumer:
    """Return a blocking consumer, with `options` overriding the defaults. Raises PathrankError on a Kafka error.

    By default, the consumer belongs to no group and skips aborted transactions.
    """
    defaults = {
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "auto_offset_reset": "earliest",
        "fetch_max_wait_ms": settings.kafka.fetch_wait_ms,
    }
    with translate_kafka_errors(settings):
        if settings.kafka.api_version:
            # With a fixed API version, a consumer connects without a timeout, so its first call would hang if the
            # brokers were unreachable. An admin client applies the timeout, so it tests the connection first.
            KafkaAdminClient(**build_blocking_options(settings)).close()
        consumer = KafkaConsumer(**build_blocking_options(settings) | defaults | options)
    _disable_topic_creation(consumer._cluster)
    tolerate_invalid_header_names(consumer)
    return consumer


@contextmanager
def open_producer(settings: Settings, **options: Any) -> Iterator[KafkaProducer]:
    """Yield a blocking producer and close it afterwards. A Kafka error in the block becomes a PathrankError."""
    with translate_kafka_errors(settings), closing(create_producer(settings, **options)) as producer:
        yield producer
