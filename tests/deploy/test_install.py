"""Builds the wheel, and runs it from a new virtual environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.messages import get_related_ids, make_request

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.mark.apache_kafka
@pytest.mark.timeout(900)
def test_wheel_runs_workers_and_requires_extra_only_for_demo(stack, tmp_path):
    def run_command(*command, check=True):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=check, stderr=subprocess.PIPE, text=True)

    run_command(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", REPOSITORY_ROOT)
    run_command(sys.executable, "-m", "venv", "installed")
    (wheel_path,) = tmp_path.glob("*.whl")
    bin_directory = tmp_path / "installed/bin"
    pathrank_program = bin_directory / "pathrank"
    constraints_path = REPOSITORY_ROOT / "deploy/constraints.txt"
    install_command = [bin_directory / "pip", "install", "-q", "--no-compile", "-c", constraints_path]
    run_command(*install_command, wheel_path)

    assert not [*tmp_path.rglob("valkey-server"), *tmp_path.rglob("librdkafka*")]
    assert "requires the `demo` extra" in run_command(pathrank_program, "demo", check=False).stderr
    stack.configure(DASHBOARD_PORT=0)
    for role in ("ingest", "rank", "evaluate"):
        stack.spawn_worker(role, [pathrank_program]).wait_until_ready()
    ranking = stack.rank(make_request("ada"))
    assert get_related_ids(ranking)[0] == "maven"
    assert stack.wait_for_response("shadow", ranking)["fallback"] is None

    run_command(*install_command, f"{wheel_path}[demo]")
    run_command(pathrank_program, "demo")
