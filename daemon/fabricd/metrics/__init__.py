"""Serves Prometheus metrics from the event loop, with limits that keep a port scanner from costing much.

`families` defines the metrics.
"""

import asyncio
import contextlib
import importlib
import socket
import time
from collections.abc import Callable
from typing import Final

from fabric_core.config import HostPort
from fabric_core.control import Body
from fabric_core.limits import KIB
from fabricd.clients import Clients
from fabricd.errors import StartupError
from fabricd.lending import Lending

MAX_SCRAPERS: Final = 32  # one more displaces the oldest
MAX_REQUEST: Final = 8 * KIB
TIMEOUT: Final = 10.0
REST: Final = 20  # a page is cached for this many times as long as it took to make
TEXT: Final = "text/plain; version=0.0.4; charset=utf-8"


def listen(host_port: HostPort) -> socket.socket:
    """Raises `StartupError`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(*host_port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise StartupError(f"cannot serve metrics on {host_port}: {cause}. Set another `metrics`") from None


class Exporter:
    def __init__(
        self, host_port: HostPort, describe: Callable[[], Body], clients: Clients, lending: Lending
    ) -> None:
        self._describe = describe
        self._clients = clients
        self._lending = lending
        self._listener = listen(host_port)
        self._scrapers: list[asyncio.StreamWriter] = []
        self._page = b""
        self._fresh_until = 0.0

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._answer, sock=self._listener, limit=MAX_REQUEST)

    def stop(self) -> None:
        self._server.close()
        for writer in self._scrapers:
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._scrapers.append(writer)
        if len(self._scrapers) > MAX_SCRAPERS:
            self._scrapers.pop(0).transport.abort()
        # RuntimeError is how the loop refuses to write to a connection that was aborted.
        gone = OSError, EOFError, RuntimeError, asyncio.LimitOverrunError, asyncio.CancelledError
        try:
            with contextlib.suppress(*gone):
                async with asyncio.timeout(TIMEOUT):
                    response = await self._respond(await reader.readuntil(b"\r\n\r\n"))
                    writer.write(response)
                    writer.close()
                    await writer.wait_closed()
        finally:
            writer.transport.abort()
            self._scrapers = [other for other in self._scrapers if other is not writer]

    async def _respond(self, request: bytes) -> bytes:
        method, target, *_ = *request.split(b" ", 2), b""
        if method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed", b"Use GET.\n"
        elif target.partition(b"?")[0] not in (b"/metrics", b"/"):
            status, body = "404 Not Found", b"The metrics are at /metrics.\n"
        else:
            status, body = "200 OK", await self._metrics()
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: {TEXT}\r\nContent-Length: {len(body)}\r\nConnection: close"
        )
        return head.encode() + b"\r\n\r\n" + (b"" if method == b"HEAD" else body)

    async def _metrics(self) -> bytes:
        if not self._page:  # a slow import, which no message should wait for
            await asyncio.to_thread(importlib.import_module, "fabricd.metrics.families")
        from fabricd.metrics.families import render

        if time.monotonic() >= self._fresh_until:
            await self._lending.catch_up()
        if (began := time.monotonic()) >= self._fresh_until:
            self._page = render(self._describe(), self._clients)
            self._fresh_until = began + REST * (time.monotonic() - began)
        return self._page
