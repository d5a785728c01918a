"""An HTTP load generator on plain sockets, which leaves most of the CPU to the server.

Like the Kafka load in `round_trip`, it sends from the calling thread and receives in a second one.
"""

import random
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np

from benchmarks.speed.round_trip import MESSAGE_PREFIX, REQUEST_ID_SLICE
from benchmarks.workload import encode_message

# Beyond this, the sender waits for a response. The wait counts toward the latency.
_MAX_OPEN_LOOP_CONNECTIONS = 800
_RESPONSE_TIMEOUT_SECONDS = 120
_CONTENT_LENGTH_PATTERN = re.compile(rb"\r\ncontent-length: *(\d+)")
_STATUS_SLICE = slice(len("HTTP/1.1 "), len("HTTP/1.1 200"))


class LoadResult(NamedTuple):
    # The latency of each request with the status 200.
    latencies_ms: np.ndarray
    # The requests with the status 503, and those with any other status or a broken connection.
    shed_count: int
    error_count: int
    elapsed_seconds: float


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    # The `perf_counter` time from which the current request's latency is measured, or None while idle.
    started_at: float | None = None
    received: bytearray = field(default_factory=bytearray)


class HttpLoad:
    """Posts `requests` in a cycle, with new request ids, to /v1/rank on a loopback port."""

    def __init__(self, port: int, token: str, requests: list[dict]) -> None:
        self._port = port
        self._templates = []
        for request in requests:
            body = encode_message(request)
            head = (
                f"POST /v1/rank HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            self._templates.append((head.encode() + MESSAGE_PREFIX, body[REQUEST_ID_SLICE.stop :]))

    def run_open_loop(self, rate: float, duration_seconds: float) -> LoadResult:
        """Send `rate` requests per second. Latency is measured from the scheduled time, so a stall counts in full."""
        request_count = max(round(rate * duration_seconds), 1)

        def wait_for_turn(index: int, started_at: float) -> float | None:
            if index == request_count:
                return None
            scheduled_time = started_at + index / rate
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            return scheduled_time

        return self._run(wait_for_turn, _MAX_OPEN_LOOP_CONNECTIONS)

    def run_closed_loop(self, concurrency: int, duration_seconds: float) -> LoadResult:
        """Keep `concurrency` requests outstanding."""

        def wait_for_turn(_index: int, started_at: float) -> float | None:
            now = time.perf_counter()
            return now if now < started_at + duration_seconds else None

        return self._run(wait_for_turn, concurrency)

    def _run(self, wait_for_turn: Callable[[int, float], float | None], max_connections: int) -> LoadResult:
        """Send a request each time that `wait_for_turn` returns its start time, and wait for all responses."""
        pool = _ConnectionPool(self._port, max_connections)
        try:
            started_at = time.perf_counter()
            for index, (prefix, suffix) in enumerate(cycle(self._templates)):
                message = prefix + b"%016x" % random.getrandbits(64) + suffix
                if (request_started_at := wait_for_turn(index, started_at)) is None:
                    break
                pool.send(message, request_started_at)
            pool.wait_for_responses()
            elapsed_seconds = time.perf_counter() - started_at
        finally:
            pool.close()
        statuses = [status for status, _ in pool.responses]
        latencies_ms = 1000 * np.array([seconds for status, seconds in pool.responses if status == 200])
        shed_count = statuses.count(503)
        return LoadResult(latencies_ms, shed_count, len(statuses) - len(latencies_ms) - shed_count, elapsed_seconds)


class _ConnectionPool:
    """Keep-alive connections, each with at most one outstanding request, and the thread that reads the responses."""

    def __init__(self, port: int, max_connections: int) -> None:
        self._port = port
        self._max_connections = max_connections
        self._free_slots = threading.Semaphore(max_connections)
        self._idle_connections: list[_Connection] = []
        self._sockets: list[socket.socket] = []
        self._selector = selectors.DefaultSelector()
        self._is_closed = False
        # The status and the latency in seconds of each response. The status is 0 for a broken connection.
        self.responses: list[tuple[int, float]] = []
        self._receiver = threading.Thread(target=self._receive_responses)
        self._receiver.start()

    def send(self, message: bytes, started_at: float) -> None:
        self._acquire_slot()
        if self._idle_connections:
            connection = self._idle_connections.pop()
        else:
            connection = _Connection(socket.create_connection(("127.0.0.1", self._port)))
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(connection.socket)
        connection.started_at = started_at
        if connection.socket not in self._selector.get_map():
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)
        # The receiver records a connection that the server has closed.
        with suppress(OSError):
            connection.socket.sendall(message)

    def wait_for_responses(self) -> None:
        for _ in range(self._max_connections):
            self._acquire_slot()

    def close(self) -> None:
        self._is_closed = True
        self._receiver.join()
        self._selector.close()
        for open_socket in self._sockets:
            open_socket.close()

    def _acquire_slot(self) -> None:
        if not self._free_slots.acquire(timeout=_RESPONSE_TIMEOUT_SECONDS):
            raise TimeoutError(f"no response in {_RESPONSE_TIMEOUT_SECONDS} s")

    def _receive_responses(self) -> None:
        while not self._is_closed:
            for key, _ in self._selector.select(0.05):
                self._receive_data(key.data)

    def _receive_data(self, connection: _Connection) -> None:
        data = b""
        with suppress(ConnectionError):
            data = connection.socket.recv(1 << 16)
        if not data:
            self._finish_request(connection, status=0, is_reusable=False)
            return
        connection.received += data
        head, separator, body = connection.received.partition(b"\r\n\r\n")
        head = head.lower()
        if separator and len(body) >= int(_CONTENT_LENGTH_PATTERN.search(head)[1]):
            self._finish_request(connection, int(head[_STATUS_SLICE]), is_reusable=b"connection: close" not in head)

    def _finish_request(self, connection: _Connection, status: int, *, is_reusable: bool) -> None:
        started_at, connection.started_at = connection.started_at, None
        connection.received.clear()
        if is_reusable:
            self._idle_connections.append(connection)
        else:
            self._selector.unregister(connection.socket)
        if started_at is not None:
            self.responses.append((status, time.perf_counter() - started_at))
            self._free_slots.release()
