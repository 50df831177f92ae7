# compile: cython
"""The two ends of a single-writer, single-reader ring. Neither trusts the words that the other writes."""

from __future__ import annotations

from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MAX_INLINE
from fabric_core.native.memory import Memory, allocate, borrow, fence
from fabric_core.ring.blocks import Block, cut, seek
from fabric_core.ring.layout import ASLEEP, HEAD, RING_SIZE, TAIL, WANTS_ROOM
from fabric_core.ring.records import LONG_HEADER, OFFER, PAD, SEND, SHORT_HEADER
from fabric_core.wire.header import NOTHING

BLOCK: Final = 32 * KIB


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
        self.shared_offset = 0
        self.memory: Memory = NOTHING
        self.start = 0
        self.length = 0

    def reset(self, kind: int, handle: int, message: int) -> None:
        self.kind = kind
        self.handle = handle
        self.message = message
        self.flags = self.context = self.tag = self.size = self.offset = self.shared_offset = self.length = 0

    def carry(self, memory: Memory, start: int, length: int) -> None:
        self.memory = memory
        self.start = start
        self.length = length

    def text(self) -> str:
        return self.memory.read(self.start, self.length).decode(errors="replace")

    def encode(self, out: Memory, at: int) -> None:
        out.put4(at, self.kind | self.flags << 8 | self.length << 32, self.handle, self.context, self.tag)
        if self.kind != SEND:
            out.put4(at + 32, self.message, self.size, self.offset, self.shared_offset)
        if self.length:
            out.copy(at + header_size(self.kind), self.memory, self.start, self.length)
            self.memory = NOTHING

    def decode(self, first: int, data: Memory, at: int) -> None:
        """Read the header. Each word is read once, so a client cannot change it between check and use."""
        self.reset(first & 0xFF, data.get(at + 8), 0)
        self.flags = first >> 8 & 0xFFFFFF
        self.context = data.get(at + 16)
        self.tag = data.get(at + 24)
        if self.kind != SEND:
            self.message = data.get(at + 32)
            self.size = data.get(at + 40)
            self.offset = data.get(at + 48)
            self.shared_offset = data.get(at + 56)
        self.carry(data, at + header_size(self.kind), first >> 32)


def header_size(kind: int) -> int:
    return SHORT_HEADER if kind == SEND else LONG_HEADER


def footprint(first: int) -> int:
    """The bytes that a record takes in a ring, from its first word."""
    return header_size(first & 0xFF) + ((first >> 32) + 7 & ~7)


