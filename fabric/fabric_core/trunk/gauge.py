# compile: cython
"""What a link has been measured to do. Nothing trusts an advertised speed."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import KIB, MAX_CHUNK, MIB, MILLISECOND, NEVER, SECOND
from fabric_core.trunk.constants import MAX_WINDOW

QUEUE_TIME: Final = 1500  # µs of data that may queue on a link, and so delay a small frame
# More may queue while no small messages share the trunk. It keeps the link busy while the daemon waits for a
# CPU.
DEPTH_TIME: Final = 10 * MILLISECOND
MIN_WINDOW: Final = 64 * KIB
MIN_CHUNK: Final = 16 * KIB
LOADED: Final = 8 * KIB  # with less in flight, acks measure the round trip rather than the rate
SAMPLE_TIME: Final = 8 * MILLISECOND
SAMPLE_BYTES: Final = 8 * MIB
FLOOR_LIFE: Final = 10 * SECOND
RATE_LIFE: Final = SECOND // 2
FIRST_RATE: Final = 60  # bytes per microsecond: about 500 Mbit/s


class Gauge:
    """Estimates one link's round trip and delivery rate from its acks."""

    def __init__(self) -> None:
        self.in_flight = 0  # bytes written and not yet acknowledged
        self.rtt = 0  # smoothed, and measured by PINGs that found the link empty
        self.floor = NEVER  # the shortest recent round trip
        self.rate: float = FIRST_RATE
        self.window = 2 * MIN_WINDOW
        self.depth = 0  # what may be in flight beyond the window
        self.chunk = 2 * MIN_CHUNK
        self._floor_at = 0
        self._mark = 0
        self._busy_time = 0
        self._busy_bytes = 0

    def sent(self, size: int, now: int) -> None:
        if self.in_flight < LOADED <= self.in_flight + size:
            self._mark = now
        self.in_flight += size

    def delivered(self, size: int, now: int) -> None:
        if self.in_flight >= LOADED:
            self._busy_time += now - self._mark
            self._busy_bytes += size
            self._mark = now
            if self._busy_time >= SAMPLE_TIME or (self._busy_bytes >= SAMPLE_BYTES and self._busy_time):
                self._sample_rate()
        self.in_flight -= size

    def timed(self, rtt: int, now: int) -> None:
        rtt = max(rtt, 1)
        self.rtt = rtt if not self.rtt else self.rtt + (rtt - self.rtt) // 4
        if rtt <= self.floor or now - self._floor_at > FLOOR_LIFE:
            self.floor = rtt
            self._floor_at = now
        if self.rate < FIRST_RATE and now - self._mark > RATE_LIFE:
            # Raise the estimate of a link that was too slow to use. Otherwise it would never be measured
            # again.
            self.rate = min(2 * self.rate, FIRST_RATE)
            self._mark = now

    def _sample_rate(self) -> None:
        sample: float = self._busy_bytes / self._busy_time
        # Quicker to rise than to fall: one late ack is more often a busy CPU than a slower link.
        weight: float = 0.25 if sample > self.rate else min(self._busy_time / (8 * SAMPLE_TIME), 0.5)
        self.rate = max(self.rate + (sample - self.rate) * weight, 0.001)
        self._busy_time = self._busy_bytes = 0
        # Allow twice the round trip, so that a window that limits the rate keeps growing.
        window: int = int(self.rate * (2 * (self.floor if self.rtt else 0) + QUEUE_TIME))
        self.window = min(max(window, MIN_WINDOW), MAX_WINDOW)
        self.depth = min(int(self.rate * DEPTH_TIME), MAX_WINDOW)
        self.chunk = min(max(self.window // 4 & -4096, MIN_CHUNK), MAX_CHUNK)

    def arrival(self, size: int) -> float:
        """In how many microseconds `size` more bytes would reach the peer."""
        return (self.floor if self.rtt else MILLISECOND) / 2 + (self.in_flight + size) / self.rate
