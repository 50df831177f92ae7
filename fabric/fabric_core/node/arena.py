# compile: cython
"""The memory that a client shares with the daemon: its arena, and the regions behind its `alloc()`."""

from __future__ import annotations

from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.node.bounce_buffers import Account, BounceBuffers
from fabric_core.ring.layout import (
    BOUNCE_BUFFERS,
    COMPLETION_RING,
    COMPLETION_WORDS,
    SUBMISSION_RING,
    SUBMISSION_WORDS,
)
from fabric_core.ring.records import OFFSET_BITS, OFFSET_MASK
from fabric_core.ring.ring import RingReader, RingWriter
from fabric_core.trunk.trunk import Progress
from fabric_core.wire.header import NOTHING


class Doorbells:
    """The arenas whose completion rings were written in this pass."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._written: Fifo[Arena] = Fifo()

    def add(self, arena: Arena) -> None:
        arena.written = True
        self._written.push(arena)
        self._progress.wake()

    def next(self) -> int:
        """Return the life of the next client to wake, or 0 if there is none."""
        while self._written.count:
            arena: Arena = self._written.pop()
            arena.written = False
            if arena.memory.size:
                return arena.life
        return 0


class Arena:
    """One client's rings, bounce buffers and regions.

    Once the client is gone, the arena has no memory and drops whatever is written to it. So no writer has to
    check that the client is still there.
    """

    def __init__(self, life: int, memory: Memory, size: int, account: Account, doorbells: Doorbells) -> None:
        self.life = life
        self.memory = memory
        self.size = size
        self.regions: dict[int, Memory] = {}
        self.submissions = RingReader(memory, SUBMISSION_WORDS, SUBMISSION_RING)
        self.completions = RingWriter(memory, COMPLETION_WORDS, COMPLETION_RING)
        self.send_pool = BounceBuffers(account, size, 0)
        self.receive_pool = BounceBuffers(account, size, 1)
        self.written = False
        self._account = account
        self._doorbells = doorbells
        account.used += BOUNCE_BUFFERS

    def writer(self) -> RingWriter:
        """Return the completion ring for writing, and arrange for the client to be woken in this pass."""
        if not self.written:
            self._doorbells.add(self)
        return self.completions

    def add_region(self, number: int, region: Memory) -> None:
        region.is_region = True
        self.regions[number] = region
        self._account.used += region.size

    def drop_region(self, number: int) -> Memory | None:
        region: Memory | None = self.regions.pop(number, None)
        if region is not None:
            region.is_region = False
            self._account.used -= region.size
        return region

    def region_at(self, shared_offset: int, size: int) -> Memory | None:
        """Return the region that holds the whole buffer, or None if there is no such region."""
        region: Memory | None = self.regions.get(shared_offset >> OFFSET_BITS)
        return region if region is not None and size <= region.size - (shared_offset & OFFSET_MASK) else None

    def charge(self) -> int:
        """The bytes that the rings and the bounce buffers cost the user's account."""
        return (
            BOUNCE_BUFFERS + (self.send_pool.charged + self.receive_pool.charged) * self.send_pool.buffer_size
        )

    def unmap(self) -> None:
        """Let go of the client's memory. Chunks that are still in flight keep their own references."""
        for number in list(self.regions):
            self.drop_region(number)
        self._account.used -= self.charge()
        self.memory = NOTHING
        self.submissions = RingReader(NOTHING, 0, 0)
        self.completions = RingWriter(NOTHING, 0, 0)
