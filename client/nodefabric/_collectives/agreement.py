"""Lets the ranks of a collective find out that they disagree on its size.

A small buffer travels as one message, so its receiver sees a wrong size. A bulk buffer travels in segments,
and between other pairs of ranks. A segment could then be taken for a whole buffer, or ranks that chose
different algorithms could wait for each other for ever.

So a rank with a bulk buffer first runs the small algorithm, and sends a *notice* of its size instead of each
message. A rank with a small buffer then gets a message of the wrong size. A rank with a bulk buffer of
another size gets a notice that differs from its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._collectives.schedule import EMPTY, Executor, Schedule, Ticket
from nodefabric._collectives.spans import NOTICE_SIZE


class SizeCheck(Executor):
    """Runs an algorithm on empty buffers, and sends a notice instead of each of its messages."""

    def __init__(self, executor: Executor, size: int) -> None:
        self.layout = executor.layout
        self._executor, self._size = executor, size
        self._notice = executor.new_buffer(NOTICE_SIZE)
        self._unchecked: dict[int, Ticket] = {}  # receives whose notices are yet to be compared, by `id`
        executor.note(size, self._notice)

    def send(self, rank: int, data: Memory) -> Ticket:
        return self._executor.send(rank, self._notice)

    def receive(self, rank: int, buffer: Memory | None) -> Ticket:
        ticket = self._executor.receive(rank, self._executor.new_buffer(NOTICE_SIZE))
        self._unchecked[id(ticket)] = ticket
        return ticket

    def payload(self, ticket: Ticket) -> Memory:
        return EMPTY

    def wait(self, ticket: Ticket | None) -> Schedule[None]:
        yield ticket
        for key in list(self._unchecked) if ticket is None else [id(ticket)]:
            if key in self._unchecked:
                self._executor.expect(self._size, self._executor.payload(self._unchecked.pop(key)))


def agree(executor: Executor, size: int, small: Callable[[Executor], Schedule[Any]]) -> Schedule[None]:
    """Raise `SizeMismatch` unless each rank whose data `small` would bring here has the same `size`."""
    check = SizeCheck(executor, size)
    for ticket in small(check):
        yield from check.wait(ticket)
    yield from check.wait(None)


def must_agree(bulk: bool, block: int, most_blocks: int = 1) -> bool:
    """Whether a rank must call `agree`, since the sizes of its messages alone could hide a mismatch.

    That holds for bulk, for unequal blocks (a negative `block`, from `summary`), and if a message of up to
    `most_blocks` blocks can be exactly as large as a notice, so that another rank would take it for one.
    """
    if bulk or block < 0:
        return True
    return block > 0 and NOTICE_SIZE % block == 0 and block * most_blocks >= NOTICE_SIZE


def summary(sizes: Sequence[int]) -> int:
    """The size of equal blocks, or else a negative digest of all their sizes."""
    return sizes[0] if min(sizes) == max(sizes) else -1 - hash(tuple(sizes)) % (1 << 62)
