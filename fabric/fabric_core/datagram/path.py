# compile: cython
"""Finds the largest datagram that a path carries, without trusting the network to say so."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import NEVER, SECOND

PROBE_TRIES: Final = 3
BLACK_HOLE_LOSSES: Final = 4
SEARCH_AGAIN: Final = 10 * SECOND


class Path:
    """Probes the largest size, then bisects. Falls back to `floor` when large datagrams stop arriving.

    A probe counts as lost only once a later datagram is acknowledged, so an outage does not lower the size.
    """

    def __init__(self, floor: int, ceiling: int) -> None:
        self.mtu = floor
        self._floor = floor
        self.ceiling = ceiling
        self._limit = ceiling  # nothing larger fits
        self._probe = 0  # the size of the probe in flight, or 0
        self._probed_after = 0  # the number of the last datagram before that probe
        self._failures = 0
        self._search_at = 0
        self._losses = 0  # large datagrams lost since one of at least `_smallest_lost` bytes arrived
        self._smallest_lost = NEVER

    def next_probe(self, newest: int, now: int) -> int:
        """The size of the probe to send now, or 0 for none. `newest` is the last number sent."""
        if self._probe or self.mtu >= self.ceiling:
            return 0
        if now >= self._search_at:
            self._limit = self.ceiling
            self._failures = 0
        if self.mtu >= self._limit:
            return 0
        self._search_at = now + SEARCH_AGAIN
        self._probed_after = newest
        self._probe = self.ceiling if self._limit == self.ceiling else (self.mtu + self._limit + 1) // 2
        return self._probe

    def echoed(self, size: int) -> None:
        if self.mtu < size <= self.ceiling:
            self.mtu = size
            self._probe = self._failures = 0

    def arrived(self, number: int, size: int) -> None:
        if size >= self._smallest_lost:
            self._forget_losses()
        if self._probe and number > self._probed_after:
            self._failures += 1
            if self._failures == PROBE_TRIES:
                self._failures = 0
                self._limit = self._probe - 1
            self._probe = 0

    def lost(self, size: int) -> None:
        if self._floor < size <= self.mtu:
            self._losses += 1
            self._smallest_lost = min(self._smallest_lost, size)

    def review(self) -> None:
        """Fall back to the floor if too many large datagrams were lost.

        Call it after an ack or a time-out.
        """
        if self._losses >= BLACK_HOLE_LOSSES:
            self.mtu = self._floor
            self._limit = self.ceiling
            self._probe = self._failures = 0
            self._forget_losses()

    def _forget_losses(self) -> None:
        self._losses = 0
        self._smallest_lost = NEVER
