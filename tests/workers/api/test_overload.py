"""The decision to shed a request."""

import asyncio
import json
import socket
import time
import uuid
from contextlib import ExitStack, closing

import uvloop

from pathrank.api.overload import OverloadDetector
from pathrank.embedded.processes import wait_until
from pathrank.settings import ApiSettings
from tests.support.api_fixtures import start_api
from tests.support.messages import make_request
from tests.support.servers import suspend_process


def list_decisions(delays_by_time, in_flight_count=100):
    detector = OverloadDetector(ApiSettings(max_queue_ms=30, burst_ms=150))
    detector.in_flight_count = in_flight_count
    return [detector.should_shed(now - delay, now) for now, delay in delays_by_time.items()]


def test_backlog_of_isolated_stalls_is_served():
    assert not any(list_decisions({1.0: 0.5, 1.05: 0.3, 1.1: 0.1, 1.2: 0.0, 2.0: 0.5, 2.1: 0.1}))


def test_persistent_delay_sheds_only_late_requests_until_it_ends():
    decisions = list_decisions({1.0: 0.04, 1.1: 0.09, 1.2: 0.14, 1.21: 0.02, 1.22: 0.04, 2.0: 0.04})
    assert decisions == [False, False, True, False, True, False]


def test_few_concurrent_requests_may_wait_longer():
    delays_by_time = {1.0: 0.1, 1.1: 0.1, 1.2: 0.1, 1.3: 0.2, 1.5: 0.2}
    assert list_decisions(delays_by_time, in_flight_count=4) == [False, False, False, False, True]


def test_requests_that_each_take_longer_than_a_burst_are_shed():
    assert list_decisions({1.0: 0.4, 1.5: 0.8, 2.0: 0.4}) == [False, True, True]


def test_shed_requests_get_retry_after_and_server_recovers(shared_stack):
    api = start_api(shared_stack, API_MAX_QUEUE_MS=10, API_BURST_MS=0, MODEL_SHADOW=False)
    # This test stops the worker, and other tests expect every worker of the shared stack to be running.
    shared_stack.workers.remove(api.worker)
    body = json.dumps(make_request(uuid.uuid4().hex, request_id=None)).encode()
    with ExitStack() as exit_stack:
        exit_stack.callback(api.worker.stop)
        connections = [exit_stack.enter_context(closing(api.connect())) for _ in range(300)]
        # All requests are pending when the worker resumes, and ranking them takes far longer than the limit.
        with suspend_process(api.worker):
            for connection in connections:
                connection.request("POST", "/v1/rank", body, {"Authorization": f"Bearer {api.token}"})
        responses = [connection.getresponse() for connection in connections]
        shed_responses = [response for response in responses if response.status != 200]
        assert {(response.status, response.headers["Retry-After"]) for response in shed_responses} == {(503, "1")}
        assert json.load(shed_responses[0])["error"]["field"] == "server"
        wait_until("a ranking", lambda: api.call("POST", "/v1/rank", body).status == 200)


def test_request_that_arrives_while_the_event_loop_is_blocked_is_dated_to_the_start_of_the_block():
    async def measure_delays():
        detector = OverloadDetector(ApiSettings())
        read_socket, write_socket = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=read_socket)

        async def measure_delay():
            await reader.readexactly(1)
            now = time.monotonic()
            return now - detector.estimate_arrival_time(now)

        with write_socket, closing(writer):
            delay_task = asyncio.create_task(measure_delay(), eager_start=True)
            detector.start_request()
            write_socket.send(b"x")
            time.sleep(0.06)
            detector.finish_request()
            blocked_delay = await delay_task
            await asyncio.sleep(0.05)
            write_socket.send(b"x")
            return blocked_delay, await measure_delay()

    blocked_delay, idle_delay = uvloop.run(measure_delays())
    assert blocked_delay >= 0.05
    assert idle_delay == 0
