"""The faults that `benchmarks.faults` injects into workers, Kafka brokers and Redis."""

import time
from collections.abc import Callable
from contextlib import suppress
from random import Random
from typing import NamedTuple

import psutil
import redis

from benchmarks.report import print_progress
from pathrank.embedded.processes import RedisServer, WorkerProcess, wait_until
from tests.support.redis_topology import promote_replica, start_replica
from tests.support.servers import suspend_process
from tests.support.stack import Stack

ROLES = ("ingest", "rank")


class FaultInjector:
    """Injects faults into a stack on an ApacheKafkaCluster, and restarts the workers that exit by themselves."""

    def __init__(self, stack: Stack, rng: Random) -> None:
        self._stack = stack
        self._rng = rng
        self._redis_replica: RedisServer | None = None
        self.worker_exit_count = 0

    def kill_ingest_worker(self) -> None:
        self._kill_worker("ingest")

    def kill_rank_worker(self) -> None:
        self._kill_worker("rank")

    def add_worker(self) -> None:
        """Start a worker of the role that has fewer workers, which rebalances its consumer group."""
        role = min(ROLES, key=lambda role: (len(self._get_workers(role)), self._rng.random()))
        self._stack.spawn_worker(role)

    def kill_sidecar(self) -> None:
        """Wait until a rank worker has a sidecar or a shadow process, and kill one of them."""

        def find_sidecars() -> list[psutil.Process]:
            self.restart_exited_workers()
            rank_processes = [psutil.Process(worker.process.pid) for worker in self._get_workers("rank")]
            return [child for process in rank_processes for child in process.children(recursive=True)]

        with suppress(psutil.NoSuchProcess):
            sidecars = wait_until("a sidecar", find_sidecars)
            self._rng.choice(sidecars).kill()

    def restart_broker(self) -> None:
        broker = self._rng.choice(self._stack.broker.brokers)
        broker.kill()
        broker.start()
        broker.wait_until_ready()

    def freeze_broker(self) -> None:
        """Suspend a broker for longer than its session timeout, so that other brokers take over its partitions."""
        with self._rng.choice(self._stack.broker.brokers).suspend():
            time.sleep(self._rng.uniform(4, 8))

    def kill_redis(self) -> None:
        """Kill Redis and restart it from an earlier snapshot, which discards the writes made after the snapshot."""
        server = self._stack.redis_server
        with suppress(redis.RedisError):
            self._stack.redis.save()
        time.sleep(self._rng.uniform(0.2, 1.5))
        server.kill()
        time.sleep(self._rng.uniform(0, 1))
        server.start()
        wait_until("Redis", self._is_redis_available)

    def flush_redis(self) -> None:
        self._stack.redis.flushall()

    def pause_redis(self) -> None:
        with suspend_process(self._stack.redis_server):
            time.sleep(self._rng.uniform(0.5, 3))

    def start_redis_replica(self) -> None:
        """Replace the previous replica, which is a former primary, by a synchronized one."""
        if self._redis_replica:
            self._redis_replica.kill()
        self._redis_replica = self._stack.enter_context(start_replica(self._stack.redis_server, self._stack.directory))

    def fail_over_redis(self) -> None:
        """Promote the replica, which lacks the latest writes. The workers' connections to the primary stay open."""
        stack = self._stack
        with redis.Redis.from_url(self._redis_replica.url) as replica_client:
            replica_client.replicaof("NO", "ONE")
        time.sleep(self._rng.uniform(0, 0.5))
        promote_replica(stack.redis_server, self._redis_replica, keeps_replicating=False)
        stack.redis_server, self._redis_replica = self._redis_replica, stack.redis_server
        stack.redis.connection_pool.disconnect()

    def restart_exited_workers(self) -> None:
        """Restart each worker that has exited, as Docker Compose would. A worker exits if it starts in an outage."""
        for worker in self._stack.workers:
            if worker.process.poll() is not None:
                last_log_line = worker.log_path.read_text().splitlines()[-1]
                print_progress(f"a worker exited: {last_log_line[:200]}")
                self.worker_exit_count += 1
                worker.start()

    def _kill_worker(self, role: str) -> None:
        """Kill a random worker of `role`, and replace it only if it was the last one."""
        worker = self._rng.choice(self._get_workers(role))
        worker.kill()
        self._stack.workers.remove(worker)
        if not self._get_workers(role):
            self._stack.spawn_worker(role)

    def _get_workers(self, role: str) -> list[WorkerProcess]:
        return [worker for worker in self._stack.workers if worker.role == role]

    def _is_redis_available(self) -> bool:
        with suppress(redis.RedisError):
            return self._stack.redis.ping()
        return False


class Fault(NamedTuple):
    """A kind of fault. `prepare` runs before the traffic that `inject` interrupts."""

    inject: Callable[[FaultInjector], None]
    # Whether Redis loses writes. The workers then apply records again, which repairs the damage of earlier faults.
    causes_rebuild: bool = False
    prepare: Callable[[FaultInjector], None] | None = None


# The keys are the names in the `faults_by_kind` metric.
FAULTS = {
    "kill_ingest": Fault(FaultInjector.kill_ingest_worker),
    "kill_rank": Fault(FaultInjector.kill_rank_worker),
    "join": Fault(FaultInjector.add_worker),
    "kill_sidecar": Fault(FaultInjector.kill_sidecar),
    "restart_broker": Fault(FaultInjector.restart_broker),
    "freeze_broker": Fault(FaultInjector.freeze_broker),
    "kill_redis": Fault(FaultInjector.kill_redis, causes_rebuild=True),
    "empty_redis": Fault(FaultInjector.flush_redis, causes_rebuild=True),
    "fail_over_redis": Fault(
        FaultInjector.fail_over_redis, causes_rebuild=True, prepare=FaultInjector.start_redis_replica
    ),
    "pause_redis": Fault(FaultInjector.pause_redis),
}
