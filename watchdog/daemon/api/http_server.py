"""An HTTP server that limits the number of connections, and how long each may stay idle.

aiohttp limits neither, so idle clients could use up the file descriptors that the daemon needs for ranks.
"""

import asyncio
import logging
import resource
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.tasks import spawn
from watchdog.daemon.net.http_sockets import http_sockets

log = logging.getLogger(__name__)
MAX_CONNECTIONS = 128
FIRST_REQUEST_S = 10.0  # To send the first request. A real client sends it as soon as it connects.
NEXT_REQUEST_S = 75.0  # To read an answer and send the next request. Prometheus scrapes every minute by default.
_MIN_CONNECTIONS, _FILES_PER_CONNECTION = 8, 8  # HTTP may use an eighth of the limit on open files.
_BACKLOG = 1024
_ACCEPT_RETRY_S = 0.2  # After accept() fails. The client is still queued, so retrying at once would spin.


def _is_server_error(record: logging.LogRecord) -> bool:
    """Return False for aiohttp's traceback about a client that sent an invalid request or disconnected."""
    return not (record.exc_info and isinstance(record.exc_info[1], (HttpProcessingError, ConnectionError)))


log.addFilter(_is_server_error)


class HttpServer:
    """Accepts connections for an aiohttp application, and closes idle ones."""

    def __init__(self, app: web.Application) -> None:
        app.middlewares.append(self._handle_request)
        # Handlers wait for their turns. If those of clients that have gone went on, nothing would limit their number.
        self._runner = web.AppRunner(app, access_log=None, logger=log, shutdown_timeout=0.5, handler_cancellation=True)
        self._listeners: list[socket.socket] = []
        self._accepting: list[asyncio.Task[None]] = []
        # Each connection's closing timer, the longest idle first. It is None while a request is being handled.
        self._open: dict[asyncio.Transport, asyncio.TimerHandle | None] = {}

    async def start(self, address: Address) -> Address:
        """Listen, and return the address with the port that was bound. Raises ConfigError."""
        await self._runner.setup()
        self._listeners = http_sockets(address, _BACKLOG)
        self._accepting = [spawn(self._accept(listener)) for listener in self._listeners]
        return address[0], self._listeners[0].getsockname()[1]

    async def close(self) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        for listener in self._listeners:
            listener.close()
        await self._runner.cleanup()

    async def _accept(self, listener: socket.socket) -> None:
        """Accept connections one at a time. asyncio's own server accepts a hundred at once, and logs every failure."""
        loop, protocol, failing = asyncio.get_running_loop(), self._runner.server, False
        assert protocol is not None
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                transport, _ = await loop.connect_accepted_socket(protocol, client)
            except OSError as error:
                if not failing:
                    log.error("cannot accept an HTTP client: %s; raise the daemon's limit on open files", error)
                failing = True
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            failing = False
            if transport not in self._open:
                self._make_room()
                self._close_after(transport, FIRST_REQUEST_S)

    def _make_room(self) -> None:
        """Close the longest idle connections until a new one fits. The new one may be a health check or a scrape."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = max(_MIN_CONNECTIONS, min(MAX_CONNECTIONS, files // _FILES_PER_CONNECTION))
        for transport in list(self._open):
            if transport.is_closing() and not transport.get_write_buffer_size():
                self._drop(transport)
        while len(self._open) >= limit:
            idle = (transport for transport, timer in self._open.items() if timer is not None)
            self._drop(next(idle, None) or next(iter(self._open)))

    def _close_after(self, transport: asyncio.Transport, seconds: float | None) -> None:
        """Restart a connection's closing timer, or stop it if `seconds` is None."""
        if (timer := self._open.pop(transport, None)) is not None:
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._open[transport] = None if seconds is None else loop.call_later(seconds, self._drop, transport)

    def _drop(self, transport: asyncio.Transport) -> None:
        if (timer := self._open.pop(transport)) is not None:
            timer.cancel()
        if not transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()

    @web.middleware
    async def _handle_request(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Run a request's handler with the connection's timer stopped, so that a slow answer is not cut off."""
        if (transport := request.transport) is None:
            raise web.HTTPServiceUnavailable  # The client has disconnected.
        self._close_after(transport, None)
        try:
            return await handler(request)
        finally:
            if transport in self._open:
                self._close_after(transport, NEXT_REQUEST_S)
