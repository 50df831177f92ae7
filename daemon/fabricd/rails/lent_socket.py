"""The daemon's duplicates of the sockets that clients read and write. It only watches them, and ends them.

A call on a TCP socket waits for the socket's lock, which a client holds while its own call waits for a page,
as of a file on a server that is down. A `close` waits for as long as the client has asked it to linger. So
the event loop makes no call on a lent socket: each user's are left to a thread of their own.
"""

import asyncio
import signal
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

from fabric_core.limits import MILLISECOND
from fabric_core.node.direct_links import Flow
from fabricd.errors import die
from fabricd.syscalls import inspect_sockets

TCP_INFO: Final = struct.Struct("=16xI4xI40xI48xQQ8xI80xI")
LATE_AFTER: Final = 15 * MILLISECOND  # without an ack, on top of four round trips
STALLED_AFTER: Final = 120 * MILLISECOND


class _Info(NamedTuple):
    segment: int
    unacknowledged: int  # segments
    round_trip: int
    acknowledged: int  # bytes, ever
    received: int
    unsent: int
    window: int  # the peer's


class LentSocket:
    """What was last seen of one socket, whose descriptor it takes over."""

    def __init__(self, sock: socket.socket, keys: tuple[bytes, bytes] | None) -> None:
        self.fd = sock.detach()
        self.keys = keys  # until the client has them
        self.traffic = 0, 0  # the bytes that it has sent and received
        self.flow = Flow.BUSY
        self._acknowledged = -1
        self._moved_at = 0
        self._late = False

    def update(self, now: int, tcp_info: bytes) -> None:
        info = _Info(*TCP_INFO.unpack(tcp_info))
        self.traffic = info.acknowledged, info.received
        self.flow = self._judge(now, info)

    def _judge(self, now: int, info: _Info) -> Flow:
        """A window that the peer has closed is no stall: its program is only not reading."""
        waits = info.unacknowledged or (info.unsent and info.window >= info.segment)
        if not waits or info.acknowledged != self._acknowledged:
            self._acknowledged = info.acknowledged if waits else -1
            self._moved_at, self._late = now, False
            return Flow.BUSY if waits or info.unsent else Flow.QUIET
        silence = now - self._moved_at - 4 * info.round_trip
        if silence >= STALLED_AFTER:
            return Flow.STALLED
        if silence < LATE_AFTER or self._late:
            return Flow.BUSY
        self._late = True
        return Flow.LATE


class Watcher:
    """Reads and closes one user's sockets on a thread, in rounds. Raises `RuntimeError` if it gets none."""

    def __init__(self) -> None:
        self.sockets: dict[LentSocket, Callable[[Flow], None]] = {}  # each with whom to tell of its flow
        self._to_read: set[LentSocket] = set()
        self._to_close: dict[LentSocket, Callable[[], None]] = {}
        self._next_round: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._began = 0.0  # the round under way
        self._thread = ThreadPoolExecutor(1, "lent sockets")
        self._thread.submit(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals())

    def is_quiet(self, lent: LentSocket) -> bool:
        """Whether it was so after the last call for it. It is then read again."""
        quiet, lent.flow = lent.flow is Flow.QUIET, Flow.BUSY
        self._to_read.add(lent)
        self._plan_round()
        return quiet

    def close(self, lent: LentSocket, then: Callable[[], None]) -> None:
        """Read it a last time, and reset its connection."""
        self._to_close[lent] = then
        self._plan_round()

    async def catch_up(self, patience: float) -> None:
        """Read every socket, and finish closing. Gives up once a client has held the thread for so long."""
        if not self._turn.locked() or time.monotonic() < self._began + patience:
            self._to_read.update(self.sockets)
            await asyncio.wait([self._plan_round()], timeout=patience)

    def stop(self) -> None:
        """Call this once it has no sockets."""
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
            except (
                Exception
            ) as error:  # a socket may be closed already, or the node half-way through a change
                die(error)

    async def _visit(self, closing: list[LentSocket], staying: list[LentSocket]) -> None:
        fds = [lent.fd for lent in closing + staying]
        loop = asyncio.get_running_loop()
        found = await loop.run_in_executor(self._thread, inspect_sockets, fds, len(closing), TCP_INFO.size)
        for lent, reading in zip(closing + staying, found, strict=True):
            lent.update(*reading)
        for lent in closing:
            del self.sockets[lent]
            self._to_close.pop(lent)()
        for lent in staying:
            if lent not in self._to_close:
                self.sockets[lent](lent.flow)
