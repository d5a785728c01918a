"""The parent's side of a child process: starts it, calls it with a timeout, and restarts it after a failure."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from prometheus_client import Counter

from pathrank.serving.subprocesses.frames import FRAME_HEADER, Reply, encode_frame
from pathrank.serving.subprocesses.run_queue import read_run_queue_seconds
from pathrank_models.ssm.fallback import FallbackError, FallbackReason

logger = logging.getLogger(__name__)

_MIN_START_TIMEOUT_SECONDS = 60
_MIN_RESTART_DELAY_SECONDS = 0.1
_MAX_RESTART_DELAY_SECONDS = 5
# A process that has run for longer than this resets the restart delay.
_STABLE_UPTIME_SECONDS = 5
# The event loop needs this many iterations to read a reply that is already in the socket's buffer.
_TIMEOUT_GRACE_ITERATIONS = 3
# A call that exceeds the socket's buffer is written in parts, each of which waits for this process's event loop.
_SEND_BUFFER_BYTES = 1_000_000


class _PendingCall(NamedTuple):
    sent_at: float
    future: asyncio.Future[Reply | None]


class _CallProtocol(asyncio.Protocol):
    """The connection to one child process. Replies arrive in the order of the calls."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending_calls: deque[_PendingCall] = deque()
        self._buffer = bytearray()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def send_call(self, operation: str, arguments: tuple[Any, ...] = ()) -> asyncio.Future[Reply | None]:
        """Send a call, and return a future of its reply, which is None if the process exits first."""
        future: asyncio.Future[Reply | None] = self.closed.get_loop().create_future()
        self._pending_calls.append(_PendingCall(time.monotonic(), future))
        self._transport.write(encode_frame((operation, arguments)))
        return future

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= FRAME_HEADER.size:
            (body_size,) = FRAME_HEADER.unpack_from(buffer)
            frame_end = FRAME_HEADER.size + body_size
            if len(buffer) < frame_end:
                return
            future = self._pending_calls.popleft().future
            # The future is already done if its call timed out or was cancelled.
            if not future.done():
                reply_fields = pickle.loads(buffer[FRAME_HEADER.size : frame_end])
                future.set_result(Reply(*reply_fields))
            del buffer[:frame_end]

    def connection_lost(self, error: Exception | None) -> None:
        for call in self._pending_calls:
            if not call.future.done():
                call.future.set_result(None)
        if not self.closed.done():
            self.closed.set_result(None)

    def get_oldest_call(self) -> _PendingCall | None:
        """Return the call that the process is working on, or None if there is none."""
        return self._pending_calls[0] if self._pending_calls else None

    def expire_calls(self) -> None:
        """Fail every pending call with a timeout."""
        for call in self._pending_calls:
            _expire_call(call.future, remaining_iterations=0)


