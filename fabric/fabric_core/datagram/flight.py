# compile: cython
"""The datagrams that a link has sent, until each is known to have arrived or to be lost."""

from __future__ import annotations

from typing import Final

from fabric_core.datagram.buffers import Buffer, Pool
from fabric_core.datagram.congestion import RoundTrip, Window
from fabric_core.datagram.constants import ACK_DELAY, GRANULARITY
from fabric_core.datagram.packet import Header
from fabric_core.datagram.path import Path
from fabric_core.limits import MILLISECOND, NEVER
from fabric_core.native.fifo import Fifo

FIRST_TOLERANCE: Final = 3  # later datagrams that may overtake one before it counts as lost
MAX_TOLERANCE: Final = 48
# The longest wait between resends, so that a repaired path is soon used.
MAX_BACK_OFF: Final = 100 * MILLISECOND
TIMEOUT_DATAGRAMS: Final = 2


class Flight:
    """Detects loss from acks and time-outs.

    It frees the buffers that have arrived, queues the others in `lost`, and informs the window and the path.
    """

    def __init__(self, pool: Pool, path: Path, overhead: int) -> None:
        self.rtt = RoundTrip()
        self.window = Window()
        self.newest = 0  # the last number used
        self.delivered = 0  # the peer has the stream up to here
        self.bytes = 0  # in flight
        self.lost: Fifo[Buffer] = Fifo()
        self.forced = 0  # datagrams that may exceed a full window, after a time-out
        self._pool = pool
        self._path = path
        self._overhead = overhead  # what a datagram holds besides its payload
        self._sent: Fifo[Buffer] = Fifo()
        self._overtaken: Fifo[Buffer] = Fifo()  # missing, though a later one has arrived
        self._largest = 0
        self._tolerance = FIRST_TOLERANCE
        self._last_lost = 0
        self._quiet_since = 0
        self._back_off = 1

    def buffers(self) -> int:
        return self._sent.count + self._overtaken.count + self.lost.count

    def add(self, buffer: Buffer, now: int) -> None:
        """Give a datagram the next number."""
        if not self.bytes:
            self._quiet_since = now
        if self.forced:
            self.forced -= 1
        self.newest += 1
        buffer.number = self.newest
        buffer.sent_at = now
        self.bytes += buffer.length
        self._sent.push(buffer)

    def acknowledge(self, ack: Header, arrival: int, now: int) -> None:
        if ack.largest <= self._largest and ack.delivered <= self.delivered and not self._overtaken.count:
            return
        self.delivered = max(self.delivered, ack.delivered)
        if self._last_lost and ack.reports(self._last_lost):  # it was only late: this path reorders
            self._last_lost = 0
            self._tolerance = min(2 * self._tolerance, MAX_TOLERANCE)
        if ack.largest > self._largest:
            self._largest = ack.largest
            self._quiet_since = now
            self._back_off = 1
        buffer: Buffer
        for _ in range(self._overtaken.count):
            buffer = self._overtaken.pop()
            self._judge(buffer, ack)
        while self._sent.count:
            buffer = self._sent.peek()
            if buffer.number > ack.largest:
                break
            self._sent.pop()
            if buffer.number == ack.largest:
                # The timers must allow for a busy CPU at either end, so their sample includes that delay. The
                # window must not mistake it for a queue, so its sample leaves it out.
                self.rtt.sample(max(now - buffer.sent_at - min(ack.delay, ACK_DELAY), 1))
                in_network = max(arrival - buffer.sent_at - ack.delay, 1)
                self.window.timed(in_network, buffer.number, self.newest, self._path.mtu)
            self._judge(buffer, ack)
        self._path.review()

    def deadline(self) -> int:
        """When `expire` must next be called."""
        if self._overtaken.count:
            buffer: Buffer = self._overtaken.peek()
            rtt = max(self.rtt.smoothed, self.rtt.latest)
            return buffer.sent_at + rtt + rtt * self._tolerance // (MAX_TOLERANCE // 2)
        if not self._sent.count:
            return NEVER
        wait = self.rtt.longest() + (ACK_DELAY + GRANULARITY if self._sent.count == 1 else 0)
        return self._quiet_since + max(wait, min(wait * self._back_off, MAX_BACK_OFF))

    def expire(self, now: int) -> None:
        while self._overtaken.count and now >= self.deadline():
            self._missed(self._overtaken.pop())
        if now >= self.deadline():
            # The peer may only be busy, so a time-out does not shrink the window. The ack of the resend will
            # show what was really lost.
            self._quiet_since = now
            self._back_off = min(2 * self._back_off, MAX_BACK_OFF)
            self.forced = min(self._sent.count, TIMEOUT_DATAGRAMS)
            oldest: Buffer = self._sent.peek()
            self._path.lost(oldest.length)
            for _ in range(self.forced):
                self._give_up(self._sent.pop())
        self._path.review()

    def clear(self) -> None:
        buffer: Buffer
        for buffer in self._sent.drain() + self._overtaken.drain() + self.lost.drain():
            self._pool.acknowledge(buffer)
        self.bytes = 0

    def _judge(self, buffer: Buffer, ack: Header) -> None:
        if ack.reports(buffer.number) or buffer.offset + buffer.length - self._overhead <= self.delivered:
            self.bytes -= buffer.length
            self.window.arrived()
            self._path.arrived(buffer.number, buffer.length)
            self._pool.acknowledge(buffer)
        elif ack.largest - buffer.number >= self._tolerance:
            self._missed(buffer)
        else:
            self._overtaken.push(buffer)

    def _missed(self, buffer: Buffer) -> None:
        self._last_lost = buffer.number
        if buffer.length <= self._path.mtu:
            self.window.lost(buffer.number, self.newest, self._path.mtu)
        self._path.lost(buffer.length)
        self._give_up(buffer)

    def _give_up(self, buffer: Buffer) -> None:
        self.bytes -= buffer.length
        self.lost.push(buffer)
