"""Lets `Client` and `AsyncClient` share code. That code consists of coroutines, which wait only through a `Waiter`.

A `BlockingWaiter` blocks the calling thread instead of suspending, so `run_blocking` needs no event loop.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol


class Waiter(Protocol):
    async def sleep(self, seconds: float) -> None:
        """Wait for `seconds`."""

    async def wait_for_result[T](self, future: Future[T], timeout_at: float | None = None) -> T:
        """Return the result of `future`. Raises its exception, or TimeoutError at the monotonic time `timeout_at`."""


class BlockingWaiter:
    """Waits by blocking the calling thread."""

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait_for_result[T](self, future: Future[T], timeout_at: float | None = None) -> T:
        return future.result(_compute_timeout(timeout_at))


class AsyncWaiter:
    """Waits by yielding to the running event loop."""

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait_for_result[T](self, future: Future[T], timeout_at: float | None = None) -> T:
        if future.done():
            return future.result()
        return await asyncio.wait_for(asyncio.wrap_future(future), _compute_timeout(timeout_at))


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends on the calling thread, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("the coroutine suspended, so it needs an event loop")


def create_future[T]() -> Future[T]:
    """Return a future that cannot be cancelled, so that one waiter's timeout affects neither others nor its setter."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def call_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a new thread, so that the caller can limit how long it waits for the result."""
    future: Future[T] = create_future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    # An executor's thread would delay the interpreter's exit.
    threading.Thread(target=call_function, name="pathrank-client", daemon=True).start()
    return future


def _compute_timeout(timeout_at: float | None) -> float | None:
    return None if timeout_at is None else timeout_at - time.monotonic()
