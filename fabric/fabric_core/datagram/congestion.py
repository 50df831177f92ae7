# compile: cython
"""How long a round trip takes, and how many bytes the path should be given at once."""

from __future__ import annotations

from typing import Final

from fabric_core.datagram.constants import FIRST_WINDOW, GRANULARITY, SPAN
from fabric_core.limits import MILLISECOND, NEVER

FIRST_RTT: Final = 10 * MILLISECOND

MIN_DATAGRAMS: Final = 4
QUEUE_TARGET: Final = 2 * MILLISECOND  # the queueing delay to allow, plus a quarter of the least round trip
LOSS_BURST: Final = 6  # fewer losses than this say nothing about their rate
LOSS_ODDS: Final = 25  # more than one loss in this many datagrams is congestion
LOSS_MEMORY: Final = 256  # the counts of losses and datagrams are halved after this many datagrams
BACK_OFF: Final = 0.7
CALM_ROUNDS: Final = 64


class RoundTrip:
    """The smoothed round trip and its spread."""

    def __init__(self) -> None:
        self.latest = 0
        self.smoothed = FIRST_RTT
        self._spread = FIRST_RTT // 2

    def sample(self, rtt: int) -> None:
        if self.latest:
            self._spread += (max(rtt - self.smoothed, self.smoothed - rtt) - self._spread) // 4
            self.smoothed += (rtt - self.smoothed) // 8
        else:
            self._spread = rtt // 2
            self.smoothed = rtt
        self.latest = rtt

    def longest(self) -> int:
        """How long a prompt ack can plausibly take."""
        return self.smoothed + max(4 * self._spread, GRANULARITY)


class Window:
    """The congestion window. It grows while queueing delay is low, and shrinks on delay or heavy loss.

    An isolated loss changes nothing. The queueing delay is the quickest round trip of a round minus the
    quickest ever. So a busy CPU, which delays only some acks, is not mistaken for a queue.
    """

    def __init__(self) -> None:
        self.size = FIRST_WINDOW
        self.filled = False  # the window was full in this round; an unused window is not known to be safe
        self._doubling = True
        self._calm = CALM_ROUNDS  # rounds of growth since heavy loss
        self._floor = NEVER
        self._quickest = NEVER  # the shortest round trip in this round
        self._round_end = 0  # the round ends when a datagram after this number is acknowledged
        self._recovery_end = 0  # the window has already shrunk for losses up to this number
        self._losses = 0
        self._outcomes = 0

    def arrived(self) -> None:
        self._outcomes += 1
        if self._outcomes >= LOSS_MEMORY:
            self._outcomes //= 2
            self._losses //= 2

    def lost(self, number: int, newest: int, mtu: int) -> None:
        """Count the loss of the datagram `number`. `newest` is the last number sent."""
        if number <= self._recovery_end:
            return
        self._outcomes += 1
        self._losses += 1
        if self._losses >= LOSS_BURST and self._losses * LOSS_ODDS > self._outcomes:
            self._losses = self._outcomes = self._calm = 0
            self._recovery_end = newest
            self._shrink(BACK_OFF, mtu)
            self._start_round(newest)

    def timed(self, rtt: int, number: int, newest: int, mtu: int) -> None:
        """Take the round trip of the datagram `number`. `newest` is the last number sent."""
        self._floor = min(self._floor, rtt)
        self._quickest = min(self._quickest, rtt)
        if number > self._round_end:
            self._adjust(mtu)
            self._start_round(newest)

    def _start_round(self, newest: int) -> None:
        self._round_end = newest
        self._quickest = NEVER
        self.filled = False

    def _adjust(self, mtu: int) -> None:
        queue = self._quickest - self._floor
        target = QUEUE_TARGET + self._floor // 4
        if queue <= target:
            if self.filled:
                self._grow(queue < target // 2, mtu)
        elif self.size <= MIN_DATAGRAMS * mtu:
            self._floor = self._quickest  # so small a window causes no delay, so the path has changed
        elif self.filled:
            self._shrink(max((self._floor + target) / self._quickest, BACK_OFF), mtu)

    def _grow(self, empty: bool, mtu: int) -> None:
        # Grow slowly at first after heavy loss: a shallow buffer overflows before it shows as delay.
        self._calm = min(self._calm + 1, CALM_ROUNDS)
        step = (self.size // 16 if empty else 0) * self._calm // CALM_ROUNDS + mtu // 4
        self.size = min(self.size + (self.size if self._doubling else step), SPAN)

    def _shrink(self, factor: float, mtu: int) -> None:
        self._doubling = False
        size: int = int(self.size * factor)
        self.size = max(size, MIN_DATAGRAMS * mtu)
