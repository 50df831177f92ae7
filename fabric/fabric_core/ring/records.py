# compile: cython
"""The records that a client and its daemon exchange through the rings."""

from __future__ import annotations

from typing import Final

from fabric_core.native.memory import Memory
from fabric_core.wire.header import NOTHING

PAD: Final = 0  # skip to the start of the ring
# Both ways. `handle` stands for the life at the other end.
SEND: Final = 1  # an envelope with its payload
OFFER: Final = 2  # an envelope of `size` bytes, known from now on as `message`
WITHDRAW: Final = 3  # `message` is taken back
PART: Final = 4  # the payload is `message`'s bytes from `offset`
ROOM: Final = 5  # what the other side waited for, in a ring or its budget, is free
# From the client.
BIND: Final = 6  # look up the address in the payload, for `size` microseconds
TAKEN: Final = 7  # the SENDs of the run in `message` were received
ACCEPT: Final = 8  # fetch `message`; to `place` if it is SHARED
DECLINE: Final = 9  # consume `message` without its payload
REDIRECT: Final = 10  # stop writing `message` to its `place`
FILLED: Final = 11  # answers the oldest FILL
DRAINED: Final = 12  # answers the oldest DRAIN
FLUSH: Final = 13  # answered by an ECHO, once every earlier send is at its receiver's node
FREE: Final = 14  # the region of `place` is no longer used
CLOSE: Final = 15  # end the life; the sends already offered go on
# From the daemon.
BOUND: Final = 16  # the address in the payload has the life `handle`
ABSENT: Final = 17  # the payload is an address, a space, and why it has no life
ENDED: Final = 18  # the life is over, for the reason in the payload, after `size` returned sends
FILL: Final = 19  # copy `size` bytes of `message`, from `offset`, to `place`
DRAIN: Final = 20  # copy them from `place`
SENT: Final = 21  # the daemon has finished with `message`'s buffer
RECEIVED: Final = 22  # `message` is whole
# From the client, and back.
ECHO: Final = 23  # every earlier record has been obeyed

# Flags.
BUFFERABLE: Final = 1  # OFFER: the send may return before it is received
SHARED: Final = 2  # OFFER, ACCEPT: the buffer is in shared memory, at `place`
FAILED: Final = 4  # SENT, WITHDRAW: the peer was lost. ENDED: returned sends were discarded
REFUSED: Final = 8  # FILLED: the buffer is gone. SENT, WITHDRAW: taken back before it returned
UNMATCHED: Final = 16  # WITHDRAW from the client: only if no receive has matched it
ONCE: Final = 32  # BIND: wait only for the node, and take its first answer

SHORT_HEADER: Final = 32  # of a SEND
LONG_HEADER: Final = 64

# A place is a region and an offset in it. Region 0 is the arena.
OFFSET_BITS: Final = 40
OFFSET_MASK: Final = (1 << OFFSET_BITS) - 1

# A run is a number of received SENDs with one handle and size: from the top, the handle, size and count.
RUN_HANDLE_SHIFT: Final = 25
RUN_SIZE_SHIFT: Final = 8
RUN_SIZE_MASK: Final = (1 << RUN_HANDLE_SHIFT - RUN_SIZE_SHIFT) - 1
RUN_COUNT_MASK: Final = (1 << RUN_SIZE_SHIFT) - 1


class Record:
    """One record. Its payload is `length` bytes of `memory`, from `start`."""

    def __init__(self) -> None:
        self.kind = 0
        self.flags = 0
        self.handle = 0
        self.context = 0
        self.tag = 0
        self.message = 0
        self.size = 0
        self.offset = 0
        self.place = 0
        self.memory: Memory = NOTHING
        self.start = 0
        self.length = 0

    def reset(self, kind: int, handle: int, message: int) -> None:
        self.kind = kind
        self.handle = handle
        self.message = message
        self.flags = self.context = self.tag = self.size = self.offset = self.place = self.length = 0

    def carry(self, memory: Memory, start: int, length: int) -> None:
        self.memory = memory
        self.start = start
        self.length = length

    def text(self) -> str:
        return self.memory.read(self.start, self.length).decode(errors="replace")

    def encode(self, out: Memory, at: int) -> None:
        out.put4(at, self.kind | self.flags << 8 | self.length << 32, self.handle, self.context, self.tag)
        if self.kind != SEND:
            out.put4(at + 32, self.message, self.size, self.offset, self.place)
        if self.length:
            out.copy(at + header_size(self.kind), self.memory, self.start, self.length)
            self.memory = NOTHING

    def decode(self, first: int, data: Memory, at: int) -> None:
        """Each word is read once, so a client cannot change it between the check and the use."""
        self.reset(first & 0xFF, data.get(at + 8), 0)
        self.flags = first >> 8 & 0xFFFFFF
        self.context = data.get(at + 16)
        self.tag = data.get(at + 24)
        if self.kind != SEND:
            self.message = data.get(at + 32)
            self.size = data.get(at + 40)
            self.offset = data.get(at + 48)
            self.place = data.get(at + 56)
        self.carry(data, at + header_size(self.kind), first >> 32)


def header_size(kind: int) -> int:
    return SHORT_HEADER if kind == SEND else LONG_HEADER


def footprint(first: int) -> int:
    """The bytes that a record takes in a ring, from its first word."""
    return header_size(first & 0xFF) + ((first >> 32) + 7 & ~7)
