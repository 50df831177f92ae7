"""The allocator behind `alloc()`. It cuts blocks out of regions that the daemon has mapped too."""

from __future__ import annotations

import os
import threading
from bisect import bisect
from collections import deque
from collections.abc import Callable
from typing import Final

from fabric_core.limits import MIB
from fabric_core.native.memory import Memory
from nodefabric._errors import LimitExceeded
from nodefabric._libnf.core import Core

ALIGNMENT: Final = 64
MIN_REGION: Final = 16 * MIB
MAX_GROWTH: Final = 1024 * MIB
# Bytes of empty regions to keep, since both the program and the daemon must fault in new pages.
SPARE: Final = 64 * MIB

Grow = Callable[[int], tuple[int, Memory]]  # maps a new region of a size; returns its number and memory


class _Region:
    """One shared mapping, with a first-fit list of its free gaps."""

    def __init__(self, number: int, memory: Memory) -> None:
        self.number = number
        self.memory = memory
        self.gaps = [(0, memory.size)]  # the start and end of each, in order

    @property
    def empty(self) -> bool:
        return self.gaps == [(0, self.memory.size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.gaps):
            if end - start >= size:
                self.gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give(self, start: int, end: int) -> None:
        first = last = bisect(self.gaps, (start, end))
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        self.gaps[first:last] = [(start, end)]


class _Block:
    """Returns its span to the heap when the last view of that memory is dropped."""

    __slots__ = ("_heap", "_span")

    def __init__(self, heap: Heap, span: tuple[_Region, int, int]) -> None:
        self._heap = heap
        self._span = span

    def __del__(self) -> None:
        self._heap.drop(self._span)


class Heap:
    """One endpoint's regions. Writing to the eventfd `notify` makes its background thread call `collect`."""

    def __init__(self, core: Core, notify: int) -> None:
        self._core = core
        self._notify = notify
        self._dropped: deque[tuple[_Region, int, int]] = deque()
        self._freed = 0  # bytes dropped since the last `allocate`
        self._regions: list[_Region] = []
        self._lock = threading.Lock()

    def allocate(self, size: int, grow: Grow) -> memoryview:
        span = -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
        with self._lock:
            self._freed = 0
            self._collect(SPARE)
            region, start = self._find(span, grow)
        block = _Block(self, (region, start, start + span))
        return memoryview(region.memory.part(start, size, block))

    def _find(self, span: int, grow: Grow) -> tuple[_Region, int]:
        for region in self._regions:
            if (start := region.take(span)) is not None:
                return region, start
        mapped = sum(region.memory.size for region in self._regions)
        try:
            region = _Region(*grow(max(span, MIN_REGION, min(mapped, MAX_GROWTH))))
        except LimitExceeded:
            self._collect(0)
            region = _Region(*grow(span))
        self._regions.append(region)
        region.take(span)
        return region, 0

    def drop(self, span: tuple[_Region, int, int]) -> None:
        """Queue a span to be freed. This runs in a finalizer, perhaps under the lock, so it cannot lock."""
        self._dropped.append(span)
        self._freed += span[2] - span[1]
        if self._freed > SPARE and self._core.failure is None:
            os.eventfd_write(self._notify, 1)

    def collect(self) -> None:
        # Do not wait for the lock: `allocate` may hold it while it waits for a reply that this thread reads.
        if self._lock.acquire(blocking=False):
            try:
                self._collect(SPARE)
            finally:
                self._lock.release()

    def _collect(self, spare: int) -> None:
        while self._dropped:
            region, start, end = self._dropped.popleft()
            region.give(start, end)
        for region in [region for region in self._regions if region.empty]:
            if region.memory.size <= spare:
                spare -= region.memory.size
            else:
                self._regions.remove(region)
                self._core.set_region(region.number, None)
