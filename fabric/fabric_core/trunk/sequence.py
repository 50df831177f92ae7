# compile: cython
"""Both ends of a 64-bit sequence: numbering within a window, and taking each number once."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.native.fifo import Fifo
from fabric_core.trunk.constants import WINDOW
from fabric_core.wire.frames import Frame


class Numbering:
    """Numbers frames, and never runs more than a window ahead of the oldest unacknowledged one."""

    def __init__(self, first: int) -> None:
        self.next = first
        self.open: Fifo[Frame] = Fifo()

    def has_room(self) -> bool:
        if self.open.count >= WINDOW:
            self.trim()
        return self.open.count < WINDOW

    def trim(self) -> None:
        while self.open.count:
            oldest: Frame = self.open.peek()
            if not oldest.acknowledged:
                break
            self.open.pop()

    def number(self, frame: Frame) -> None:
        frame.seq = self.next
        self.next += 1
        self.open.push(frame)


class Sequencer:
    """Tells new frames from repeats, whichever link brought them, and keeps frames that came early."""

    def __init__(self, first: int) -> None:
        self.expected = first
        self.early: dict[int, Frame | None] = {}

    def is_new(self, seq: int) -> bool:
        if seq - self.expected >= WINDOW:
            raise ProtocolError(f"frame {seq} is beyond the window that starts at {self.expected}")
        return seq == self.expected or (seq > self.expected and seq not in self.early)

    def park(self, frame: Frame) -> None:
        """Keep a copy of an ordered frame until its turn."""
        copy = frame.twin()
        copy.carry(frame.memory.clone(frame.start, frame.length), 0, frame.length)
        self.early[frame.seq] = copy

    def advance(self) -> Frame | None:
        """Move on to the next number, and return its frame if that has already arrived."""
        self.expected += 1
        return self.early.pop(self.expected, None) if self.early else None

    def mark_received(self, seq: int) -> None:
        """Note the arrival of a chunk. Chunks are taken in any order, so only the number is kept."""
        if seq != self.expected:
            self.early[seq] = None
            return
        self.expected += 1
        while self.early and self.expected in self.early:
            del self.early[self.expected]
            self.expected += 1
