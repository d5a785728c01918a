"""Synchronous access to the profile store, for commands, which report a Redis error instead of retrying."""

import asyncio
from collections.abc import Awaitable, Callable

from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.errors import PathrankError


def run_with_profile_store[T](settings: Settings, operation: Callable[[ProfileStore], Awaitable[T]]) -> T:
    """Connect to Redis, run `operation` on a new event loop, disconnect, and return the result.

    Blocks until `operation` finishes. Raises PathrankError if Redis is unavailable or incompatible.
    """

    async def run_operation() -> T:
        store = ProfileStore(settings)
        try:
            await store.check_compatibility()
            return await operation(store)
        except REDIS_ERRORS as error:
            raise PathrankError(f"cannot use Redis at {store.connection.address} (redis.url): {error}") from None
        finally:
            await store.connection.close()

    return asyncio.run(run_operation())
