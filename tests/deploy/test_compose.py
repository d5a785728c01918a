"""Tests docker-compose.yml without a Docker engine, by running each service's command and environment locally."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from pathrank import Client
from pathrank.embedded.processes import ChildProcess, find_free_port, is_listening, wait_until
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.servers import ApacheKafka

pytestmark = pytest.mark.apache_kafka

REPOSITORY_ROOT = Path(__file__).parents[2]
PATHRANK_COMMAND = [sys.executable, "-m", "pathrank"]
# Every worker container uses this health port, so each local worker needs its own replacement for it.
CONTAINER_HEALTH_PORT = "8080"


def read_services(project_directory):
    """Return the resolved services of a copy of the compose files in `project_directory`, which may have a .env."""
    shutil.copy(REPOSITORY_ROOT / "docker-compose.yml", project_directory)
    shutil.copytree(REPOSITORY_ROOT / "deploy", project_directory / "deploy")
    command = ["docker-compose", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=project_directory))["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return read_services(tmp_path_factory.mktemp("compose"))


class LocalDeployment:
    """Maps the containers' host names, ports and volumes to the loopback interface and a temporary directory."""

    def __init__(self, directory):
        self.directory = directory
        self.ports = {port: str(find_free_port()) for port in ("9092", "29092", "29093", "6379", "8700", "8710")}

    def localize_text(self, text, health_port=""):
        local_ports = self.ports | {CONTAINER_HEALTH_PORT: health_port}
        text = re.sub(r"\b(kafka|redis|api(?=:)|0\.0\.0\.0)(?=:\d|$)", "127.0.0.1", text)
        text = re.sub(r"\b\d{4,5}\b", lambda match: local_ports.get(match[0], match[0]), text)
        return text.replace("/var/lib/kafka", str(self.directory / "kafka"))

    def build_environment(self, service, health_port):
        variables = {name: self.localize_text(value, health_port) for name, value in service["environment"].items()}
        return os.environ | variables

    def build_kafka_properties(self, service):
        """Convert each variable KAFKA_A_B to the property a.b, as the Kafka image does."""
        lines = []
        for name, value in service["environment"].items():
            property_name = name.removeprefix("KAFKA_").lower().replace("_", ".")
            lines.append(f"{property_name}={self.localize_text(value)}\n")
        return "".join(lines)

    def is_healthy(self, service, health_port=""):
        """Run the service's health check, which is either a shell command or a `python` command."""
        check_type, *command = (self.localize_text(word, health_port) for word in service["healthcheck"]["test"])
        command = ["sh", "-c", *command] if check_type == "CMD-SHELL" else [sys.executable, *command[1:]]
        return subprocess.run(command, capture_output=True).returncode == 0

    def start_proxy(self, api_health_port):
        """Start HAProxy with the compose configuration, and return its process and its port."""
        port = find_free_port()
        config = (REPOSITORY_ROOT / "deploy/haproxy.cfg").read_text().replace("0.0.0.0:8710", "BIND_ADDRESS")
        config = self.localize_text(config, api_health_port).replace("BIND_ADDRESS", f"127.0.0.1:{port}")
        # The backend is an address here, so it needs no DNS server.
        config = config.replace(" resolvers compose init-addr none", "")
        config_path = self.directory / "haproxy.cfg"
        config_path.write_text(config)
        proxy = ChildProcess(["haproxy", "-db", "-f", str(config_path)], self.directory / "haproxy.log")
        return proxy, port

    def run_host_command(self, *arguments, message=None):
        """Run `pathrank` through the Kafka port that is published to the host, and return its standard output."""
        environment = os.environ | {"PATHRANK_KAFKA_SERVERS": f"127.0.0.1:{self.ports['9092']}"}
        command = [*PATHRANK_COMMAND, *arguments]
        return subprocess.check_output(command, input=json.dumps(message), text=True, env=environment, timeout=60)


def test_ports_bind_to_loopback_and_long_running_services_have_health_checks(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"topics"}
    assert all(services[name]["volumes"] for name in ("kafka", "redis", "prometheus"))


