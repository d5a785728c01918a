"""Selects a client's transport by its address. Each is imported on use, so a client loads only its own library."""

from pydantic import ValidationError

from pathrank.client.transport import Transport
from pathrank.client.waiting import AsyncWaiter, BlockingWaiter
from pathrank.settings import KafkaSettings, Settings
from pathrank_schemas.errors import PathrankError, format_excerpt


def create_transport(servers: str | None, token: str | None, settings: Settings, *, is_async: bool) -> Transport:
    """Return the transport for a client's arguments, without connecting. Raises PathrankError for a malformed one."""
    waiter = AsyncWaiter() if is_async else BlockingWaiter()
    if servers is not None and servers.lower().startswith(("http://", "https://")):
        from pathrank.client.http_pools import AsyncPool, BlockingPool
        from pathrank.client.http_transport import HttpTransport, parse_api_url, resolve_token

        url = parse_api_url(servers)
        pool = AsyncPool(url) if is_async else BlockingPool(url)
        return HttpTransport(url, resolve_token(token, settings), pool=pool, waiter=waiter)

    from pathrank.client.kafka_transport import KafkaTransport

    if token is not None:
        raise PathrankError("a token needs the API's address, which starts with http:// or https://")
    return KafkaTransport(settings if servers is None else _override_servers(settings, servers), waiter)


def _override_servers(settings: Settings, servers: str) -> Settings:
    """Return a copy of `settings` with `kafka.servers` replaced. Raises PathrankError if `servers` is malformed."""
    try:
        kafka_settings = KafkaSettings.model_validate(dict(settings.kafka) | {"servers": servers})
    except ValidationError:
        raise PathrankError(
            f"servers must be an http:// or https:// URL, or host:port, separated by commas, "
            f"not {format_excerpt(servers)}"
        ) from None
    return settings.model_copy(update={"kafka": kafka_settings})
