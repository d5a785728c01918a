"""Chooses the API's bearer token."""

import logging
import secrets

from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS, RedisConnection
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)


async def resolve_access_token(settings: Settings, connection: RedisConnection) -> str:
    """Return `api.token` or, if it is unset, log and return a generated token that all replicas share through Redis.

    Raises PathrankError if Redis cannot store the token.
    """
    if settings.api.token:
        return settings.api.token.get_secret_value()
    key = f"{settings.kafka.topic_prefix}:api-token"
    token = secrets.token_hex(24)
    try:
        stored_token = await connection.client.set(key, token, nx=True, get=True)
    except REDIS_ERRORS as error:
        raise PathrankError(f"api.token is unset, and Redis cannot store a generated one: {error}") from None
    if stored_token:
        token = stored_token.decode()
    logger.warning("api.token is unset, so the API uses the generated token=%s", token)
    return token
