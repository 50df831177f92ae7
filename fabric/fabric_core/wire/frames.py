# compile: cython
"""Frames, their fixed binary header, and the rule that says when a frame's payload is free."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_CHUNK, MAX_INLINE
from fabric_core.native.memory import Memory
from fabric_core.wire.header import (
    ACK,
    CHUNK,
    HEADER,
    MESSAGE,
    NOTHING,
    OFFER,
    PAIR,
    PUSH,
    RELEASE,
)


class Owner:
    """Lends its memory to frames, and learns when the last of them has let go."""

    def __init__(self) -> None:
        self.loans = 0

    def lend(self, frame: Frame) -> None:
        frame.owner = self
        self.loans += 1

    def take_back(self) -> None:
        self.loans -= 1
        if not self.loans:
            self.freed()

    def freed(self) -> None:
        """Called when no frame refers to the memory any more."""


class Frame:
    """One unit of the trunk. Its payload is `length` bytes of `memory`, from `start`.

    A frame that a link delivers is valid only during the call. To keep the frame or its payload, copy it.
    """

    def __init__(self) -> None:
        self.kind = 0
        self.flags = 0
        self.length = 0
        self.ack = 0
        self.seq = 0
        self.source = 0
        self.target = 0
        self.message = 0
        self.size = 0
        self.context = 0
        self.tag = 0
        self.offset = 0
        self.count = 0
        self.credit = 0
        self.memory: Memory = NOTHING
        self.start = 0
        self.owner: Owner | None = None
        self.acknowledged = False
        self.readers = 0

    def carry(self, memory: Memory, start: int, length: int) -> None:
        self.memory = memory
        self.start = start
        self.length = length

    def payload(self) -> bytes:
        return self.memory.read(self.start, self.length)

    def hold(self) -> None:
        """Keep the payload for a link that will read it after `write` has returned."""
        self.readers += 1

    def let_go(self) -> None:
        """Undo `hold`, once the link, its kernel and its NIC have finished with the payload."""
        self.readers -= 1
        self._settle()

    def acknowledge(self) -> None:
        """Note that the peer has the frame, or that the frame will never be sent again."""
        self.acknowledged = True
        self._settle()

    def _settle(self) -> None:
        # The ack can outrun the NIC: it may answer a copy that went out on another link.
        if self.acknowledged and not self.readers:
            owner = self.owner
            self.owner = None
            self.carry(NOTHING, 0, 0)
            if owner is not None:
                owner.take_back()

    def encode(self, out: Memory, at: int) -> None:
        """Write the header."""
        out.put(at, self.kind | self.flags << 8 | self.length << 32)
        out.put4(at + 8, self.ack, self.seq, self.source, self.target)
        if self.kind in (MESSAGE, OFFER, PAIR):
            out.put4(at + 40, self.message, self.size, self.context, self.tag)
        else:
            position = self.count if self.kind == RELEASE else self.offset
            out.put4(at + 40, self.message, self.size, position, self.credit)

    def decode(self, data: Memory, at: int) -> None:
        """Read a header, and point the payload just behind it."""
        first = data.get(at)
        self.kind = first & 0xFF
        self.flags = first >> 8 & 0xFFFFFF
        self.carry(data, at + HEADER, first >> 32)
        self.ack = data.get(at + 8)
        self.seq = data.get(at + 16)
        self.source = data.get(at + 24)
        self.target = data.get(at + 32)
        self.message = data.get(at + 40)
        self.size = data.get(at + 48)
        self.context = self.count = self.offset = data.get(at + 56)
        self.tag = self.credit = data.get(at + 64)
        if not ACK <= self.kind <= PUSH:
            raise ProtocolError(f"a frame of unknown kind {self.kind}")
        if not 0 <= self.length <= (MAX_CHUNK if self.kind == CHUNK else MAX_INLINE):
            raise ProtocolError(f"a frame of kind {self.kind} with {self.length} bytes is over the limit")
        if self.ack | self.seq | self.message | self.size | self.context | self.tag < 0:
            raise ProtocolError(f"a frame of kind {self.kind} with a negative field")

    def twin(self) -> Frame:
        """A frame with the same header and the same payload memory, and no owner."""
        other = new_frame(self.kind, self.source, self.target)
        other.flags = self.flags
        other.seq = self.seq
        other.message = self.message
        other.size = self.size
        other.context = self.context
        other.tag = self.tag
        other.offset = self.offset
        other.count = self.count
        other.credit = self.credit
        other.carry(self.memory, self.start, self.length)
        return other

    def split(self, length: int) -> Frame:
        """Cut the first `length` bytes off a chunk that has no number yet."""
        head = self.twin()
        head.length = length
        if self.owner is not None:
            self.owner.lend(head)
        self.offset += length
        self.carry(self.memory, self.start + length, self.length - length)
        return head


def new_frame(kind: int, source: int, target: int) -> Frame:
    frame = Frame()
    frame.kind = kind
    frame.source = source
    frame.target = target
    return frame
