# compile: cython
"""The bounce buffers of an arena, and what they cost the arena's user.

The daemon cannot reach a client's private memory, so a large payload is copied through these buffers.
"""

from __future__ import annotations

from typing import Final

from fabric_core.limits import FLOW_WINDOW, KIB, MAX_CHUNK
from fabric_core.ring.layout import BOUNCE_BUFFERS

FIRST_BUFFERS: Final = 2  # in each pool; an endpoint gets these even when its user is short of memory


class Account:
    """The shared memory that one user may have touched so far: rings, bounce buffers and regions."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def can_spare(self) -> bool:
        """Whether the user may have more of what only makes messages faster.

        That may take half of the limit. The rest is kept for endpoints, regions and messages.
        """
        return 2 * self.used < self.limit


def bounce_size(arena_size: int) -> int:
    """The size of a bounce buffer: as large as a chunk, but small enough that an arena has many."""
    size: int = MAX_CHUNK
    while size > 16 * KIB and size * 128 > arena_size:
        size //= 2
    return size


def least_charge(arena_size: int) -> int:
    """The bytes that a new endpoint costs its user's account."""
    return BOUNCE_BUFFERS + 2 * FIRST_BUFFERS * bounce_size(arena_size)


class BounceBuffers:
    """Half of an arena's bounce buffers: those for sending, or those for receiving.

    Each buffer is charged to the account when it is first needed.
    """

    def __init__(self, account: Account, arena_size: int, half: int) -> None:
        self.buffer_size: int = bounce_size(arena_size)
        self.count: int = (arena_size - BOUNCE_BUFFERS) // self.buffer_size // 2
        self.start: int = BOUNCE_BUFFERS + half * self.count * self.buffer_size
        self.charged = 0
        self.claims = 0  # buffers in use, or reserved for strides that are on their way
        self.free: list[int] = []  # a stack of offsets: the buffer used last is still in the cache
        self._account = account
        self.extend_to(min(FIRST_BUFFERS, self.count))

    def extend_to(self, charged: int) -> None:
        while self.charged < charged:
            self.free.insert(0, self.start + self.charged * self.buffer_size)
            self.charged += 1
            self._account.used += self.buffer_size

    def has_room(self, held: int) -> bool:
        """Whether a channel that already claims `held` buffers may claim one more.

        Some buffers are kept for channels that hold none, so that a busy channel cannot block them.
        """
        if held and (2 * self.claims >= self.count or held * self.buffer_size >= FLOW_WINDOW):
            return False
        needed = self.claims + (2 if held else 1)
        if needed <= self.count and self._account.can_spare():
            self.extend_to(min(needed, self.charged + 1))
        return needed <= self.charged
