"""Accepts the API's TCP connections."""

import asyncio
import logging
import socket
from collections.abc import Callable

from pathrank.settings import ApiSettings
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_ERROR_PAUSE_SECONDS = 1


class Listener:
    """Accepts all pending connections in each iteration of the event loop.

    uvloop's own server accepts one per iteration. Under overload, the requests of new connections would then wait in
    the kernel's backlog, where their delay cannot be measured and they cannot be shed.
    """

    def __init__(self, settings: ApiSettings, protocol_factory: Callable[[], asyncio.Protocol]) -> None:
        """Start to listen at `url`. Raises PathrankError if the address cannot be bound."""
        host = settings.host
        is_ipv6 = ":" in host
        try:
            self._socket = socket.create_server(
                (host, settings.port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET, backlog=_BACKLOG
            )
        except OSError as error:
            reason = f"cannot listen on {host}:{settings.port} (api.host, api.port): {error.strerror}"
            raise PathrankError(reason) from None
        self._socket.setblocking(False)
        url_host = f"[{host}]" if is_ipv6 else host
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}"
        self._protocol_factory = protocol_factory
        self._loop = asyncio.get_running_loop()
        # The event loop keeps only a weak reference to a task.
        self._setup_tasks: set[asyncio.Task[object]] = set()
        self._resume_handle = self._loop.call_soon(self._resume_accepting)

    def close(self) -> None:
        """Stop listening. The accepted connections stay open."""
        self._resume_handle.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _resume_accepting(self) -> None:
        self._loop.add_reader(self._socket, self._accept_connections)

    def _accept_connections(self) -> None:
        try:
            for _ in range(_BACKLOG):
                connection, _address = self._socket.accept()
                task = asyncio.create_task(self._loop.connect_accepted_socket(self._protocol_factory, connection))
                self._setup_tasks.add(task)
                task.add_done_callback(self._setup_tasks.discard)
        except BlockingIOError, ConnectionAbortedError:
            pass
        except OSError as error:
            # The socket stays readable while the process has no free file descriptor.
            logger.error("cannot accept connections; retrying in %d s: %s", _ERROR_PAUSE_SECONDS, error)
            self._loop.remove_reader(self._socket)
            self._resume_handle = self._loop.call_later(_ERROR_PAUSE_SECONDS, self._resume_accepting)
