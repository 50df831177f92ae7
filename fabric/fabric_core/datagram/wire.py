# compile: cython
"""What the datagram layer asks of a UDP socket, a UD queue pair or a simulated NIC."""

from __future__ import annotations

from fabric_core.datagram.buffers import Buffer, Pool
from fabric_core.datagram.constants import PREFIX
from fabric_core.datagram.packet import put_prefix
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import borrow


class Destination:
    """The address of one remote wire. Each subclass adds its own form of address.

    Datagrams of `floor` bytes (at least 256) are assumed to fit the path. Sizes up to `ceiling` are probed.
    """

    def __init__(self, label: str, floor: int, ceiling: int) -> None:
        self.label = label  # the address, for people
        self.floor = floor
        self.ceiling = ceiling


class Wire:
    """Sends datagrams, and may lose, repeat, delay or reorder them.

    A subclass implements the first group of methods below, and drives a `Hub`: it calls `hub.receive` for
    each datagram that arrives, and `hub.tick` when asked to. `pool` should hold at least 64 buffers. `intake`
    is how many bytes can arrive in a burst without being dropped; no peer keeps more than that in flight.
    """

    def __init__(self, kind: str, pool: Pool, inline_limit: int, intake: int) -> None:
        self.kind = kind
        self.pool = pool
        self.inline_limit = inline_limit
        self.intake = intake
        self._inlined: Fifo[Buffer] = Fifo()
        self._unflushed = False

    # What a subclass implements.

    def time(self) -> int:
        """Return the time, in microseconds."""
        raise NotImplementedError

    def wake_by(self, deadline: int) -> None:
        """Call `hub.tick` once, at or after the earliest deadline given since the last tick."""
        raise NotImplementedError

    def origin(self) -> Destination | None:
        """The sender of the datagram that is now in `hub.receive`. Called only for hellos and strays."""
        raise NotImplementedError

    def post(self, destination: Destination, buffer: Buffer, inline: bool) -> None:
        """Queue a datagram. The wire cannot refuse it, but never has more datagrams than the pool has
        buffers.

        An inline buffer must have been read or dropped when `flush` next returns. Any other buffer may be
        read until the wire calls `pool.complete(buffer.index)`, which it must do once, even for a datagram
        that it drops.
        """
        raise NotImplementedError

    def flush(self) -> None:
        """Hand what was posted to the network. Neither this nor `post` may call `hub.receive`."""
        raise NotImplementedError

    def arrival(self) -> int:
        """When the datagram that is now in `hub.receive` reached this host. Override it if the wire knows."""
        return self.time()

    # What links and handshakes call.

    def send(self, destination: Destination, buffer: Buffer) -> None:
        inline = buffer.length <= self.inline_limit
        buffer.posted = True
        if inline:
            self._inlined.push(buffer)
        self._unflushed = True
        self.post(destination, buffer, inline)

    def send_once(self, destination: Destination, buffer: Buffer) -> None:
        """Send a datagram that is never acknowledged or sent again."""
        self.send(destination, buffer)
        self.pool.acknowledge(buffer)

    def send_plain(self, destination: Destination, kind: int, token: int, body: bytes) -> None:
        """Send a datagram that is not part of a stream. With no buffer free, it is lost like any other."""
        buffer = self.pool.take()
        if buffer is not None:
            buffer.length = PREFIX + len(body)
            put_prefix(self.pool.memory, buffer.start, kind, token)
            self.pool.memory.copy(buffer.start + PREFIX, borrow(body), 0, len(body))
            self.send_once(destination, buffer)

    def push(self) -> None:
        """End a batch of sends."""
        if self._unflushed:
            self._unflushed = False
            self.flush()
            while self._inlined.count:
                buffer: Buffer = self._inlined.pop()
                self.pool.complete(buffer.index)
