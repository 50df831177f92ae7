# compile: cython
"""The receiving half of a link: puts the stream back in order, and decides when to send an ack."""

from __future__ import annotations

from typing import Final

from fabric_core.datagram.constants import ACK_DELAY, MAP_BITS, SPAN
from fabric_core.datagram.packet import Header
from fabric_core.errors import ProtocolError
from fabric_core.limits import NEVER
from fabric_core.native.memory import Memory, allocate
from fabric_core.trunk.stream import FrameReader

MAX_HOLES: Final = 1024
FULL_MAP: Final = (1 << MAP_BITS) - 1


class ReceiveStream:
    """Feeds each byte of the stream to `reader` once, in order. Early bytes wait in a ring."""

    def __init__(self, reader: FrameReader) -> None:
        self.delivered = 0
        self.ack_at = NEVER
        self._reader = reader
        self._largest = 0
        self._largest_at = 0
        self._seen = 0
        self._reported = 0  # `_largest`, as of the last ack
        self._disturbed = False  # since then, a datagram has come out of order
        self._latest = self._longest = 0  # of the payloads since then
        self._early: list[int] = []  # where each waiting run begins and ends, in order
        self._ring: Memory = allocate(0)
        self._origin = 0  # the offset that lies at the start of the ring

    def accept(self, header: Header, data: Memory, start: int, length: int, now: int) -> None:
        """Take the payload of a datagram. Raises `ProtocolError`."""
        ahead = header.offset - self.delivered
        if ahead > SPAN - length:
            raise ProtocolError(f"a datagram {ahead} bytes ahead of the stream is outside the window")
        if ahead > 0 and not self._park(header.offset, data, start, length):
            return
        in_order = not ahead and not self._early
        self._disturbed = self._disturbed or not in_order
        self._latest = length
        self._longest = max(self._longest, length)
        self.ack_at = now + ACK_DELAY if in_order and self.ack_at == NEVER else now
        self._note(header.number, now)
        if -length < ahead <= 0:
            self.delivered += length + ahead
            self._reader.feed(data, start - ahead, length + ahead)
            if self._early:
                self._catch_up()

    def is_urgent(self) -> bool:
        """Whether the sender may be waiting for the ack: to learn of a loss, or because its window is full.

        A datagram that is shorter than those before it shows that the sender had nothing more to send.
        """
        return self._disturbed or self._latest == self._longest

    def would_forget(self, number: int) -> bool:
        """Whether to send an ack first, before `number` pushes unreported arrivals far down the map."""
        return len(self._early) > 0 and self.ack_at != NEVER and number - self._reported > MAP_BITS // 2

    def report(self, header: Header, now: int) -> None:
        """Fill in the ack of a datagram that is about to leave."""
        header.largest = self._reported = self._largest
        header.seen = self._seen
        header.delivered = self.delivered
        header.delay = now - self._largest_at
        self.ack_at = NEVER
        self._disturbed = False
        self._longest = 0

    def _note(self, number: int, now: int) -> None:
        step = number - self._largest
        one: int = 1
        if step > 0:
            self._seen = (self._seen & FULL_MAP >> step) << step | one if step < MAP_BITS else one
            self._largest = number
            self._largest_at = now
        elif -step < MAP_BITS:
            self._seen |= one << -step

    def _park(self, offset: int, data: Memory, start: int, length: int) -> bool:
        if not self._early:
            self._origin = self.delivered  # so that only the pages which a hole needs are ever touched
            if not self._ring.size:
                self._ring = allocate(SPAN)
        if not self._add_run(offset, offset + length):
            return False
        at = (offset - self._origin) % SPAN
        first = min(length, SPAN - at)
        self._ring.copy(at, data, start, first)
        self._ring.copy(0, data, start + first, length - first)
        return True

    def _add_run(self, begin: int, end: int) -> bool:
        """Merge a run with those that it touches. Returns False if it would make too many holes."""
        early = self._early
        after: int = len(early)
        if after and early[after - 1] == begin:
            early[after - 1] = end
            return True
        while after and early[after - 2] > end:
            after -= 2
        before: int = after
        while before and early[before - 1] >= begin:
            before -= 2
        if before < after:
            early[before:after] = [min(begin, early[before]), max(end, early[after - 1])]
        elif len(early) < 2 * MAX_HOLES:
            early[before:after] = [begin, end]
        else:
            return False
        return True

    def _catch_up(self) -> None:
        while self._early and self._early[0] <= self.delivered:
            end: int = self._early[1]
            del self._early[:2]
            while self.delivered < end:
                at = (self.delivered - self._origin) % SPAN
                count = min(end - self.delivered, SPAN - at)
                self.delivered += count
                self._reader.feed(self._ring, at, count)
