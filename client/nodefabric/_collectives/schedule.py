# compile: cython
"""The interface that collective algorithms are written against. Nothing here does I/O.

A schedule is a generator that starts sends and receives through an `Executor`, and gets a ticket for each.
`yield ticket` waits for that transfer. `yield None` waits for all started transfers, and so does returning.
A schedule touches bytes only through its executor, so that `tracing` can record what it does.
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


class Executor:
    """Carries out one collective's steps. Messages between two ranks match in the order they are started."""

    layout: Layout

    def send(self, rank: int, data: Memory) -> Ticket:
        raise NotImplementedError

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        """With no buffer, the message may have any size."""
        raise NotImplementedError

    def payload(self, ticket: Ticket) -> Memory:
        """The bytes that a finished receive brought. The schedule may overwrite them."""
        raise NotImplementedError

    def new_buffer(self, size: int) -> Memory:
        return allocate(size)

    def copy(self, data: Memory, target: Memory) -> None:
        """Copy `data` to the start of `target`."""
        target.copy(0, data, 0, data.size)

    def note(self, size: int, notice: Memory) -> None:
        """Write `size` into a notice, the message with which ranks compare sizes (see `agreement`)."""
        notice.copy(0, zeroed(notice.size), 0, notice.size)
        notice.put(0, size)

    def expect(self, size: int, notice: Memory) -> None:
        """Raise unless a received notice holds `size`."""
        if notice.get(0) != size:
            raise SizeMismatch(notice.get(0), size)

    def combine(self, reduction: Reduction, left: Memory, right: Memory) -> Memory:
        return reduction.apply(left, right)

    def deliver(self, data: Memory, target: Memory | None) -> Memory:
        """Copy `data` to `target`, checking its size as a receive would. With no target, return `data`."""
        if target is None or target is data:
            return data
        if data.size != target.size:
            raise SizeMismatch(data.size, target.size)
        self.copy(data, target)
        return target

    def clone(self, data: Memory) -> Memory:
        return self.deliver(data, self.new_buffer(data.size))

    def new_buffer_for(self, reduction: Reduction, operand: Memory, members: Sequence[int]) -> Memory | None:
        """A buffer for the combined operands of `members`, or None if their size is not known."""
        size: int = 0
        if reduction.sizes is None:
            return self.new_buffer(operand.size) if reduction.itemsize else None
        for member in members:
            size += reduction.sizes[member]
        return self.new_buffer(size)


class Reduction:
    """An associative operation on spans of bytes.

    `combine(left, right)` returns the result. It may overwrite `right` to hold it, but never `left`.
    Operands may be cut at multiples of `itemsize`. An `itemsize` of 0 means that they cannot be cut and may
    differ in size, as pickles do. If `combine` concatenates, `sizes` may give each member's operand size.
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
