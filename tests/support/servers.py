"""Runs Apache Kafka as child processes."""

import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pathrank.embedded.processes import ChildProcess, find_free_port, is_listening

KAFKA_LOCAL = str(Path(__file__).parents[2] / "deploy/kafka-local")
_CLUSTER_NODE_COUNT = 3


class ApacheKafka(ChildProcess):
    """A broker on loopback. `properties` is appended to its configuration.

    It is a single-node cluster, unless `controller_ports` lists the controller port of every node of a larger one.
    """

    def __init__(self, directory, properties="", port=None, node_id=1, controller_ports=()):
        self.port = port or find_free_port()
        self.node_id = node_id
        self.servers = f"127.0.0.1:{self.port}"
        data_directory = directory / "kafka"
        data_directory.mkdir(parents=True, exist_ok=True)
        (data_directory / "extra.properties").write_text(properties)
        cluster_arguments = map(str, (node_id, *controller_ports)) if controller_ports else ()
        command = [KAFKA_LOCAL, str(self.port), str(data_directory), *cluster_arguments]
        super().__init__(command, directory / "kafka.log")

    def wait_until_ready(self):
        # The first start downloads Kafka, hence the long timeout.
        self.wait_until("Apache Kafka", lambda: is_listening(self.port), timeout_seconds=600)
        return self

    def suspend(self):
        """Return a context manager within which the broker is unresponsive, with its connections open."""
        return suspend_process(self)


class ApacheKafkaCluster(ExitStack):
    """Three nodes on loopback, each a broker and a controller. `properties` is appended to their configuration."""

    def __init__(self, directory, properties=""):
        super().__init__()
        get_kafka_classpath()  # Downloads Kafka once, not in each node.
        ports = set()
        while len(ports) < 2 * _CLUSTER_NODE_COUNT:
            ports.add(find_free_port())
        controller_ports = [ports.pop() for _ in range(_CLUSTER_NODE_COUNT)]
        self.brokers = []
        for node_id, port in enumerate(ports, 1):
            broker = ApacheKafka(directory / f"node-{node_id}", properties, port, node_id, controller_ports)
            # A controlled shutdown cannot complete once the quorum is gone.
            self.callback(broker.kill)
            self.brokers.append(broker)
        self.servers = ",".join(broker.servers for broker in self.brokers)

    def wait_until_ready(self):
        """Block until every broker accepts connections, which it does only after the controller has unfenced it."""
        for broker in self.brokers:
            broker.wait_until_ready()
        return self


@contextmanager
def suspend_process(child_process):
    """Send SIGSTOP to a ChildProcess on entry, and SIGCONT on exit."""
    child_process.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child_process.process.send_signal(signal.SIGCONT)


def get_kafka_classpath():
    """Return the Java class path for running Kafka's command-line tools."""
    result = subprocess.run([KAFKA_LOCAL, "--classpath"], check=True, capture_output=True, text=True)
    return result.stdout.strip()
