"""How commands and workers treat the variables of the environment that they start in."""

import os
import subprocess
import sys

import pytest

from pathrank.settings import load_settings
from pathrank_schemas.errors import PathrankError

COUNT_THREADS_AFTER_COMMAND = """
import atexit, psutil, sys
from pathrank.cli.main import main
atexit.register(lambda: print("numpy" in sys.modules, psutil.Process().num_threads()))
main()
"""


@pytest.mark.parametrize("service", ["REDIS", "KAFKA_BOOTSTRAP", "DASHBOARD", "HEALTH"])
def test_kubernetes_service_variables_are_not_settings(monkeypatch, service):
    expected = load_settings()
    service_variables = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "6379",
        "SERVICE_PORT_METRICS": "9121",
        "PORT": "tcp://10.0.0.1:6379",
        "PORT_6379_TCP": "tcp://10.0.0.1:6379",
        "PORT_6379_TCP_PROTO": "tcp",
        "PORT_6379_TCP_PORT": "6379",
        "PORT_6379_TCP_ADDR": "10.0.0.1",
    }
    for suffix, value in service_variables.items():
        monkeypatch.setenv(f"PATHRANK_{service}_{suffix}", value)
    assert load_settings() == expected


def test_port_settings_apply_and_misspelled_ones_are_rejected(monkeypatch):
    monkeypatch.setenv("PATHRANK_DASHBOARD_PORT", "8701")
    assert load_settings().dashboard.port == 8701
    monkeypatch.setenv("PATHRANK_REDIS_PORT", "6379")
    with pytest.raises(PathrankError, match=r"redis\.port: no such setting"):
        load_settings()


def test_commands_start_no_blas_threads():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    command = [sys.executable, "-c", COUNT_THREADS_AFTER_COMMAND, "rank", "-"]
    request = '{"request_id": "r", "agent_id": "ada", "nodes": [{"id": "a"}]}'
    result = subprocess.run(command, input=request, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "True 1"
