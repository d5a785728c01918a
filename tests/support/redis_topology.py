"""Changes the topology of real Redis servers on loopback: a failover, and a slot migration in a Cluster."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis

from pathrank.embedded.processes import RedisServer, find_free_port, wait_until

_SLOT_COUNT = 16384


def start_replica(primary, directory):
    """Start a replica of the RedisServer `primary`, and return it once it is synchronized. The caller must stop it."""
    replica_directory = Path(tempfile.mkdtemp(prefix="replica-", dir=directory))
    with ExitStack() as exit_stack:
        replica = exit_stack.enter_context(RedisServer(replica_directory, program=primary.command[0]))
        replica.wait_until_ready()
        with redis.Redis.from_url(primary.url) as primary_client, redis.Redis.from_url(replica.url) as client:
            primary_client.config_set("repl-diskless-sync-delay", 0)
            client.replicaof("127.0.0.1", primary.port)
            replica.wait_until("the replica", lambda: client.info("replication")["master_link_status"] == "up")
        exit_stack.pop_all()
    return replica


def promote_replica(primary, replica, *, keeps_replicating=True):
    """Make `replica` the primary at the address of `primary`, which becomes a replica and keeps its connections open.

    Without `keeps_replicating`, the former primary cannot synchronize, so its state becomes stale.
    """
    address_port = primary.port
    with redis.Redis.from_url(primary.url) as old_client, redis.Redis.from_url(replica.url) as new_client:
        new_client.replicaof("NO", "ONE")
        _move_to_port(primary, old_client, find_free_port())
        _move_to_port(replica, new_client, address_port)
        if not keeps_replicating:
            old_client.config_set("masterauth", "rejected")
        old_client.replicaof("127.0.0.1", address_port)


def _move_to_port(server, client, port):
    client.config_set("port", port)
    server.command[server.command.index("--port") + 1] = str(port)
    server.port = port
    server.url = f"redis://127.0.0.1:{port}"


class RedisCluster(ExitStack):
    """A Cluster whose first node, at `url`, starts with every slot. `nodes` holds a plain client of each node."""

    def __init__(self, directory, program=None):
        super().__init__()
        self._directory = directory
        self._program = program
        self.nodes = []
        self._server, self._bus_port = self._start_node()
        self.url = self._server.url
        self.nodes[0].execute_command("CLUSTER", "ADDSLOTSRANGE", 0, _SLOT_COUNT - 1)
        self._wait_until_converged()

    def add_node(self):
        """Add a node without slots, and return its client."""
        self._start_node()
        self.nodes[-1].execute_command("CLUSTER", "MEET", "127.0.0.1", self._server.port, self._bus_port)
        self._wait_until_converged()
        return self.nodes[-1]

    @contextmanager
    def migrate_slot(self, key, source, target):
        """Migrate the slot of `key`. The block gets a function that moves given keys, and the rest move on exit."""
        slot = source.execute_command("CLUSTER", "KEYSLOT", key)
        source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in (source, target))
        target_port = target.get_connection_kwargs()["port"]

        def move_keys(keys):
            if keys:
                source.migrate("127.0.0.1", target_port, keys, destination_db=0, timeout=5000)

        target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        yield move_keys
        move_keys(source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100_000))
        for node in (target, source):
            node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def _start_node(self):
        node_directory = self._directory / f"cluster-node-{len(self.nodes)}"
        node_directory.mkdir()
        bus_port = find_free_port()
        options = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1", "--cluster-port", str(bus_port)]
        server = self.enter_context(RedisServer(node_directory, *options, program=self._program)).wait_until_ready()
        self.nodes.append(self.enter_context(redis.Redis.from_url(server.url)))
        return server, bus_port

    def _wait_until_converged(self):
        def has_converged(node):
            info = node.cluster("info")
            is_in_handshake = b"handshake" in node.execute_command("CLUSTER", "NODES")
            knows_all_nodes = int(info["cluster_known_nodes"]) == len(self.nodes) and not is_in_handshake
            return info["cluster_state"] == "ok" and knows_all_nodes

        wait_until("the Cluster", lambda: all(map(has_converged, self.nodes)))
