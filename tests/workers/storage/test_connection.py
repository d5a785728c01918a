import asyncio
from contextlib import contextmanager

import psutil
import pytest
import redis

from pathrank import PathrankError
from pathrank.embedded.processes import RedisServer
from pathrank.settings import Settings
from pathrank.storage.connection import RETRIABLE_REDIS_ERRORS, PermanentRedisError, RedisConnection, ScriptCall
from pathrank.storage.scripts import LuaScript
from tests.support.redis_topology import RedisCluster, promote_replica, start_replica
from tests.support.storage_fixtures import SERVER_PROGRAMS

ECHO_SCRIPT = LuaScript("return ARGV[1]")
WRITE_SCRIPT = LuaScript("#!lua\nreturn redis.call('HSET', KEYS[1], 'field', ARGV[1])")
READ_SCRIPT = LuaScript("#!lua flags=no-writes\nreturn redis.call('HGET', KEYS[1], 'field')")


@contextmanager
def open_connection(**redis_settings):
    """Yield a RedisConnection, and a function that runs a script once for each of the given keys."""
    with asyncio.Runner() as runner:
        connection = RedisConnection(Settings(redis=redis_settings))

        def run_script(script, keys, value=""):
            return runner.run(connection.run_script(script, [ScriptCall([key], [value]) for key in keys]))

        yield connection, run_script
        runner.run(connection.close())


async def echo_text(store, text):
    (reply,) = await store.profile_store.connection.run_script(ECHO_SCRIPT, [ScriptCall([], [text])])
    return reply.decode()


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("ssl_ca_certs", "the file given in its ssl_ca_certs option does not exist"),
        ("ssl_ca_cert", "names of its options"),
    ],
)
def test_invalid_url_option_is_reported_before_connecting(tmp_path, option, expected_message):
    url = f"rediss://127.0.0.1:1?{option}={tmp_path / 'missing.pem'}"
    with pytest.raises(PathrankError, match=expected_message):
        RedisConnection(Settings(redis={"url": url}))


def test_concurrent_calls_receive_their_own_replies(blocking_store):
    async def echo_concurrently():
        return await asyncio.gather(*(echo_text(blocking_store, text) for text in "abcdef"))

    assert blocking_store.run(echo_concurrently()) == list("abcdef")


def test_reply_to_cancelled_call_is_not_returned_to_next_call(blocking_store):
    server_process = psutil.Process(blocking_store.server.process.pid)
    assert blocking_store.run(echo_text(blocking_store, "first")) == "first"
    server_process.suspend()
    try:
        with pytest.raises(TimeoutError):
            blocking_store.run(asyncio.wait_for(echo_text(blocking_store, "cancelled"), 0.05))
    finally:
        server_process.resume()
    assert blocking_store.run(echo_text(blocking_store, "next")) == "next"


@pytest.mark.parametrize("idle_seconds", [0, 0.05])
def test_connection_closed_by_redis_is_replaced(blocking_store, idle_seconds):
    assert blocking_store.run(echo_text(blocking_store, "first")) == "first"
    blocking_store.redis.client_kill_filter(_type="normal", skipme=True)
    blocking_store.run(asyncio.sleep(idle_seconds))
    assert blocking_store.run(echo_text(blocking_store, "next")) == "next"


@pytest.mark.parametrize("keys", [["a"], ["a", "b"]], ids=["single call", "pipeline"])
def test_write_after_failover_reaches_new_primary(tmp_path, keys):
    with RedisServer(tmp_path) as primary, open_connection(url=primary.wait_until_ready().url) as (_, run_script):
        run_script(WRITE_SCRIPT, keys, "before")
        with start_replica(primary, tmp_path) as replica:
            promote_replica(primary, replica)
            run_script(WRITE_SCRIPT, keys, "after")
            assert redis.Redis.from_url(replica.url).hget("a", "field") == b"after"


def test_scheduled_reconnect_moves_reads_to_new_primary(tmp_path):
    with RedisServer(tmp_path) as primary, open_connection(url=primary.wait_until_ready().url) as (connection, run):
        run(WRITE_SCRIPT, ["a"], "before")
        run(READ_SCRIPT, ["a", "a"])
        with start_replica(primary, tmp_path) as replica:
            promote_replica(primary, replica, keeps_replicating=False)
            redis.Redis.from_url(replica.url).hset("a", "field", "after")
            assert run(READ_SCRIPT, ["a"]) + run(READ_SCRIPT, ["a", "a"]) == [b"before"] * 3
            connection.schedule_reconnect()
            assert run(READ_SCRIPT, ["a"]) + run(READ_SCRIPT, ["a", "a"]) == [b"after"] * 3


@pytest.mark.parametrize("keys", [["{a}1"], ["{a}1", "{a}2"]], ids=["single call", "pipeline"])
def test_migration_to_new_cluster_node_is_retriable(tmp_path, keys):
    with RedisCluster(tmp_path) as cluster, open_connection(url=cluster.url, cluster=True) as (_, run_script):
        run_script(WRITE_SCRIPT, keys, "before")
        target = cluster.add_node()
        with cluster.migrate_slot("a", cluster.nodes[0], target) as move_keys:
            move_keys(keys)
            with pytest.raises(RETRIABLE_REDIS_ERRORS):
                run_script(WRITE_SCRIPT, keys, "during")
        run_script(WRITE_SCRIPT, keys, "after")
        assert target.hget(keys[-1], "field") == b"after"


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [(READ_SCRIPT, "WRONGTYPE"), (LuaScript("#!lua\nreturn KEYS[1] == 'text' and {} .. '' or nil"), "concatenate")],
)
def test_permanent_error_affects_only_its_call(blocking_store, script, expected_message):
    connection = blocking_store.profile_store.connection
    blocking_store.redis.set("text", "value")
    calls = [ScriptCall(["text"]), ScriptCall(["absent"])]
    error, reply = blocking_store.run(connection.try_script(script, calls))
    assert (type(error), reply) == (PermanentRedisError, None)
    for failing_calls in (calls, calls[:1]):
        with pytest.raises(PermanentRedisError, match=expected_message):
            blocking_store.run(connection.run_script(script, failing_calls))


@pytest.mark.parametrize("program", SERVER_PROGRAMS)
@pytest.mark.parametrize(
    "command", ["CONFIG SET maxmemory 1", "CONFIG SET min-replicas-to-write 1", "ACL SETUSER default -hset"]
)
def test_error_of_server_configuration_is_retriable(tmp_path, program, command):
    with RedisServer(tmp_path, program=program) as server, open_connection(url=server.url) as (_, run_script):
        redis.Redis.from_url(server.wait_until_ready().url).execute_command(*command.split())
        with pytest.raises(RETRIABLE_REDIS_ERRORS):
            run_script(WRITE_SCRIPT, ["a"])
