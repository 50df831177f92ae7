"""Collectives for a guarded team, in which ranks that disagree on the size raise.

A small buffer travels whole, so its receiver sees a wrong size. Bulk travels in pieces and along other trees,
so its ranks first compare sizes. They do that with notices that take the very paths of a small buffer: a rank
with a small one then meets a message of the wrong size, and waits for nobody in vain.
"""

from __future__ import annotations

from struct import Struct

from fabric_core.native.memory import Memory, borrow
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Post, Reduction, Schedule
from nodefabric._collectives.spans import NOTICE_SIZE, SizeMismatch
from nodefabric._core import Reducer

NOTICE = Struct(f"qq{NOTICE_SIZE - 16}x")  # a size and its negative, whose maxima give the range of all sizes


def _maximum() -> Reduction:
    reducer = Reducer.find("max", "i8")
    assert reducer is not None
    return Reduction(reducer, 8, commutative=True)


MAXIMUM = _maximum()


def broadcast(post: Post, data: Memory, root: int) -> Schedule[Memory]:
    if _needs_notice(data):
        yield from algorithms.broadcast(post, borrow(bytearray(NOTICE_SIZE), True), root)
        yield from _compare(post, data.size)
    return (yield from algorithms.broadcast(post, data, root))


def allreduce(
    post: Post, data: Memory, reduction: Reduction, scratch: Memory | None = None
) -> Schedule[Memory]:
    """In place."""
    if _needs_notice(data):
        yield from _compare(post, data.size)
    return (yield from algorithms.allreduce(post, data, data, reduction, scratch))


def _needs_notice(data: Memory) -> bool:
    """A buffer that is just as large as a notice would take one for its data."""
    return data.size > algorithms.BULK or data.size == NOTICE_SIZE


def _compare(post: Post, size: int) -> Schedule[None]:
    notice = bytearray(NOTICE.pack(size, -size))
    memory = borrow(notice, True)
    yield from algorithms.allreduce(post, memory, memory, MAXIMUM)
    largest, negated_smallest = NOTICE.unpack(notice)
    if largest != -negated_smallest:
        raise SizeMismatch(largest if largest != size else -negated_smallest, size)
