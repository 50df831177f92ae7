# compile: cython
"""A reliable, ordered link over a wire, and the table of all the links on one wire."""

from __future__ import annotations

from typing import Final

from fabric_core.datagram.buffers import Buffer
from fabric_core.datagram.constants import (
    CLOSE,
    ECHO,
    FIRST_WINDOW,
    GRANULARITY,
    MAX_REASON,
    PREFIX,
    PROBE,
    SPAN,
    STREAM,
    STREAM_HEADER,
)
from fabric_core.datagram.flight import Flight
from fabric_core.datagram.inbox import Inbox
from fabric_core.datagram.outbox import Outbox
from fabric_core.datagram.packet import Header, printable, reverse
from fabric_core.datagram.path import Path
from fabric_core.datagram.wire import Route, Wire
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, NEVER
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.trunk.link import Link
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame

SPARE_BACKLOG: Final = 64 * KIB  # beyond a whole window, before the link takes no more frames
RESERVE: Final = 16  # buffers that new data leaves to resends; these leave half of them to acks


class LinkTable:
    """The links of one wire, by the token that their peers send, and their timers."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.links: dict[int, DatagramLink] = {}
        self._armed: Fifo[DatagramLink] = Fifo()
        self._due = NEVER

    def arm(self, link: DatagramLink, deadline: int) -> None:
        if deadline == NEVER:
            return
        if not link.armed:
            link.armed = True
            self._armed.push(link)
        if deadline < self._due:
            self._due = deadline
            self.wire.wake_by(deadline)

    def tick(self, now: int) -> None:
        self._due = NEVER
        for _ in range(self._armed.count):
            link: DatagramLink = self._armed.pop()
            link.armed = False
            link.tick(now)


class DatagramLink(Link):
    """Cuts the stream of frames into datagrams. What is lost goes again under a new number.

    A datagram is never changed once posted, since a NIC may be reading it: a resend is a copy.
    """

    def __init__(
        self, table: LinkTable, route: Route, token: int, rail: str, index: int, priority: int
    ) -> None:
        super().__init__(rail, table.wire.kind, index, priority)
        self.route = route
        self.token = token  # in what we send
        self.armed = False
        self.resent = 0  # datagrams
        size = table.wire.pool.size
        self.path = Path(min(route.floor, size), min(route.ceiling, size))
        self.flight = Flight(table.wire.pool, self.path)
        self._table = table
        self._wire: Wire = table.wire
        self._inbox = Inbox(FrameReader(self))
        self._outbox = Outbox()
        self._incoming = Header()
        self._outgoing = Header()
        self._outgoing.intake = table.wire.intake
        self._intake = FIRST_WINDOW  # the peer's
        self._starved = False  # of buffers, by other links
        self._peer_knows = False  # that the link is closed
        table.links[reverse(token)] = self

    # The trunk's side.

    def write(self, frame: Frame) -> None:
        self._outbox.add(frame)
        self.blocked = self._is_full()

    def flush(self) -> None:
        if self.port is None:
            return
        now = self._wire.time()
        self._starved = False
        if self._resend(now):
            self._send_backlog(now)
        if now >= self._inbox.ack_at:
            self._send_ack(now)
        self._wire.push()
        self._table.arm(
            self, now + GRANULARITY if self._starved else min(self.flight.deadline(), self._inbox.ack_at)
        )
        if self.blocked and not self._is_full():
            self.blocked = False
            self.request_flush()

    def recall(self) -> None:
        self._outbox.detach()

    def close(self) -> None:
        del self._table.links[reverse(self.token)]
        self.flight.clear()
        self._outbox.clear()
        if not self._peer_knows:
            self.send_close()
            self._wire.push()

    # The hub's side.

    def receive(self, kind: int, data: Memory, start: int, length: int) -> None:
        """Take a datagram that bears this link's token."""
        if kind == CLOSE:
            reason = printable(data.read(start + PREFIX, length - PREFIX))
            self.abandon(
                f"closed by the peer: {reason}" if reason else "the peer has closed it, or restarted"
            )
            return
        if self.port is None:
            return
        if kind == STREAM:
            now = self._wire.time()
            try:
                self._receive_stream(data, start, length, now)
            except ProtocolError as error:
                self.fail(f"the peer broke the protocol: {error}")
                return
            if self.port is not None and not self.blocked and not self._has_to_send(now):
                self._wire.push()
                self._table.arm(self, min(self.flight.deadline(), self._inbox.ack_at))
                return
        elif kind == PROBE:
            self._wire.send_plain(self.route, ECHO, self.token, length.to_bytes(8, "little"))
        elif length == PREFIX + 8:
            self.path.echoed(data.get(start + PREFIX))
        # The trunk flushes once, after the whole batch, so one ack answers it all and may ride on a frame.
        self.written = True
        self.request_flush()

    def abandon(self, reason: str) -> None:
        """Fail, with no word to a peer that is known to be gone."""
        self._peer_knows = True
        self.fail(reason)

    def send_close(self) -> None:
        self._wire.send_plain(self.route, CLOSE, self.token, self.failure.encode()[:MAX_REASON])

    def tick(self, now: int) -> None:
        self.flight.expire(now)
        self.flush()

    def _receive_stream(self, data: Memory, start: int, length: int, now: int) -> None:
        header = self._incoming
        header.decode(data, start, length)
        if header.largest > self.flight.newest or header.delivered > self._outbox.offset:
            raise ProtocolError("an ack of what was never sent")
        self._intake = header.intake
        arrival = min(self._wire.arrival(), now)
        self.flight.acknowledge(header, arrival, now)
        if length > STREAM_HEADER:
            if self._inbox.would_forget(header.number):
                self._send_ack(now)
            self._inbox.accept(header, data, start + STREAM_HEADER, length - STREAM_HEADER, arrival)

    # Sending.

    def _has_to_send(self, now: int) -> bool:
        return self._outbox.backlog > 0 or self.flight.lost.count > 0 or now >= self._inbox.ack_at

    def _is_full(self) -> bool:
        return self._outbox.backlog >= self.flight.window.size + SPARE_BACKLOG

    def _has_room(self) -> bool:
        flight = self.flight
        if flight.bytes < flight.window.size:
            return flight.bytes <= self._intake or flight.forced > 0
        flight.window.filled = True
        return flight.forced > 0

    def _take(self, leaving: int) -> Buffer | None:
        if self._wire.pool.free > leaving:
            return self._wire.pool.take()
        self._starved = True
        return None

    def _resend(self, now: int) -> bool:
        """Returns whether nothing lost is left to send."""
        pool = self._wire.pool
        while self.flight.lost.count:
            old: Buffer = self.flight.lost.peek()
            done = max(old.resent, self.flight.delivered - old.offset)
            rest = old.length - STREAM_HEADER - done
            if rest <= 0:
                pool.acknowledge(self.flight.lost.pop())
                continue
            count = min(rest, self.path.mtu - STREAM_HEADER)
            buffer = self._take(0 if count == rest else RESERVE // 2) if self._has_room() else None
            if buffer is None:
                return False
            pool.memory.copy(
                buffer.start + STREAM_HEADER, pool.memory, old.start + STREAM_HEADER + done, count
            )
            old.resent = done + count
            self.resent += 1
            self._launch(buffer, old.offset + done, count, now)
        return True

    def _send_backlog(self, now: int) -> None:
        outbox = self._outbox
        if outbox.backlog > self.path.mtu - STREAM_HEADER:
            self._probe(now)
        while outbox.backlog and self._has_room():
            offset = outbox.offset
            count = min(outbox.backlog, self.path.mtu - STREAM_HEADER)
            if offset + count > self.flight.delivered + SPAN:
                return
            # No link takes more than it leaves, so those to dead peers cannot use the pool up.
            buffer = self._take(RESERVE + self.flight.buffers())
            if buffer is None:
                return
            outbox.read(self._wire.pool.memory, buffer.start + STREAM_HEADER, count)
            self._launch(buffer, offset, count, now)

    def _launch(self, buffer: Buffer, offset: int, count: int, now: int) -> None:
        buffer.offset = offset
        buffer.resent = 0
        buffer.length = STREAM_HEADER + count
        self.flight.add(buffer, now)
        self._stamp(buffer, buffer.number, offset, now)
        self._wire.send(self.route, buffer)

    def _send_ack(self, now: int) -> None:
        buffer = self._take(0)
        if buffer is not None:
            buffer.length = STREAM_HEADER
            self._stamp(buffer, 0, 0, now)
            self._wire.send_once(self.route, buffer)

    def _stamp(self, buffer: Buffer, number: int, offset: int, now: int) -> None:
        header = self._outgoing
        header.number = number
        header.offset = offset
        self._inbox.report(header, now)
        header.encode(self._wire.pool.memory, buffer.start, self.token)

    def _probe(self, now: int) -> None:
        size = self.path.next_probe(self.flight.newest, now)
        if size:
            self._wire.send_plain(self.route, PROBE, self.token, bytes(size - PREFIX))
