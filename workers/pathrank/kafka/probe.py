"""Diagnoses a failed connection to the brokers.

kafka-python reports a closed port, a TLS error and a failed login alike as a timeout. An aiokafka connection raises the
actual cause.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiokafka.conn import collect_hosts, create_conn


def diagnose_connection(timeout_seconds: float, bootstrap_servers: list[str], **options: Any) -> str | None:
    """Connect and authenticate to each server once, and return the distinct errors as one line.

    Returns None if any server accepts the connection. Blocks for up to `timeout_seconds`.
    """

    async def probe_server(host: str, port: int) -> str | None:
        try:
            async with asyncio.timeout(timeout_seconds):
                connection = await create_conn(host, port, **options)
                connection.close()
        except ConnectionRefusedError:
            return "connection refused"
        except TimeoutError:
            return "no response"
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    async def probe_all_servers() -> list[str | None]:
        servers = collect_hosts(bootstrap_servers, randomize=False)
        return await asyncio.gather(*(probe_server(host, port) for host, port, _ in servers))

    # The caller's thread may already be running an event loop.
    with ThreadPoolExecutor(max_workers=1) as executor:
        errors = executor.submit(asyncio.run, probe_all_servers()).result()
    if not all(errors):
        return None
    distinct_errors = dict.fromkeys(map(str, errors))
    return "; ".join(distinct_errors)
