"""An in-process Kafka broker: the mock cluster of librdkafka, called through ctypes."""

import ctypes
from ctypes import c_char_p, c_int, c_int16, c_size_t, c_void_p
from types import TracebackType
from typing import Any, Self

from confluent_kafka import cimpl

from pathrank_schemas.topics import COMPACTED_KINDS, TOPIC_KINDS, Topics

_PARTITION_COUNT = 4
_BROKER_COUNT = 1
_REPLICATION_FACTOR = 1
_RD_KAFKA_PRODUCER = 0
_librdkafka = ctypes.CDLL(cimpl.__file__)


def _call_librdkafka(name: str, result_type: Any, *arguments: Any) -> Any:
    """Call the C function `rd_kafka_<name>` and return its result, converted from the ctypes type `result_type`."""
    function = getattr(_librdkafka, f"rd_kafka_{name}")
    function.restype = result_type
    return function(*arguments)


class EmbeddedBroker:
    """A single broker that serves the Kafka protocol over TCP at the address `servers`.

    It retains only 5 MB per partition. The constructor starts it, and leaving the `with` block stops it.
    """

    def __init__(self) -> None:
        error_buffer = ctypes.create_string_buffer(256)
        error_size = c_size_t(len(error_buffer))
        config = c_void_p(_call_librdkafka("conf_new", c_void_p))
        _call_librdkafka("conf_set", c_int, config, b"log_level", b"0", error_buffer, error_size)
        # A mock cluster must belong to a client handle. The client is used for nothing else.
        self._client = c_void_p(_call_librdkafka("new", c_void_p, _RD_KAFKA_PRODUCER, config, error_buffer, error_size))
        self._cluster = c_void_p(_call_librdkafka("mock_cluster_new", c_void_p, self._client, _BROKER_COUNT))
        _call_librdkafka("mock_group_initial_rebalance_delay_ms", None, self._cluster, 0)
        self.servers: str = _call_librdkafka("mock_cluster_bootstraps", c_char_p, self._cluster).decode()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that configure pathrank for this broker.

        The mock cluster has no admin API, and it delays each empty fetch for the full fetch wait time.
        """
        return {
            "PATHRANK_KAFKA_SERVERS": self.servers,
            "PATHRANK_KAFKA_API_VERSION": "2.3",
            "PATHRANK_KAFKA_MANAGE_TOPICS": "false",
            "PATHRANK_KAFKA_SESSION_TIMEOUT_SECONDS": "3",
            "PATHRANK_KAFKA_FETCH_WAIT_MS": "10",
        }

    def create_topics(self, topics: Topics) -> None:
        """Create every topic in `topics`."""
        for kind in TOPIC_KINDS:
            name = topics[kind].encode()
            partition_count = 1 if kind in COMPACTED_KINDS else _PARTITION_COUNT
            _call_librdkafka("mock_topic_create", c_int, self._cluster, name, partition_count, _REPLICATION_FACTOR)

    def fail_next_requests(self, api_key: int, error_codes: list[int]) -> None:
        """Make the next requests to the Kafka API `api_key` fail, one with each of `error_codes`, in order."""
        error_count = len(error_codes)
        error_array = (c_int * error_count)(*error_codes)
        _call_librdkafka(
            "mock_push_request_errors_array", None, self._cluster, c_int16(api_key), c_size_t(error_count), error_array
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _call_librdkafka("mock_cluster_destroy", None, self._cluster)
        _call_librdkafka("destroy", None, self._client)
