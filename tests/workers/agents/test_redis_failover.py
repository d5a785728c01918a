"""Workers whose connections to a Redis primary stay open while a replica takes over its address."""

import pytest
import redis

from pathrank.embedded.processes import find_free_port, wait_until
from tests.support.experiment_messages import build_shadow_record
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.redis_topology import promote_replica, start_replica

pytestmark = pytest.mark.apache_kafka


def test_every_role_reconnects_to_promoted_replica(stack):
    stack.configure(REDIS_LEASE_SECONDS=3, DASHBOARD_PORT=find_free_port())
    workers = stack.start_workers("ingest", "rank", "evaluate")
    wait_until("a personalized ranking", lambda: stack.rank(make_request("ada"))["personalised"])

    replica = stack.enter_context(start_replica(stack.redis_server, stack.directory))
    promote_replica(stack.redis_server, replica, keeps_replicating=False)
    stack.send("events", make_event("ada", "dislike", "maven", features=[]))
    stack.send("shadow", build_shadow_record("ada", "1", model="promoted"))

    def reflects_dislike():
        ranking = stack.rank(make_request("ada"))
        return ranking["personalised"] and "maven" not in get_related_ids(ranking)

    wait_until("a ranking from the new primary", reflects_dislike)
    with redis.Redis.from_url(replica.url) as client:
        wait_until("the evaluate worker's write", lambda: client.keys("*/count:model:promoted"))
    for worker in workers:
        worker.wait_until_ready()
