# compile: cython
"""What a collective algorithm is written in. Nothing here does I/O.

A schedule is a generator that starts sends and receives through a `Post`. A bare `yield` waits for all
that it has started, and `yield ticket` for that one alone. What is left when it returns is waited for too.
It touches bytes only through the `Post`, so that `tracing` can record what it does.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from fabric_core.native.memory import Memory, allocate, zeroed
from nodefabric._collectives.layout import Layout
from nodefabric._collectives.spans import SizeMismatch
from nodefabric._libnf.core import Reducer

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

    def room(self, size: int) -> Memory:
        return allocate(size)

    def copy(self, data: Memory, target: Memory) -> None:
        """To the start of `target`."""
        target.copy(0, data, 0, data.size)

    def note(self, size: int, notice: Memory) -> None:
        notice.copy(0, zeroed(notice.size), 0, notice.size)
        notice.put(0, size)

    def expect(self, size: int, notice: Memory) -> None:
        if notice.get(0) != size:
            raise SizeMismatch(notice.get(0), size)

    def combine(self, reduction: Reduction, left: Memory, right: Memory) -> Memory:
        return reduction.apply(left, right)

    def place(self, data: Memory, target: Memory | None) -> Memory:
        """Copy `data` to `target`, if there is one, as a receive would."""
        if target is None or target is data:
            return data
        if data.size != target.size:
            raise SizeMismatch(data.size, target.size)
        self.copy(data, target)
        return target

    def clone(self, data: Memory) -> Memory:
        return self.place(data, self.room(data.size))

    def room_for(self, reduction: Reduction, operand: Memory, members: Sequence[int]) -> Memory | None:
        """A buffer for the combined operands of other members, if its size is known."""
        size: int = 0
        if reduction.sizes is None:
            return self.room(operand.size) if reduction.itemsize else None
        for member in members:
            size += reduction.sizes[member]
        return self.room(size)


class Reduction:
    """An associative operation on spans of bytes.

    `combine(left, right)` returns the result. It may overwrite `right` to hold it, but never `left`.
    Operands may be cut at multiples of `itemsize`; 0 says that they cannot be cut and differ in size.
    If those only add up, `sizes` may give each member's.
    """

    def __init__(
        self,
        combine: Callable[[Memory, Memory], Memory],
        itemsize: int = 0,
        commutative: bool = False,
        sizes: Mapping[int, int] | None = None,
    ) -> None:
        self.combine = combine
        self.itemsize = itemsize
        self.commutative = commutative
        self.sizes = sizes
        self.reducer: Reducer | None = combine if isinstance(combine, Reducer) else None

    def apply(self, left: Memory, right: Memory) -> Memory:
        if self.itemsize and left.size != right.size:
            raise SizeMismatch(min(left.size, right.size), max(left.size, right.size))
        return self.combine(left, right)
