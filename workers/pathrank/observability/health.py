"""Tracks a worker's liveness and readiness, and serves them over HTTP together with the metrics."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from redis.exceptions import AuthenticationError, ResponseError

from pathrank.observability import metrics
from pathrank.settings import HealthSettings
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)

_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1
# The errors with which a reachable server rejects an operation, as for a missing permission or a lack of memory.
_REJECTION_ERRORS = (ResponseError, AuthenticationError)


class HealthMonitor:
    """A worker is live while its consume loop makes progress, and ready if also no component reports a problem.

    The problems of `optional_components` are only logged. Without a consumer, the worker is not ready until the
    component "worker" is reported as ready.
    """

    def __init__(
        self, settings: HealthSettings, *, has_consumer: bool = True, optional_components: Collection[str] = ()
    ) -> None:
        self._settings = settings
        self._optional_components = optional_components
        self._last_progress_at = time.monotonic()
        self._problems_by_component = (
            {"consumer": "has not joined its group"} if has_consumer else {"worker": "is starting"}
        )
        # The monotonic time at which each component's current problem began.
        self._problem_since = dict.fromkeys(self._problems_by_component, time.monotonic())
        # The monotonic time since which each service has rejected every attempt of an operation.
        self._rejected_since: dict[str, float] = {}
        metrics.READY.set_function(lambda: not self._list_readiness_problems())

    def record_progress(self) -> None:
        """Reset the liveness timeout, `health.stall_seconds`."""
        self._last_progress_at = time.monotonic()

    def report_status(self, component: str, problem: str | None) -> None:
        """Record why `component` is not ready, or that it is ready if `problem` is None. Only a transition is logged.

        `problem` continues a sentence that starts with the component's name, as in "has not joined its group".
        """
        if problem is None:
            if self._problems_by_component.pop(component, None):
                logger.info("%s is ready", component)
            return
        if component not in self._problems_by_component:
            logger.warning("%s %s", component, problem)
            self._problem_since[component] = time.monotonic()
        self._problems_by_component[component] = problem

    def get_problem_durations(self) -> dict[str, float]:
        """Return for how many seconds each problem has lasted, by its description, including optional components."""
        now = time.monotonic()
        return dict.fromkeys(self._list_liveness_problems(), self._settings.stall_seconds) | {
            f"{component} {problem}": now - self._problem_since[component]
            for component, problem in self._problems_by_component.items()
        }

    async def retry_with_backoff[T](
        self, service: str, retriable_errors: tuple[type[BaseException], ...], operation: Callable[[], Awaitable[T]]
    ) -> T:
        """Return the result of `operation`, retrying it indefinitely while it raises one of `retriable_errors`.

        Meanwhile the worker is not ready. It remains live while `service` is unreachable, which a restart would not
        change, but not if `service` rejects the operation for `health.stall_seconds`.
        """
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                result = await operation()
            except retriable_errors as error:
                metrics.RETRIES.labels(service).inc()
                self.report_status(service, f"is failing; retrying: {type(error).__name__}: {str(error)[:200]}")
                self.record_progress()
                if isinstance(error, _REJECTION_ERRORS):
                    self._rejected_since.setdefault(service, time.monotonic())
                else:
                    self._rejected_since.pop(service, None)
                await asyncio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            else:
                self._rejected_since.pop(service, None)
                self.report_status(service, None)
                return result

    async def start_server(self) -> web.AppRunner:
        """Serve `/healthz`, `/readyz` and `/metrics`, and return the runner whose `cleanup` stops the server.

        Raises PathrankError if the address cannot be bound.
        """
        application = web.Application()
        application.router.add_get("/healthz", self._handle_liveness)
        application.router.add_get("/readyz", self._handle_readiness)
        application.router.add_get("/metrics", _handle_metrics)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        host = self._settings.host
        port = self._settings.port
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise PathrankError(f"cannot listen on {host}:{port} (health.port): {error.strerror}") from None
        bound_host, bound_port, *_ = runner.addresses[0]
        logger.info("health and metrics at http://%s:%d", bound_host, bound_port)
        return runner

    async def _handle_liveness(self, request: web.Request) -> web.Response:
        return _build_probe_response(self._list_liveness_problems())

    async def _handle_readiness(self, request: web.Request) -> web.Response:
        return _build_probe_response(self._list_readiness_problems())

    def _list_liveness_problems(self) -> list[str]:
        now = time.monotonic()
        start_times = {"the consume loop has made no progress": self._last_progress_at} | {
            f"{service} has rejected an operation": since for service, since in self._rejected_since.items()
        }
        return [
            f"{problem} for {now - since:.0f} s"
            for problem, since in start_times.items()
            if now - since > self._settings.stall_seconds
        ]

    def _list_readiness_problems(self) -> list[str]:
        problems = [
            f"{component} {problem}"
            for component, problem in self._problems_by_component.items()
            if component not in self._optional_components
        ]
        return self._list_liveness_problems() + problems


def _build_probe_response(problems: list[str]) -> web.Response:
    if problems:
        return web.Response(status=503, text="\n".join(problems) + "\n")
    return web.Response(text="ok\n")


async def _handle_metrics(request: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
