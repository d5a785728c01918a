"""Gives `Client` and `AsyncClient` one blocking interface, so that a test can run on both."""

import asyncio
from contextlib import closing, contextmanager

from pathrank import AsyncClient, Client

CLIENT_CLASSES = [Client, AsyncClient]


class _BlockingAdapter:
    def __init__(self, client, runner):
        self._client = client
        self._runner = runner

    def __getattr__(self, name):
        return lambda *arguments, **options: self._runner.run(getattr(self._client, name)(*arguments, **options))


@contextmanager
def open_client(client_class, *arguments, **options):
    """Yield a client of `client_class` whose methods block, and close it afterwards."""
    with asyncio.Runner() as runner:
        client = client_class(*arguments, **options)
        with closing(_BlockingAdapter(client, runner) if client_class is AsyncClient else client) as blocking_client:
            yield blocking_client
