"""Ladybug in this process and a Neo4j server on loopback, behind one interface."""

from contextlib import contextmanager
from pathlib import Path

from pathrank.embedded.processes import ChildProcess, find_free_port, is_listening

NEO4J_LOCAL = str(Path(__file__).parents[2] / "deploy/neo4j-local")


class LadybugGraph:
    def __init__(self, connection):
        self.connection = connection

    def load(self, *, schema, data):
        self.connection.execute(schema)
        self.connection.execute(data)

    def query(self, cypher):
        return self.connection.execute(cypher)


class Neo4jGraph:
    def __init__(self, driver, server):
        self.driver = driver
        self.server = server

    def load(self, *, schema, data):
        self.driver.execute_query(data)

    def query(self, cypher):
        return self.driver.execute_query(cypher)


@contextmanager
def open_ladybug():
    import ladybug

    with (
        ladybug.Database(buffer_pool_size=2**27, max_num_threads=1) as database,
        ladybug.Connection(database) as connection,
    ):
        yield LadybugGraph(connection)


@contextmanager
def open_neo4j(directory):
    import neo4j

    port = find_free_port()
    with ChildProcess([NEO4J_LOCAL, str(port), str(directory / "neo4j")], directory / "neo4j.log") as server:
        # The first start downloads Neo4j, hence the long timeout.
        server.wait_until("Neo4j", lambda: is_listening(port), timeout_seconds=600)
        with neo4j.GraphDatabase.driver(f"bolt://127.0.0.1:{port}", telemetry_disabled=True) as driver:
            yield Neo4jGraph(driver, server)
