"""An api worker, and a minimal HTTP client that sends paths, headers and bodies unchanged."""

import http.client
import json
from contextlib import closing
from typing import Any, NamedTuple

import pytest

from pathrank.embedded.processes import WorkerProcess, find_free_port

API_TOKEN = "test-token"


class ApiResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    json: Any


class Api:
    """An api worker of `stack`. `settings` are variables without the `PATHRANK_` prefix, for this worker only."""

    def __init__(self, stack, **settings):
        self.stack = stack
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        settings = {"API_PORT": self.port, "API_TOKEN": API_TOKEN} | settings
        self.token = settings["API_TOKEN"]
        environment = stack.environment | {f"PATHRANK_{name}": str(value) for name, value in settings.items()}
        self.worker = stack.enter_context(WorkerProcess("api", stack.directory, environment))
        stack.workers.append(self.worker)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def call(self, method, path, body=None, headers=None):
        """Send one request. A dictionary or list is sent as JSON, and a header whose value is None is omitted."""
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with closing(self.connect()) as connection:
            connection.request(
                method, path, body, {name: value for name, value in headers.items() if value is not None}
            )
            response = connection.getresponse()
            return ApiResponse(response.status, response.headers, json.loads(response.read()))

    def rank(self, request):
        """Return the ranking of `request`, which must succeed."""
        response = self.call("POST", "/v1/rank", request)
        assert response.status == 200, response.json
        return response.json


def start_api(stack, **settings):
    """Start an api worker, and return its `Api` once it is ready."""
    api = Api(stack, **settings)
    api.worker.wait_until_ready()
    return api


@pytest.fixture(scope="session")
def api(shared_stack):
    """An api worker on the shared stack."""
    return start_api(shared_stack)
