"""An evaluate worker with a dashboard on a port of its own, and a client of its JSON API."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

from pathrank.embedded.processes import WorkerProcess, find_free_port, wait_until

DASHBOARD_TOKEN = "dashboard-test-token"


class DashboardApi:
    """Starts an evaluate worker of `stack`. Call `worker.wait_until_ready` before the first request."""

    def __init__(self, stack):
        self.port = find_free_port()
        variables = {"PATHRANK_DASHBOARD_PORT": str(self.port), "PATHRANK_DASHBOARD_TOKEN": DASHBOARD_TOKEN}
        self.worker = stack.enter_context(WorkerProcess("evaluate", stack.directory, stack.environment | variables))
        stack.workers.append(self.worker)

    def send_request(self, route, **query):
        """Return the status and the JSON body of a GET request for `/api/<route>`."""
        headers = {"Authorization": f"Bearer {DASHBOARD_TOKEN}"}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", f"/api/{route}?{urlencode(query)}", headers=headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def get_json(self, route, **query):
        status, body = self.send_request(route, **query)
        assert status == 200, body
        return body

    def wait_for_json(self, route, condition, timeout_seconds=60, **query):
        """Return the first body that satisfies `condition`. After a timeout, the error has the last body."""
        bodies = []

        def get_matching_body():
            bodies[:] = [self.get_json(route, **query)]
            return bodies[0] if condition(bodies[0]) else None

        try:
            return wait_until(route, get_matching_body, timeout_seconds)
        except Exception as error:
            error.add_note(str([{name: value for name, value in body.items() if name != "points"} for body in bodies]))
            raise
