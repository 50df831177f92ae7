# compile: cython
"""Parses a byte stream into frames."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import KIB, MAX_INLINE
from fabric_core.native.memory import Memory, allocate
from fabric_core.trunk.link import Link
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import CHUNK, HEADER

CAPACITY: Final = 2 * (HEADER + MAX_INLINE)
SHORT_READ: Final = 4 * KIB


class FrameReader:
    """Parses a stream and delivers its frames. The payload of a chunk goes straight to its destination.

    If the bytes are already in memory, call `feed`. To read from a socket without a copy, call `aim`. Then
    fill up to `direct` bytes of `chunk.memory` from `direct_at`, then up to `room` bytes of `buffer` from
    `end`, and pass the total to `advance`. `feed` and `advance` raise `ProtocolError`.
    """

    def __init__(self, link: Link) -> None:
        self.buffer: Memory = allocate(CAPACITY)
        self.end = 0
        self.room = 0
        self.chunk = Frame()
        self.direct = 0
        self.direct_at = 0
        self._link = link
        self._start = 0
        self._missing = 0  # bytes of the current chunk's payload that have not arrived
        self._bulky = False  # the last frame was a chunk, so the next one likely is

    def aim(self) -> None:
        self.direct = 0
        if self._missing and self._link.land(self.chunk):
            self.direct = self._missing
            self.direct_at = self.chunk.start + self.chunk.length - self._missing
        # If a chunk is likely next, read little more than its header, so that its payload need not be copied.
        self.room = SHORT_READ if self.direct or (self._bulky and not self._missing) else CAPACITY - self.end

    def advance(self, count: int) -> None:
        direct = min(count, self.direct)
        self.end += count - direct
        if direct:
            self._fill(direct)
        self._parse()

    def feed(self, data: Memory, start: int, length: int) -> None:
        while length and self._link.port is not None:
            self.aim()
            count = min(length, self.direct or self.room)
            if self.direct:
                self.chunk.memory.copy(self.direct_at, data, start, count)
            else:
                self.buffer.copy(self.end, data, start, count)
            self.advance(count)
            start += count
            length -= count

    def _fill(self, count: int) -> None:
        self._missing -= count
        if not self._missing:
            self._deliver_chunk()

    def _deliver_chunk(self) -> None:
        self._link.deliver(self.chunk)
        self.chunk.carry(self.buffer, 0, 0)  # or an idle link would keep a client's arena mapped

    def _parse(self) -> None:
        frame = self.chunk
        while self._link.port is not None:
            available = self.end - self._start
            if self._missing:
                if not available:
                    break
                count = min(available, self._missing)
                # A chunk that has since arrived on another link is read to its end and dropped.
                if self._link.land(frame):
                    frame.memory.copy(
                        frame.start + frame.length - self._missing, self.buffer, self._start, count
                    )
                self._start += count
                self._fill(count)
                continue
            if available < HEADER:
                break
            frame.decode(self.buffer, self._start)
            self._bulky = frame.kind == CHUNK
            if available >= HEADER + frame.length:
                self._start += HEADER + frame.length
                if self._bulky:
                    self._deliver_chunk()
                else:
                    self._link.deliver(frame)
            elif self._bulky:
                self._start += HEADER
                self._missing = frame.length
            else:
                break
        rest = self.end - self._start if self._link.port is not None else 0
        if rest and self._start:
            self.buffer.copy(0, self.buffer, self._start, rest)
        self._start = 0
        self.end = rest
