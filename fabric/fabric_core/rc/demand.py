# compile: cython
"""Decides when a peer is busy enough for a queue pair of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from fabric_core.limits import KIB, SECOND
from fabric_core.rc.constants import BUSY
from fabric_core.trunk.link import Link
from fabric_core.trunk.scheduler import Meter
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import BUNDLE, CHUNK, MESSAGE, OFFER, RELEASE

FRAME_WEIGHT: Final = 1 * KIB


def weight(frame: Frame) -> int:
    """How much client traffic a frame stands for. Frames between the daemons themselves weigh nothing."""
    if not CHUNK <= frame.kind <= RELEASE:
        return 0
    if frame.kind == MESSAGE and frame.flags & BUNDLE:
        return min(frame.size, frame.length) * FRAME_WEIGHT + frame.length
    return FRAME_WEIGHT + (min(frame.size, BUSY) if frame.kind == OFFER else frame.length)


class Demand(Meter):
    """Calls `wanted`, at most once a second, while a trunk is busy on links no better than `priority`."""

    def __init__(self, priority: int, threshold: int, wanted: Callable[[], object]) -> None:
        self._priority = priority
        self._threshold = threshold
        self._wanted = wanted
        self._until = 0
        self._missing = 0

    def count(self, frame: Frame, link: Link, now: int) -> None:
        if link.priority < self._priority and not link.drained:
            return
        if now >= self._until:
            self._until = now + SECOND
            self._missing = self._threshold
        if self._missing > 0:
            self._missing -= weight(frame)
            if self._missing <= 0:
                self._wanted()


def prefer_pairs(links: list[Link]) -> None:
    """Let each `ud` link of a trunk stand by while an `rc` link of its priority is open."""
    paired = {link.priority for link in links if link.kind == "rc"}
    for link in links:
        link.standby = link.kind == "ud" and link.priority in paired