class RingWriter:
    """Writes records. Those that do not fit in the ring wait, in order, in private memory.

    A writer with an empty arena drops its records. It stands in for a client that is gone.
    """

    def __init__(self, arena: Memory, words: int, base: int) -> None:
        self.tail = 0
        self.overflow: list[Block] = []  # a block's key is the number of the last OFFER up to its end
        self.corrupt = False
        self._arena = arena
        self._words = words
        self._base = base
        self._head = 0
        self._record = Record()

    def start(self, kind: int, handle: int, message: int) -> Record:
        """Return a blank record for the caller to fill in. `put` then writes it."""
        self._record.reset(kind, handle, message)
        return self._record

    def put(self) -> None:
        if not self._arena.size:
            return
        size = footprint(self._record.kind | self._record.length << 32)
        at = -1 if self.overflow else self._reserve(size)
        if at < 0:
            self._spill(size)
        else:
            self._record.encode(self._arena, at)
            self._commit(size)

    def put_text(self, text: str) -> None:
        data = borrow(text.encode(), False)
        self._record.carry(data, 0, data.size)
        self.put()

    def tell(self, kind: int, message: int, flags: int) -> None:
        """Write a record that has only these fields."""
        self.start(kind, 0, message).flags = flags
        self.put()

    def retry(self) -> bool:
        """Move waiting records into the ring. Returns whether any moved."""
        before = self.tail
        while self.overflow:
            block: Block = self.overflow[0]
            while block.start < block.end:
                size = footprint(block.memory.get(block.start))
                at = self._reserve(size)
                if at < 0:
                    return self.tail != before
                self._arena.copy(at, block.memory, block.start, size)
                self._commit(size)
                block.start += size
            del self.overflow[0]
        return self.tail != before

    def retract(self, message: int) -> bool:
        """Remove an OFFER from the overflow, and return whether it was there. Offer numbers must rise."""
        index = seek(self.overflow, message)
        if index == len(self.overflow):
            return False
        block: Block = self.overflow[index]
        at = block.start
        while at < block.end:
            first = block.memory.get(at)
            if first & 0xFF == OFFER:
                found = block.memory.get(at + SHORT_HEADER)
                if found == message:
                    cut(self.overflow, index, at, footprint(first))
                if found >= message:
                    return found == message
            at += footprint(first)
        return False

    def read(self) -> int:
        """The position up to which the reader says that it has read."""
        return self._arena.acquire(self._words + HEAD)

    def take_sleeper(self) -> bool:
        """Clear the reader's ASLEEP flag. If it was set, return True: the caller must signal the doorbell."""
        fence()
        asleep = self._words + ASLEEP
        return self._arena.acquire(asleep) != 0 and self._arena.exchange(asleep, 0) != 0

    def _reserve(self, size: int) -> int:
        """Return the offset at which to write `size` bytes, or -1 if the ring is full."""
        at = self.tail & (RING_SIZE - 1)
        gap = RING_SIZE - at if at + size > RING_SIZE else 0
        if self.tail + gap + size - self._head > RING_SIZE and not self._find_room(gap + size):
            # Ask for ROOM and look again: the reader may have made room just before it could see the request.
            self._arena.publish(self._words + WANTS_ROOM, 1)
            fence()
            if not self._find_room(gap + size):
                return -1
        if gap:
            self._arena.put(self._base + at, PAD)
            self.tail += gap
            at = 0
        return self._base + at

    def _find_room(self, size: int) -> bool:
        head = self._arena.acquire(self._words + HEAD)
        if not self._head <= head <= self.tail:
            self.corrupt = True
            return False
        self._head = head
        return self.tail + size - head <= RING_SIZE

    def _commit(self, size: int) -> None:
        self.tail += size
        self._arena.publish(self._words + TAIL, self.tail)

    def _spill(self, size: int) -> None:
        block: Block | None = self.overflow[-1] if self.overflow else None
        if block is None or block.end + size > block.memory.size:
            block = Block(allocate(size if size > BLOCK // 8 else BLOCK), 0 if block is None else block.key)
            self.overflow.append(block)
        if self._record.kind == OFFER:
            block.key = self._record.message
        # The padding behind the payload must not show a client what the daemon's heap held before.
        block.memory.put(block.end + size - 8, 0)
        self._record.encode(block.memory, block.end)
        block.end += size


class RingReader:
    """Reads records in place."""

    def __init__(self, arena: Memory, words: int, base: int) -> None:
        self.head = 0
        self._arena = arena
        self._words = words
        self._base = base
        self._record = Record()

    def ready(self) -> bool:
        return self._arena.acquire(self._words + TAIL) != self.head

    def next(self) -> Record | None:
        """The next record, valid until `release`. Raises `ProtocolError` if the ring is corrupt."""
        available = self._arena.acquire(self._words + TAIL) - self.head
        if not available:
            return None
        at = self.head & (RING_SIZE - 1)
        first = self._arena.get(self._base + at)
        if first == PAD:
            available -= RING_SIZE - at
            self.head += RING_SIZE - at
            at = 0
            first = self._arena.get(self._base)
        size = footprint(first)
        if not 0 <= first >> 32 <= MAX_INLINE or not size <= available <= RING_SIZE or at + size > RING_SIZE:
            raise ProtocolError(
                f"a corrupt ring record: {first >> 32} bytes of payload, of {available} written"
            )
        record = self._record
        record.decode(first, self._arena, self._base + at)
        if (
            record.context | record.tag | record.message | record.size | record.offset | record.shared_offset
            < 0
        ):
            raise ProtocolError(f"a corrupt ring record: kind {record.kind} with a negative field")
        self.head += size
        return record

    def unread(self) -> None:
        """Leave the record that `next` has just returned in the ring."""
        self.head -= footprint(self._record.kind | self._record.length << 32)

    def release(self) -> bool:
        """Free the space of the records read so far. Returns whether the writer waits for a ROOM record."""
        self._arena.publish(self._words + HEAD, self.head)
        # The writer sets WANTS_ROOM and then reads the head. With a fence on each side, at least one side
        # sees the other's write.
        fence()
        wants = self._words + WANTS_ROOM
        return self._arena.acquire(wants) != 0 and self._arena.exchange(wants, 0) != 0

    def mark_asleep(self) -> bool:
        """Ask the writer to signal the doorbell. Returns False if a record came first: then do not sleep."""
        self._arena.publish(self._words + ASLEEP, 1)
        fence()
        return not self.ready()

    def mark_awake(self) -> None:
        self._arena.publish(self._words + ASLEEP, 0)
