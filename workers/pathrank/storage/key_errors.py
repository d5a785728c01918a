"""Reports the Redis keys that evaluation cannot use, whose data it skips so that the other agents go on."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from redis.exceptions import ResponseError

from pathrank.observability import metrics
from pathrank.storage.connection import PermanentRedisError, ScriptCall, is_server_state_error

logger = logging.getLogger(__name__)


def report_key_error(key: str, message: str) -> None:
    """Count and log the failure of a command on `key`. Raises ResponseError instead if a retry can succeed."""
    if is_server_state_error(message):
        raise ResponseError(message)
    metrics.EVALUATE_ERRORS.labels("redis").inc()
    _log_key_error_once(key, message)


def skip_failed_calls(calls: Sequence[ScriptCall], replies: Sequence[Any]) -> list[Any]:
    """Return the `replies` of `try_script` without the permanent errors, which are reported."""
    for call, reply in zip(calls, replies, strict=True):
        if isinstance(reply, PermanentRedisError):
            report_key_error(call.keys[0], str(reply))
    return [reply for reply in replies if not isinstance(reply, PermanentRedisError)]


@lru_cache(maxsize=1000)
def _log_key_error_once(key: str, message: str) -> None:
    logger.error("evaluation skips the data that needs the Redis key %r: %s", key, message)
