"""The daemon's duplicates of the sockets that it has lent to clients. It only watches and closes them.

A call on a TCP socket waits for the socket's lock. A client holds that lock while its own call waits for a
page, for example of a file whose server is down. A `close` also blocks for as long as the client has asked it
to linger. So the event loop makes no call on a lent socket: each user's sockets get a thread of their own.
"""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from fabric_core.limits import MILLISECOND
from fabric_core.node.direct_links import Flow
from fabricd.errors import die
from fabricd.rails import tcp_info
from fabricd.syscalls import inspect_sockets

LATE_AFTER: Final = 15 * MILLISECOND  # without an ack, on top of four round trips
STALLED_AFTER: Final = 120 * MILLISECOND


class LentSocket:
    """The last known state of one socket. It takes over the socket's descriptor."""

    def __init__(self, sock: socket.socket, keys: tuple[bytes, bytes] | None) -> None:
        self.fd = sock.detach()
        self.keys = keys  # until the client has them
        self.traffic = 0, 0  # the bytes that it has sent and received
        self.flow = Flow.BUSY
        self._acknowledged = -1
        self._moved_at = 0
        self._late = False

    def update(self, now: int, reading: bytes) -> None:
        info = tcp_info.parse(reading)
        self.traffic = info.bytes_acked, info.bytes_received
        self.flow = self._judge(now, info)

    def _judge(self, now: int, info: tcp_info.TcpInfo) -> Flow:
        """Classify a reading. A closed window is no stall: the peer's program is just not reading."""
        waits = info.unacked or (info.notsent_bytes and info.snd_wnd >= info.snd_mss)
        if not waits or info.bytes_acked != self._acknowledged:
            self._acknowledged = info.bytes_acked if waits else -1
            self._moved_at, self._late = now, False
            return Flow.BUSY if waits or info.notsent_bytes else Flow.QUIET
        silence = now - self._moved_at - 4 * info.rtt
        if silence >= STALLED_AFTER:
            return Flow.STALLED
        if silence < LATE_AFTER or self._late:
            return Flow.BUSY
        self._late = True
        return Flow.LATE


class Watcher:
    """Inspects and closes one user's sockets on a thread, in rounds.

    The constructor raises `RuntimeError` if it cannot start the thread.
    """

    def __init__(self) -> None:
        self.sockets: dict[LentSocket, Callable[[Flow], None]] = {}  # each with the callback for its state
        self._to_read: set[LentSocket] = set()
        self._to_close: dict[LentSocket, Callable[[], None]] = {}
        self._next_round: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._began = 0.0  # when the present round began
        self._thread = ThreadPoolExecutor(1, "lent sockets")
        self._thread.submit(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals())

    def is_quiet(self, lent: LentSocket) -> bool:
        """Whether the socket was found quiet since the previous call. This also orders a new reading."""
        quiet, lent.flow = lent.flow is Flow.QUIET, Flow.BUSY
        self._to_read.add(lent)
        self._plan_round()
        return quiet

    def close(self, lent: LentSocket, then: Callable[[], None]) -> None:
        """Inspect a socket a last time, reset its connection, and call `then`."""
        self._to_close[lent] = then
        self._plan_round()

    async def catch_up(self, patience: float) -> None:
        """Inspect every socket and finish the closes. Gives up once the thread is blocked for `patience`."""
        if not self._turn.locked() or time.monotonic() < self._began + patience:
            self._to_read.update(self.sockets)
            await asyncio.wait([self._plan_round()], timeout=patience)

    def stop(self) -> None:
        """End the thread. Call this once the watcher has no sockets."""
        self._thread.shutdown(wait=False)

    def _plan_round(self) -> asyncio.Task[None]:
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._round())
        return self._next_round

    async def _round(self) -> None:
        async with self._turn:
            self._next_round, self._began = None, time.monotonic()
            closing = list(self._to_close)
            staying = list(self._to_read.intersection(self.sockets).difference(closing))
            self._to_read.clear()
            try:
                if closing or staying:
                    await self._visit(closing, staying)
            except Exception as error:
                # No error is expected, and none can be survived: a descriptor may be closed already, or a
                # callback may have left the node half-way through a change.
                die(error)

    async def _visit(self, closing: list[LentSocket], staying: list[LentSocket]) -> None:
        fds = [lent.fd for lent in closing + staying]
        loop = asyncio.get_running_loop()
        found = await loop.run_in_executor(
            self._thread, inspect_sockets, fds, len(closing), tcp_info.LAYOUT.size
        )
        for lent, reading in zip(closing + staying, found, strict=True):
            lent.update(*reading)
        for lent in closing:
            del self.sockets[lent]
            self._to_close.pop(lent)()
        for lent in staying:
            if lent not in self._to_close:
                self.sockets[lent](lent.flow)