class ProcessSupervisor:
    """Keeps one process running, and replaces it if it exits or works on one call for `hang_seconds`.

    The process is `python -m <module> <file descriptor of its socket>`, and `name` describes it in log messages.
    """

    def __init__(
        self,
        name: str,
        *,
        module: str,
        hang_seconds: float,
        restart_counter: Counter,
        start_arguments: tuple[Any, ...] = (),
    ) -> None:
        self._name = name
        self._module = module
        self._hang_seconds = hang_seconds
        self._restart_counter = restart_counter
        self._start_arguments = start_arguments
        self._protocol: _CallProtocol | None = None
        # Set once the first process is ready, or has failed to start.
        self.start_attempted = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether a process has started and accepts calls."""
        return self._protocol is not None and not self._protocol.closed.done()

    async def run(self) -> None:
        """Start the process, and restart it with exponential backoff. Runs until cancelled, and then kills it."""
        restart_delay_seconds = _MIN_RESTART_DELAY_SECONDS
        while True:
            started_at = time.monotonic()
            try:
                await self._run_process()
            except OSError as error:
                logger.error("cannot start the %s: %s", self._name, error)
            self.start_attempted.set()
            self._restart_counter.inc()
            if time.monotonic() - started_at > _STABLE_UPTIME_SECONDS:
                restart_delay_seconds = _MIN_RESTART_DELAY_SECONDS
            else:
                restart_delay_seconds = min(2 * restart_delay_seconds, _MAX_RESTART_DELAY_SECONDS)
            await asyncio.sleep(restart_delay_seconds)

    def has_call_older_than(self, seconds: float) -> bool:
        """Return whether a call has been waiting for its reply for more than `seconds`."""
        call = self._protocol.get_oldest_call() if self._protocol else None
        return call is not None and time.monotonic() - call.sent_at > seconds

    async def call(self, operation: str, *arguments: Any, timeout_seconds: float | None = None) -> Reply:
        """Run `operation` in the process, and return its successful reply.

        `timeout_seconds` limits when the child finishes, not when this process reads the reply. Raises FallbackError
        if the child is not running, exits, hangs, reports an error or exceeds the timeout.
        """
        if self._protocol is None or self._protocol.closed.done():
            raise FallbackError(FallbackReason.SIDECAR_UNAVAILABLE)
        sent_at = time.monotonic()
        future = self._protocol.send_call(operation, arguments)
        timer = None
        if timeout_seconds is not None:
            timer = future.get_loop().call_later(timeout_seconds, _expire_call, future, _TIMEOUT_GRACE_ITERATIONS)
        try:
            reply = await future
        finally:
            if timer:
                timer.cancel()
        if reply is None:
            raise FallbackError(FallbackReason.SIDECAR_DIED)
        if reply.error_message:
            raise FallbackError(FallbackReason.MODEL_ERROR, reply.error_message)
        if timeout_seconds is not None and reply.finished_at > sent_at + timeout_seconds:
            raise FallbackError(FallbackReason.TIMEOUT)
        return reply

    def _spawn_process(self, child_socket: socket.socket, **options: Any) -> subprocess.Popen[bytes]:
        """Start the process. `options` are passed to `subprocess.Popen`."""
        # The variables may include passwords. A process that needs the settings gets them in `start_arguments`.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PATHRANK_")}
        return subprocess.Popen(
            # -P keeps the working directory off the module search path.
            [sys.executable, "-P", "-m", self._module, str(child_socket.fileno())],
            pass_fds=[child_socket.fileno()],
            stdin=subprocess.DEVNULL,
            env=environment,
            **options,
        )

    def _handle_start(self, process: subprocess.Popen[bytes]) -> None:
        """Run once `process` has replied to its "start" call."""
        logger.info("the %s is up, as process %d", self._name, process.pid)

    def _kill_process(self, process: subprocess.Popen[bytes]) -> None:
        """Run once for each process, even if it has already exited."""
        process.kill()

    async def _run_process(self) -> None:
        """Start one process, and return after it has exited or has been killed for not responding."""
        parent_socket, child_socket = socket.socketpair()
        parent_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        with child_socket:
            process = self._spawn_process(child_socket)
        try:
            _, protocol = await asyncio.get_running_loop().create_unix_connection(_CallProtocol, sock=parent_socket)
            start_call = protocol.send_call("start", self._start_arguments)
            await asyncio.wait([start_call], timeout=max(_MIN_START_TIMEOUT_SECONDS, self._hang_seconds))
            if start_call.done() and start_call.result() is not None:
                self._handle_start(process)
                self._protocol = protocol
                self.start_attempted.set()
                await self._wait_for_failure(protocol, process.pid)
                protocol.expire_calls()
            failure = "has exited" if protocol.closed.done() else "is unresponsive"
            logger.warning("the %s %s; restarting it", self._name, failure)
        finally:
            self._protocol = None
            self._kill_process(process)
            # Even a killed process needs a CPU to exit, and rankings must not wait for that.
            await asyncio.to_thread(process.wait)

    async def _wait_for_failure(self, protocol: _CallProtocol, process_id: int) -> None:
        """Return once the process has exited or hangs. The time for which it waits for a CPU is not a hang."""
        interval_seconds = self._hang_seconds / 4
        stalled_seconds = 0.0
        while not protocol.closed.done() and stalled_seconds < self._hang_seconds:
            call = protocol.get_oldest_call()
            run_queue_seconds = read_run_queue_seconds(process_id)
            await asyncio.wait([protocol.closed], timeout=interval_seconds)
            if call is not None and call is protocol.get_oldest_call():
                stalled_seconds += interval_seconds - (read_run_queue_seconds(process_id) - run_queue_seconds)
            else:
                stalled_seconds = 0.0


def _expire_call(future: asyncio.Future[Reply | None], remaining_iterations: int) -> None:
    """Fail `future` with a timeout after `remaining_iterations` of the event loop, unless its reply is read first.

    The reply may have arrived in time while this process was too busy to read it.
    """
    if remaining_iterations:
        future.get_loop().call_soon(_expire_call, future, remaining_iterations - 1)
    elif not future.done():
        future.set_exception(FallbackError(FallbackReason.TIMEOUT))
