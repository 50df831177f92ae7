"""Tells a peer to which there is no route from one that is slow, or whose cable is out for a moment."""

import math
from collections.abc import Sequence
from typing import Final

from fabricd.rails.base import HANDSHAKE_TIMEOUT, UNROUTED

ONLY_LOOPBACK: Final = "this node has only loopback rails"
OTHER_VERSION: Final = "this node has no rail of that IP version"
_DEAD_ENDS: Final = (*UNROUTED.values(), ONLY_LOOPBACK, OTHER_VERSION)


def is_dead_end(reason: str) -> bool:
    """Whether a dial failed for want of a route, on every rail and at every address that it tried."""
    return all(any(words in part for words in _DEAD_ENDS) for part in reason.split("; "))


class DeadEnds:
    """Measures how long every dial to one peer has failed for lack of a route."""

    def __init__(self, peer_timeout: float) -> None:
        self._peer_timeout = peer_timeout
        self._first = self._latest = -math.inf

    def persist(self, reasons: Sequence[str], pause: float, now: float) -> bool:
        """Whether there has been no route for longer than `peer_timeout`. Call it when a dial fails.

        `reasons` has the latest outcome of each dial, and `pause` is the time between dials.
        """
        if not reasons or not all(map(is_dead_end, reasons)):
            self._latest = -math.inf
            return False
        if now - self._latest > pause + HANDSHAKE_TIMEOUT:  # a gap in the dials may have hidden a route
            self._first = now
        self._latest = now
        # A route that returns at the last moment is found only by the dial after it.
        return now - self._first > self._peer_timeout + 2 * pause
