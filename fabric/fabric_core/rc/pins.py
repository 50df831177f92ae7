"""The registration cache: which parts of clients' memory a NIC may touch, and for how long."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import MAX_CHUNK, MIB, NEVER
from fabric_core.native.memory import Memory
from fabric_core.rc.constants import LIFE, REGION_LIFE

BUCKET: Final = 1 * MIB  # ranges merge only if they start in the same bucket, which bounds their size
# A region is registered whole only after this many bytes of it were registered in ranges. One small message
# should not fault in all of its pages.
WORTH_WHOLE: Final = 1 * MIB
# Registering blocks the daemon, so a larger region is registered in parts of this size.
SLAB: Final = 1024 * MIB


class Pin:
    """One registered range. Peers may read it if it is `lent`; none may ever write to it."""

    def __init__(self, memory: Memory, start: int, end: int, lent: bool, bucket: int) -> None:
        self.memory = memory
        self.start = start
        self.end = end
        self.lent = lent
        self.bucket = bucket  # for a slab of a region, -1 minus the slab's number
        self.key = 0  # the remote key if it is lent, else the local one
        self.handle: object = None  # for the `Registrar`'s own use
        self.users = 0
        self.age = 0
        self.cached = True


class Registrar:
    """A protection domain."""

    def register(self, pin: Pin) -> bool:
        """Set the pin's `key` and `handle`. False means that no more memory can be locked."""
        raise NotImplementedError

    def deregister(self, pin: Pin) -> None:
        raise NotImplementedError


class Pins:
    """Registers memory on demand, and keeps up to `limit` bytes of registrations for a while.

    A region of `alloc()` memory that is used much is registered whole. In an arena, which is mostly
    untouched, and in a region too large to lock, only the ranges in use are registered. Overlapping ranges
    are merged, so a buffer in steady use soon needs no new registration, however it is cut into chunks.
    """

    def __init__(self, registrar: Registrar, limit: int | None) -> None:
        self.limit = NEVER if limit is None else limit
        self.size = 0
        self.count = 0
        self.made = 0
        self.refused = 0
        self._registrar = registrar
        self._buckets: dict[tuple[Memory, int, bool], list[Pin]] = {}
        self._idle: dict[Pin, None] = {}  # the least recently used first
        self._missed: dict[Memory, int] = {}  # for each region, the bytes that missed the cache

    def acquire(self, memory: Memory, start: int, length: int, lent: bool) -> Pin | None:
        """Return a registration that covers the range, to `release` later. On None, the caller must copy."""
        memory.part(start, length)  # raises if out of bounds, which the NIC would not notice
        end = start + length
        bucket = start // BUCKET
        found = self._find(memory, -1 - start // SLAB, lent, start, end)
        found = found or self._find(memory, bucket, lent, start, end)
        if found is None and memory.is_region:
            found = self._add_whole(memory, lent, start, end)
        if found is not None:
            return found
        for pin in list(self._buckets.get((memory, bucket, lent), ())):
            if pin.start < end and start < pin.end:
                start = min(start, pin.start)
                end = max(end, pin.end)
                self._retire(pin)
        return self._add(Pin(memory, start, end, lent, bucket))

    def release(self, pin: Pin) -> None:
        pin.users -= 1
        if pin.users:
            return
        if pin.cached:
            pin.age = 0
            self._idle[pin] = None
        else:
            self._drop(pin)

    def sweep(self) -> None:
        """Age the unused registrations, and drop the old ones."""
        pin: Pin
        for pin in list(self._idle):
            pin.age += 1
            if pin.age > (REGION_LIFE if pin.bucket < 0 else LIFE):
                self._retire(pin)

    def shed(self) -> None:
        """Drop every unused registration."""
        for pin in list(self._idle):
            self._retire(pin)

    def forget(self, memory: Memory) -> None:
        """Drop the registrations of a memory, each as soon as it is unused."""
        self._missed.pop(memory, None)
        for key, pins in list(self._buckets.items()):
            if key[0] is memory:
                for pin in pins[:]:
                    self._retire(pin)

    def _find(self, memory: Memory, bucket: int, lent: bool, start: int, end: int) -> Pin | None:
        for pin in self._buckets.get((memory, bucket, lent), ()):
            if pin.start <= start and end <= pin.end:
                if not pin.users:
                    del self._idle[pin]
                pin.users += 1
                return pin
        return None

    def _add_whole(self, memory: Memory, lent: bool, start: int, end: int) -> Pin | None:
        """Register a whole slab of a region, if the region is used enough and there is room.

        This evicts nothing, because regions that evicted each other would cost more than their ranges.
        """
        missed = self._missed[memory] = self._missed.get(memory, 0) + end - start
        if missed <= WORTH_WHOLE:
            return None
        slab = start // SLAB
        # Slabs overlap by a chunk, so that each chunk lies within one.
        reach = max((slab + 1) * SLAB + MAX_CHUNK, end)
        pin = Pin(memory, slab * SLAB, min(reach, memory.size), lent, -1 - slab)
        if self.size + pin.end - pin.start > self.limit or not self._registrar.register(pin):
            self._missed[memory] = 0
            return None
        return self._keep(pin)

    def _add(self, pin: Pin) -> Pin | None:
        size = pin.end - pin.start
        while self.size + size > self.limit or not self._registrar.register(pin):
            if not self._idle:
                self.refused += 1
                return None
            self._retire(next(iter(self._idle)))
        return self._keep(pin)

    def _keep(self, pin: Pin) -> Pin:
        self.size += pin.end - pin.start
        self.count += 1
        self.made += 1
        pin.users = 1
        self._buckets.setdefault((pin.memory, pin.bucket, pin.lent), []).append(pin)
        return pin

    def _retire(self, pin: Pin) -> None:
        key = (pin.memory, pin.bucket, pin.lent)
        pins: list[Pin] = self._buckets[key]
        pins.remove(pin)
        if not pins:
            del self._buckets[key]
        pin.cached = False
        if not pin.users:
            del self._idle[pin]
            self._drop(pin)

    def _drop(self, pin: Pin) -> None:
        self._registrar.deregister(pin)
        self.size -= pin.end - pin.start
        self.count -= 1
