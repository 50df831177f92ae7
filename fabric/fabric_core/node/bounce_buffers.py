# compile: cython
"""The pieces of an arena that matched transfers pass through, and what they cost the arena's user."""

from __future__ import annotations

from typing import Final

from fabric_core.limits import FLOW_WINDOW, KIB, MAX_CHUNK
from fabric_core.ring.layout import BOUNCE_BUFFERS

FIRST_BUFFERS: Final = 2  # of each pool, which an endpoint has however little room its user has left


class Account:
    """The shared memory that one user can have touched: rings, pieces and regions."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


def bounce_size(arena_size: int) -> int:
    """Large enough to be cheap, and small enough that many transfers get one."""
    size: int = MAX_CHUNK
    while size > 16 * KIB and size * 128 > arena_size:
        size //= 2
    return size


def least_charge(arena_size: int) -> int:
    """What opening an endpoint costs."""
    return BOUNCE_BUFFERS + 2 * FIRST_BUFFERS * bounce_size(arena_size)


class BounceBuffers:
    """Half of an arena's pieces. Each is charged to the account when it is first needed."""

    def __init__(self, account: Account, arena_size: int, half: int) -> None:
        self.buffer_size: int = bounce_size(arena_size)
        self.count: int = (arena_size - BOUNCE_BUFFERS) // self.buffer_size // 2
        self.start: int = BOUNCE_BUFFERS + half * self.count * self.buffer_size
        self.charged = 0
        self.claims = 0  # pieces in use, or needed by strides that are on their way
        self.free: list[int] = []  # a stack: the piece used last is the one still in cache
        self._account = account
        self.extend_to(min(FIRST_BUFFERS, self.count))

    def extend_to(self, charged: int) -> None:
        while self.charged < charged:
            self.free.insert(0, self.start + self.charged * self.buffer_size)
            self.charged += 1
            self._account.used += self.buffer_size

    def has_room(self, held: int) -> bool:
        """For a flow that has `held` claims. Some is kept for flows with none, which others must not stop."""
        if held and (2 * self.claims >= self.count or held * self.buffer_size >= FLOW_WINDOW):
            return False
        needed = self.claims + (2 if held else 1)
        # Half of a user's memory is left for what it cannot do without: endpoints, regions and messages.
        if needed <= self.count and 2 * self._account.used < self._account.limit:
            self.extend_to(min(needed, self.charged + 1))
        return needed <= self.charged
