"""`pathrank demo`, run as a separate process."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import urllib.request

import psutil
import pytest

from pathrank.embedded.processes import wait_until

# Captures the node id in a line such as "    1  0.750 #####   kubernetes".
TOP_RESULT_PATTERN = re.compile(r"^ +1 +[\d.]+ \S+ +(\S+)", re.MULTILINE)
LOOP_TIMEOUT_SECONDS = 600


@pytest.fixture
def start_demo():
    """Return a function that starts the demo in a new process group, whose id is the demo's pid."""
    demos = []

    def start_process(*options):
        command = [sys.executable, "-u", "-m", "pathrank", "demo", *options]
        environment = os.environ | {"PATHRANK_DASHBOARD_PORT": "0", "PATHRANK_API_PORT": "0"}
        demo = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, process_group=0)
        demos.append(demo)
        return demo

    yield start_process
    for demo in demos:
        with demo:
            demo.terminate()


def find_running_processes(process_group_id):
    def is_running_in_group(process):
        try:
            return os.getpgid(process.pid) == process_group_id and process.status() != psutil.STATUS_ZOMBIE
        except ProcessLookupError, psutil.NoSuchProcess:
            return False

    return [process for process in psutil.process_iter() if is_running_in_group(process)]


def test_demo_prints_each_step_and_stops_all_processes(start_demo):
    demo = start_demo()
    output, _ = demo.communicate()
    assert demo.returncode == 0
    steps = output.strip().split("\n\n")
    top_results = [TOP_RESULT_PATTERN.search(step)[1] for step in steps]
    assert top_results == ["kubernetes", "cdn", "cdn", "cdn", "runbook"]
    _initial_step, _save_step, dislike_step, _unsave_step, feedback_step = steps
    assert "kubernetes" not in dislike_step
    assert "is always returned: friday-freeze" in dislike_step
    assert "most sensitive to" in feedback_step
    assert not find_running_processes(demo.pid)


def test_demo_with_serve_serves_dashboard_and_api_until_sigint(start_demo):
    demo = start_demo("--serve")
    dashboard_line = next(line for line in demo.stdout if line.startswith("Dashboard:"))
    base_url, token = dashboard_line.removeprefix("Dashboard:").strip().split("#token=")
    request = urllib.request.Request(f"{base_url}api/agent?id=grace", headers={"Authorization": f"Bearer {token}"})

    def fetch_profile():
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    wait_until("a simulated user's feature weights", lambda: "topic:" in json.dumps(fetch_profile()))
    wait_until("the state to be reported as complete", lambda: fetch_profile()["whole"])

    _curl, url, _header_flag, header, _data_flag, body = shlex.split(
        next(line for line in demo.stdout if "curl" in line)
    )
    with urllib.request.urlopen(urllib.request.Request(url, body.encode(), dict([header.split(": ")]))) as response:
        assert {result["id"] for result in json.load(response)["related"]} == {"chat", "patch"}
    os.killpg(demo.pid, signal.SIGINT)
    assert demo.wait(30) == 130
    assert not find_running_processes(demo.pid)


# The demo always uses the embedded broker. The mark keeps this slow test out of the default run.
@pytest.mark.apache_kafka
def test_demo_with_serve_trains_a_model_and_completes_its_rollout(start_demo):
    demo = start_demo("--serve")
    watchdog = threading.Timer(LOOP_TIMEOUT_SECONDS, demo.terminate)
    watchdog.start()
    output = ""
    for line in demo.stdout:
        output += line
        if "With the model" in line:
            break
    watchdog.cancel()
    assert re.search("published to shadow.*starts at blend 0.1.*steps up to blend 1:.*completes", output, re.DOTALL)
    static_percent, model_percent = map(int, re.findall(r"relevant in (\d+)%", output))
    assert model_percent > 2 * static_percent
