"""The daemon's duplicate of a socket that a client reads and writes. It only watches it, and ends it."""

import contextlib
import socket
import struct
from typing import Final, NamedTuple

from fabric_core.limits import MILLISECOND
from fabric_core.node.direct_links import Flow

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
    def __init__(self, sock: socket.socket, keys: tuple[bytes, bytes] | None) -> None:
        self.socket = sock
        self.keys = keys  # until the client has them
        self._acknowledged = -1
        self._moved_at = 0
        self._late = False

    def _info(self) -> _Info:
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
        return _Info(*TCP_INFO.unpack(info.ljust(TCP_INFO.size, b"\0")))  # an old kernel gives less

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has sent and received."""
        info = self._info()
        return info.acknowledged, info.received

    def flow(self, now: int) -> Flow:
        """A window that the peer has closed is no stall: its program is only not reading."""
        info = self._info()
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

    def close(self) -> None:
        """What is unsent goes by the trunk, so the kernel must not linger, whatever the client has set."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with contextlib.suppress(OSError):  # the peer has reset it
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
