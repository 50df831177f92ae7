# compile: cython
"""A reliable, ordered link over a wire, and the table of all the links on one wire."""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import DATAGRAM_TRAILER
from fabric_core.datagram.buffers import Buffer
from fabric_core.datagram.constants import (
    CLOSE,
    ECHO,
    FIRST_WINDOW,
    GRANULARITY,
    MAX_REASON,
    PREFIX,
    PROBE,
    RESET,
    SPAN,
    STREAM,
    STREAM_HEADER,
)
from fabric_core.datagram.flight import Flight
from fabric_core.datagram.packet import Header, printable, put_prefix, reverse
from fabric_core.datagram.path import Path
from fabric_core.datagram.receive_stream import ReceiveStream
from fabric_core.datagram.sealing import Sealing
from fabric_core.datagram.send_stream import SendStream
from fabric_core.datagram.wire import Destination, Wire
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MILLISECOND, NEVER
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate, borrow
from fabric_core.trunk.link import Link
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import PING

SPARE_BACKLOG: Final = 64 * KIB  # once the backlog exceeds the window by this much, the link is blocked
MAX_DATAGRAM: Final = 64 * KIB
RESERVE: Final = 16  # buffers that new data leaves for resends; resends leave half of them for acks
# How long an encrypted link waits, on top of four round trips, for a peer that is reported gone.
GONE_WAIT: Final = 250 * MILLISECOND


