import time

from pathrank.serving.profile_loader import ProfileLoader
from pathrank.settings import RedisSettings
from pathrank.storage.profile_store import ProfileQuery
from tests.support.messages import make_event


def test_read_is_sent_immediately_and_timeout_starts_at_await(blocking_store):
    now = time.time()
    blocking_store.write_messages([make_event("ada", timestamp=now)], now)
    loader = ProfileLoader(blocking_store.profile_store, RedisSettings(read_timeout_ms=200))

    async def load_while_blocking_event_loop():
        pending_snapshots = loader.start_loading([ProfileQuery("ada", now, features=["rust"], item_ids=[])], now)
        time.sleep(0.3)
        script_call_count = blocking_store.redis.info("commandstats")["cmdstat_evalsha"]["calls"]
        return script_call_count, await pending_snapshots

    blocking_store.redis.config_resetstat()
    script_call_count, (snapshot,) = blocking_store.run(load_while_blocking_event_loop())
    assert script_call_count == 1
    assert list(snapshot.interests.weights) == ["rust"]
