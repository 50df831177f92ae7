# compile: cython
"""Keeps the daemon from running out of memory half-way through a record or a frame."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import MIB, MILLISECOND
from fabric_core.node.driver import Observer
from fabric_core.ring.layout import MESSAGE_COST
from fabric_core.trunk.trunk import Progress

STEP: Final = 1 * MIB  # bytes that are admitted between two calls to `can_allocate`
RESERVE: Final = 16 * MIB  # must be free, for the next step and for work that cannot be refused
RETRY: Final = 10 * MILLISECOND


class Headroom:
    """Says whether there is memory to spare. The node asks before it accepts work that makes it grow."""

    def __init__(self, progress: Progress, observer: Observer) -> None:
        self.observer = observer
        self.short = False
        self._progress = progress
        self._left = 0
        self._retry_at = 0

    def admit(self, size: int) -> bool:
        self._left -= size + MESSAGE_COST
        return self._left >= 0 or self.probe(size)

    def probe(self, size: int) -> bool:
        now = self._progress.now()
        if not self.short or now >= self._retry_at:
            self.short = not self.observer.can_allocate(RESERVE + size)
            self._retry_at = now + RETRY
        self._left = 0 if self.short else STEP
        return not self.short