class LinkTable:
    """The links of one wire, by the token that their peers send, and their timers."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.links: dict[int, DatagramLink] = {}
        self.opened: Memory = allocate(MAX_DATAGRAM)  # where a datagram is decrypted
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
    """Cuts the stream of frames into datagrams. Lost bytes are sent again under a new number.

    A NIC may be reading a datagram once it is posted, so the datagram never changes: a resend is a copy.
    """

    def __init__(
        self,
        table: LinkTable,
        destination: Destination,
        token: int,
        rail: str,
        index: int,
        priority: int,
        session: Session | None,
    ) -> None:
        super().__init__(rail, table.wire.kind, index, priority)
        self.destination = destination
        self.token = token  # in the datagrams that this end sends
        self.armed = False
        self.resent = 0  # datagrams
        size = table.wire.pool.size
        self.path = Path(min(destination.floor, size), min(destination.ceiling, size))
        self.encrypted = session is not None
        self._sealing: Sealing | None = None if session is None else Sealing(session)
        self._plain: Memory = table.wire.pool.shadow() if self.encrypted else table.wire.pool.memory
        self._trailer: int = DATAGRAM_TRAILER if self.encrypted else 0
        self._overhead: int = STREAM_HEADER + self._trailer
        self.flight = Flight(table.wire.pool, self.path, self._overhead)
        self._table = table
        self._wire: Wire = table.wire
        self._receiving = ReceiveStream(FrameReader(self))
        self._sending = SendStream()
        self._incoming = Header()
        self._outgoing = Header()
        self._outgoing.intake = table.wire.intake
        self._intake = FIRST_WINDOW  # the bytes in flight that the peer can take
        self._starved = False  # the last flush found too few free buffers in the pool
        self._peer_knows = False  # the peer is gone or has closed the link, so it needs no CLOSE
        self._gone_reason = ""  # why the peer is reported gone, by a message that anyone could forge
        self._gone_at = NEVER
        table.links[reverse(token)] = self

    # The trunk's side.

    def write(self, frame: Frame) -> None:
        self._sending.add(frame)
        self.blocked = self._is_full()

    def flush(self) -> None:
        port = self.port
        if port is None:
            return
        now = self._wire.time()
        self._starved = False
        if self._resend(now):
            self._send_backlog(now)
        deferred = now >= self._receiving.ack_at and not self._receiving.is_urgent() and port.defer_ack()
        if deferred:
            self.written = True  # so that the trunk's next flush comes back here
        elif now >= self._receiving.ack_at:
            self._send_ack(now)
        self._wire.push()
        ack_at = NEVER if deferred else self._receiving.ack_at
        self._table.arm(self, now + GRANULARITY if self._starved else min(self.flight.deadline(), ack_at))
        if self.blocked and not self._is_full():
            self.blocked = False
            self.request_flush()

    def recall(self) -> None:
        self._sending.detach()

    def close(self) -> None:
        del self._table.links[reverse(self.token)]
        self.flight.clear()
        self._sending.clear()
        if not self._peer_knows:
            self.send_close()
            self._wire.push()

    # The hub's side.

    def receive(self, kind: int, data: Memory, start: int, length: int) -> None:
        """Take a datagram that bears this link's token."""
        if self._sealing is not None:
            if kind == CLOSE and length == PREFIX:  # unsealed: a peer that lost the link has no keys
                self.reported_gone(RESET)
                return
            if not self._sealing.open(self._table.opened, data, start, length):
                return
            self._gone_at = NEVER
            data, start, length = self._table.opened, 0, length - DATAGRAM_TRAILER
        if kind == CLOSE:
            reason = printable(data.read(start + PREFIX, length - PREFIX))
            self._abandon(f"closed by the peer: {reason}" if reason else RESET)
            return
        if self.port is None:
            return
        if kind == STREAM:
            now = self._wire.time()
            try:
                self._receive_stream(data, start, length, now)
            except ProtocolError as error:
                self.fail(f"the peer broke the protocol: {error}")
            if self.port is None:
                return
            if not self.blocked and not self._has_to_send(now):
                self._wire.push()
                self._table.arm(self, min(self.flight.deadline(), self._receiving.ack_at))
                return
        elif kind == PROBE:
            self._send_control(ECHO, (length + self._trailer).to_bytes(8, "little"))
        elif length == PREFIX + 8:
            self.path.echoed(data.get(start + PREFIX))
        # The trunk flushes once after the whole batch, so one ack answers all of it, perhaps along with data.
        self.written = True
        self.request_flush()

    def reported_gone(self, reason: str) -> None:
        """Handle an unauthenticated report that the peer is gone.

        A plain link fails at once. An encrypted link sends a PING, and fails only if the peer stays silent.
        """
        if self._sealing is None:
            self._abandon(reason)
        elif self._gone_at == NEVER and self.port is not None:
            self._gone_reason = reason
            self._gone_at = self._wire.time() + GONE_WAIT + 4 * self.gauge.rtt
            self._table.arm(self, self._gone_at)
            self.signal(PING, self.port.time())
            self.request_flush()

    def send_close(self) -> None:
        self._send_control(CLOSE, self.failure.encode()[:MAX_REASON])

    def tick(self, now: int) -> None:
        if now >= self._gone_at:
            self.fail(self._gone_reason)
        self.flight.expire(now)
        self.flush()
        if not self.failure:
            self._table.arm(self, self._gone_at)

    def _abandon(self, reason: str) -> None:
        """Fail without sending CLOSE, because the peer is known to be gone."""
        self._peer_knows = True
        self.fail(reason)

    def _receive_stream(self, data: Memory, start: int, length: int, now: int) -> None:
        header = self._incoming
        header.decode(data, start, length)
        if header.largest > self.flight.newest or header.delivered > self._sending.offset:
            raise ProtocolError("an ack of what was never sent")
        self._intake = header.intake
        arrival = min(self._wire.arrival(), now)
        self.flight.acknowledge(header, arrival, now)
        if length > STREAM_HEADER:
            if self._receiving.would_forget(header.number):
                self._send_ack(now)
            self._receiving.accept(header, data, start + STREAM_HEADER, length - STREAM_HEADER, arrival)

    # Sending.

    def _has_to_send(self, now: int) -> bool:
        return self._sending.backlog > 0 or self.flight.lost.count > 0 or now >= self._receiving.ack_at

    def _is_full(self) -> bool:
        return self._sending.backlog >= self.flight.window.size + SPARE_BACKLOG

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
        """Send the lost bytes again. Returns whether all of them have been sent."""
        pool = self._wire.pool
        while self.flight.lost.count:
            old: Buffer = self.flight.lost.peek()
            done = max(old.resent, self.flight.delivered - old.offset)
            rest = old.length - self._overhead - done
            if rest <= 0:
                pool.acknowledge(self.flight.lost.pop())
                continue
            count = min(rest, self.path.mtu - self._overhead)
            buffer = self._take(0 if count == rest else RESERVE // 2) if self._has_room() else None
            if buffer is None:
                return False
            self._plain.copy(
                buffer.start + STREAM_HEADER, self._plain, old.start + STREAM_HEADER + done, count
            )
            old.resent = done + count
            self.resent += 1
            self._launch(buffer, old.offset + done, count, now)
        return True

    def _send_backlog(self, now: int) -> None:
        sending = self._sending
        if sending.backlog > self.path.mtu - self._overhead:
            self._probe(now)
        while sending.backlog and self._has_room():
            offset = sending.offset
            count = min(sending.backlog, self.path.mtu - self._overhead)
            if offset + count > self.flight.delivered + SPAN:
                return
            # Leave as many buffers free as this link holds, so that links to dead peers cannot use up the
            # pool.
            buffer = self._take(RESERVE + self.flight.buffers())
            if buffer is None:
                return
            sending.read(self._plain, buffer.start + STREAM_HEADER, count)
            self._launch(buffer, offset, count, now)

    def _launch(self, buffer: Buffer, offset: int, count: int, now: int) -> None:
        buffer.offset = offset
        buffer.resent = 0
        buffer.length = self._overhead + count
        self.flight.add(buffer, now)
        self._stamp(buffer, buffer.number, offset, now)
        self._wire.send(self.destination, buffer)

    def _send_ack(self, now: int) -> None:
        buffer = self._take(0)
        if buffer is not None:
            buffer.length = self._overhead
            self._stamp(buffer, 0, 0, now)
            self._wire.send_once(self.destination, buffer)

    def _stamp(self, buffer: Buffer, number: int, offset: int, now: int) -> None:
        header = self._outgoing
        header.number = number
        header.offset = offset
        self._receiving.report(header, now)
        header.encode(self._plain, buffer.start, self.token)
        if self._sealing is not None:
            self._sealing.seal(self._wire.pool.memory, self._plain, buffer.start, buffer.length)

    def _probe(self, now: int) -> None:
        size = self.path.next_probe(self.flight.newest, now)
        if size:
            self._send_control(PROBE, bytes(size - PREFIX - self._trailer))

    def _send_control(self, kind: int, body: bytes) -> None:
        """Send a datagram that is not part of the stream. With no buffer free, it is lost like any other."""
        buffer = self._wire.pool.take()
        if buffer is None:
            return
        buffer.length = PREFIX + len(body) + self._trailer
        put_prefix(self._plain, buffer.start, kind, self.token)
        self._plain.copy(buffer.start + PREFIX, borrow(body), 0, len(body))
        if self._sealing is not None:
            self._sealing.seal(self._wire.pool.memory, self._plain, buffer.start, buffer.length)
        self._wire.send_once(self.destination, buffer)
