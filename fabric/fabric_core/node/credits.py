# compile: cython
"""The two limits on unreceived messages: a sender's budget, and the credit that a receiver grants.

The budget decides whether a send may return before it is received. Credit decides whether the payload then
travels with its envelope or waits in the sender's daemon. A RELEASE frame gives back both.
"""

from __future__ import annotations

from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import CREDIT_POOL, FREE_PAYLOAD, KIB, MAX_BUFFERED, MAX_GRANT, PROMISED_BYTES
from fabric_core.native.memory import fence
from fabric_core.node.arena import Arena
from fabric_core.ring.layout import (
    MESSAGE_COST,
    REFUNDED_BYTES,
    REFUNDED_COUNT,
    TINY,
    WANTS_REFUND,
)
from fabric_core.ring.records import ROOM

FIRST_GRANT: Final = 256 * KIB


def cost(size: int) -> int:
    """The credit that a payload takes."""
    return size if size > FREE_PAYLOAD else 0


class Budget:
    """One endpoint's sends that have returned and are not yet received."""

    def __init__(self, arena: Arena, eager_limit: int) -> None:
        self.eager_limit = eager_limit
        self.count = 0
        self.size = 0
        self.refunded_count = 0  # a running total; the client subtracts it from its own total of sends
        self.refunded_size = 0
        self._arena = arena

    def charge(self, size: int) -> None:
        """Count a buffered send. The client keeps the same count, so only a broken client goes over."""
        room = self.size < PROMISED_BYTES or self._stretches(size)
        if size > self.eager_limit or self.count >= MAX_BUFFERED or not room:
            raise ProtocolError(f"a buffered send of {size} bytes is over the endpoint's budget")
        self.count += 1
        self.size += size

    def _stretches(self, size: int) -> bool:
        """Whether a send fits the part of the budget beyond `PROMISED_BYTES`, which grows with the arena.

        Holding back a tiny message saves no memory, so tiny messages get a larger allowance.
        """
        if size <= TINY:
            return self.size < self._arena.size // 8 and self.count * MESSAGE_COST < self._arena.size
        return self.size + self.count * MESSAGE_COST < self._arena.size // 8

    def refund(self, count: int, size: int) -> None:
        self.count -= count
        self.size -= size
        self.refunded_count += count
        self.refunded_size += size
        header = self._arena.memory
        if header.size:
            header.publish(REFUNDED_BYTES, self.refunded_size)
            header.publish(REFUNDED_COUNT, self.refunded_count)
            # The client sets WANTS_REFUND and then reads the refunds. With a fence on each side, at least one
            # side sees the other's write.
            fence()
            if header.acquire(WANTS_REFUND) and header.exchange(WANTS_REFUND, 0):
                self._arena.writer().tell(ROOM, 0, 0)


class CreditPool:
    """The credit that a node has yet to grant."""

    def __init__(self) -> None:
        self.left: int = CREDIT_POOL


class Grant:
    """The bytes of payload that one peer may send to one local endpoint without being asked."""

    def __init__(self, pool: CreditPool, size: int) -> None:
        self.size = size
        self.starved = False  # the peer has had to hold a payload back for want of credit
        self._pool = pool
        pool.left -= size

    def grow(self) -> int:
        """Make the first grant or double the grant, and return the increase.

        Once half of the pool is granted, only small first grants are made.
        """
        if self._pool.left > CREDIT_POOL // 2:
            more = min(self.size or FIRST_GRANT, MAX_GRANT - self.size)
        else:
            more = 0 if self.size else self._pool.left // 8192
        self.starved = False
        self.size += more
        self._pool.left -= more
        return more

    def revoke(self) -> None:
        self._pool.left += self.size
        self.size = 0
