# compile: cython
"""What a collective algorithm is written in. Nothing here does I/O.

A schedule is a generator that starts sends and receives through a `Post`. A bare `yield` waits for all
that it has started, and `yield ticket` for that one alone. What is left when it returns is waited for too.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from fabric_core.native.memory import Memory, allocate
from nodefabric._collectives.layout import Layout
from nodefabric._collectives.spans import SizeMismatch

Result = TypeVar("Result")
Ticket: TypeAlias = Any
Schedule: TypeAlias = Generator[Ticket | None, None, Result]

EMPTY = allocate(0)


class Post:
    """Carries the messages of one collective. Those between two ranks match in the order started."""

    layout: Layout

    def send(self, rank: int, data: Memory) -> Ticket:
        raise NotImplementedError

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        """With no buffer, the message may have any size."""
        raise NotImplementedError

    def payload(self, ticket: Ticket) -> Memory:
        """What a finished receive brought, which may be overwritten."""
        raise NotImplementedError


class Reduction:
    """An associative operation on spans of bytes.

    `combine(left, right)` returns the result. It may overwrite `right` to hold it, but never `left`.
    Operands may be cut at multiples of `itemsize`; 0 says that they cannot be cut and differ in size.
    """

    def __init__(
        self, combine: Callable[[Memory, Memory], Memory], itemsize: int = 0, commutative: bool = False
    ) -> None:
        self.combine = combine
        self.itemsize = itemsize
        self.commutative = commutative

    def room_for(self, operand: Memory) -> Memory | None:
        """A buffer for another rank's operand."""
        return allocate(operand.size) if self.itemsize else None

    def apply(self, left: Memory, right: Memory) -> Memory:
        if self.itemsize and left.size != right.size:
            raise SizeMismatch(min(left.size, right.size), max(left.size, right.size))
        return self.combine(left, right)
