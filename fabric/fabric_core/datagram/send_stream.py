# compile: cython
"""The frames that a link has been given, read out as a stream of bytes."""

from __future__ import annotations

from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory, allocate
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import HEADER


class SendStream:
    """Holds each frame until its last byte has been copied into a datagram."""

    def __init__(self) -> None:
        self.backlog = 0  # bytes not yet read out
        self.offset = 0  # bytes read out so far
        self._frames: Fifo[Frame] = Fifo()
        self._acks: Fifo[int] = Fifo()  # another link may change a frame's `ack` while it waits here
        self._header: Memory = allocate(HEADER)  # for a header that is split between two datagrams
        self._done = 0  # bytes of the first frame that have been read out

    def add(self, frame: Frame) -> None:
        frame.hold()
        self._frames.push(frame)
        self._acks.push(frame.ack)
        self.backlog += HEADER + frame.length

    def read(self, out: Memory, at: int, length: int) -> None:
        """Move the next `length` bytes of the backlog to `out`."""
        self.backlog -= length
        self.offset += length
        while length:
            frame: Frame = self._frames.peek()
            count: int
            if not self._done:
                frame.ack = self._acks.pop()
                count = min(length, HEADER)
                if count == HEADER:
                    frame.encode(out, at)
                else:
                    frame.encode(self._header, 0)
                    out.copy(at, self._header, 0, count)
            elif self._done < HEADER:
                count = min(length, HEADER - self._done)
                out.copy(at, self._header, self._done, count)
            else:
                count = min(length, HEADER + frame.length - self._done)
                out.copy(at, frame.memory, frame.start + self._done - HEADER, count)
            at += count
            length -= count
            self._done += count
            if self._done == HEADER + frame.length:
                self._done = 0
                self._frames.pop()
                frame.let_go()

    def detach(self) -> None:
        """Replace the queued frames with private copies, so that a stalled link holds no client's memory."""
        frames: list[Frame] = self._frames.drain()
        frame: Frame
        for frame in frames:
            twin = frame.twin()
            twin.carry(frame.memory.clone(frame.start, frame.length), 0, frame.length)
            twin.hold()
            self._frames.push(twin)
        for frame in frames:
            frame.let_go()

    def clear(self) -> None:
        self.backlog = self._done = 0
        self._acks.drain()
        frame: Frame
        for frame in self._frames.drain():
            frame.let_go()
