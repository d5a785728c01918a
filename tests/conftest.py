"""The `--kafka` option, and the fixtures that provide a broker, Redis and workers."""

import os

# numpy reads this on import. Idle BLAS threads spin, which makes training many times slower beside other processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import pytest

from pathrank.embedded.broker import EmbeddedBroker
from tests.support.servers import ApacheKafka
from tests.support.stack import open_stack

pytest_plugins = [
    "tests.support.api_fixtures",
    "tests.support.cli_fixtures",
    "tests.support.model_fixtures",
    "tests.support.storage_fixtures",
]

# Tests must never connect to the servers that the developer's own environment names.
for variable_name in list(os.environ):
    if variable_name.startswith("PATHRANK_"):
        del os.environ[variable_name]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kafka", action="store_true", help="use Apache Kafka and redis-server, not the embedded servers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the tests that use a broker as `integration`, and skip the `apache_kafka` tests without `--kafka`."""
    for item in items:
        needs_apache_kafka = item.get_closest_marker("apache_kafka")
        if needs_apache_kafka or "broker" in item.fixturenames:
            item.add_marker("integration")
        if needs_apache_kafka and not config.getoption("--kafka"):
            item.add_marker(pytest.mark.skip(reason="needs Apache Kafka: run `make test-kafka`"))


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    """The embedded broker, or Apache Kafka with `--kafka`."""
    if request.config.getoption("--kafka"):
        with ApacheKafka(tmp_path_factory.mktemp("kafka")) as kafka:
            yield kafka.wait_until_ready()
    else:
        with EmbeddedBroker() as embedded_broker:
            yield embedded_broker


@pytest.fixture
def stack(broker, tmp_path):
    """New topics and an empty Redis, with no workers. Start them with `stack.start_workers("ingest", "rank")`."""
    with open_stack(broker, tmp_path) as stack:
        yield stack


@pytest.fixture(scope="session")
def shared_stack(broker, tmp_path_factory):
    """A stack with an ingest and a rank worker, for tests that inject no faults. Each must use its own agent ids."""
    with open_stack(broker, tmp_path_factory.mktemp("shared_stack")) as stack:
        stack.start_workers("ingest", "rank")
        stack.wait_until_ingested()
        yield stack