def test_dotenv_overrides_servers_and_dashboard_port(tmp_path):
    variables = {
        "PATHRANK_KAFKA_SERVERS": "kafka.example:9093",
        "PATHRANK_REDIS_URL": "rediss://redis.example:6380",
        "PATHRANK_DASHBOARD_PORT": "8800",
    }
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    services = read_services(tmp_path)
    for name in ("topics", "ingest", "rank", "evaluate", "train", "api"):
        assert variables.items() <= services[name]["environment"].items()
    assert [(port["published"], port["target"]) for port in services["evaluate"]["ports"]] == [("8800", 8800)]


def test_api_replicas_publish_no_port_and_dotenv_moves_only_that_of_proxy(tmp_path):
    (tmp_path / ".env").write_text("PATHRANK_API_PORT=8810\nPATHRANK_API_TOKEN=secret\n")
    services = read_services(tmp_path)
    assert "ports" not in services["api"]
    assert {"PATHRANK_API_PORT": "8710", "PATHRANK_API_TOKEN": "secret"}.items() <= services["api"][
        "environment"
    ].items()
    assert [(port["published"], port["target"]) for port in services["api-proxy"]["ports"]] == [("8810", 8710)]


def test_servers_in_shell_environment_do_not_reach_containers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATHRANK_KAFKA_SERVERS", "kafka.example:9093")
    assert read_services(tmp_path)["rank"]["environment"]["PATHRANK_KAFKA_SERVERS"] == "kafka:29092"


def test_proxy_configuration_is_valid():
    subprocess.run(["haproxy", "-c", "-f", REPOSITORY_ROOT / "deploy/haproxy.cfg"], check=True)


def test_services_produce_personalized_ranking(services, tmp_path):
    deployment = LocalDeployment(tmp_path)
    with ExitStack() as exit_stack:
        kafka_properties = deployment.build_kafka_properties(services["kafka"])
        kafka = exit_stack.enter_context(ApacheKafka(tmp_path, kafka_properties, port=int(deployment.ports["9092"])))
        kafka.wait_until_ready()

        redis_options = ["--bind", "127.0.0.1", "--port", deployment.ports["6379"], "--dir", str(tmp_path)]
        redis_command = [*services["redis"]["command"], *redis_options]
        redis_server = exit_stack.enter_context(ChildProcess(redis_command, tmp_path / "redis.log"))
        redis_server.wait_until("Redis", partial(deployment.is_healthy, services["redis"]))

        topics_environment = deployment.build_environment(services["topics"], health_port="0")
        subprocess.run([*PATHRANK_COMMAND, *services["topics"]["command"]], env=topics_environment, check=True)

        workers = []
        for role in ("ingest", "rank", "evaluate", "train", "api"):
            service = services[role]
            health_port = str(find_free_port())
            command = [*PATHRANK_COMMAND, *service["command"]]
            environment = deployment.build_environment(service, health_port)
            worker = exit_stack.enter_context(ChildProcess(command, tmp_path / f"{role}.log", environment))
            worker.wait_until(role, partial(deployment.is_healthy, service, health_port))
            workers.append(worker)

        def has_personalized_ranking():
            deployment.run_host_command("send", "requests", "-", message=make_request("ada"))
            output = deployment.run_host_command("tail", "rankings", "--from-start", "--to-end")
            return any(get_related_ids(json.loads(line)) == ["cargo", "policy"] for line in output.splitlines())

        deployment.run_host_command("send", "events", "-", message=make_event("ada", "dislike", features=["java"]))
        wait_until("a personalized ranking", has_personalized_ranking)

        proxy, proxy_port = deployment.start_proxy(api_health_port=health_port)
        exit_stack.enter_context(proxy).wait_until("the proxy", partial(is_listening, proxy_port))
        token = re.search(r"token=(\w+)", (tmp_path / "api.log").read_text())[1]
        with Client(f"http://127.0.0.1:{proxy_port}", token=token) as client:
            assert [result.id for result in client.rank(make_request("ada")).related] == ["cargo", "policy"]
        assert {worker.stop(timeout_seconds=30) for worker in workers} == {0}
