"""The collectives of a joined endpoint. Its blocking and asyncio forms differ only in how they wait."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING, Any

from fabric_core.native.memory import Memory, borrow
from nodefabric._collectives import algorithms
from nodefabric._collectives.numeric import numeric
from nodefabric._collectives.schedule import Schedule
from nodefabric._collectives.team import Run, Team

if TYPE_CHECKING:
    from nodefabric._libnf.core import Contact, Core
    from nodefabric._types import Buffer

CONTEXT = 2
Call = tuple[Run, Schedule[Any]]


class Calls:
    """A call with a wrong argument raises before it takes a sequence number, so it can be tried again."""

    def __init__(self, core: Core, contacts: list[Contact], rank: int) -> None:
        self._team = Team(core, contacts, rank, CONTEXT, "the job")
        self._rank, self._size = rank, len(contacts)

    def barrier(self) -> Call:
        run = self._team.begin("barrier")
        return run, algorithms.barrier(run)

    def broadcast(self, buffer: Buffer, root: int) -> Call:
        if not 0 <= index(root) < self._size:
            raise ValueError(f"there is no rank {root} in a job of {self._size}")
        data = borrow(buffer, root != self._rank)
        run = self._team.begin("broadcast")
        return run, algorithms.broadcast(run, data, index(root))

    def allreduce(self, array: Buffer, op: str) -> Call:
        import numpy

        data, reduction = borrow(array, True), numeric(op, numpy.asarray(array).dtype)
        run = self._team.begin("allreduce")
        return run, algorithms.allreduce(run, data, data, reduction)

    def allgather(self, data: Buffer) -> Call:
        source = borrow(data)
        run = self._team.begin("allgather")
        return run, _views(algorithms.allgather_unsized(run, source), None)

    def alltoall(self, blocks: Sequence[Buffer]) -> Call:
        if len(blocks) != self._size:
            raise ValueError(f"expected a block for each of {self._size} ranks, not {len(blocks)}")
        sources = [borrow(block) for block in blocks]
        run = self._team.begin("alltoall")
        return run, _views(algorithms.alltoallv(run, sources, [None] * self._size), self._rank)


def _views(schedule: Schedule[list[Memory]], shared: int | None) -> Schedule[list[memoryview]]:
    """Give each block aligned memory of its own, by copying block `shared`, or all if that is None."""
    blocks = yield from schedule
    return [
        memoryview(block.clone(0, block.size) if shared in (None, rank) else block)
        for rank, block in enumerate(blocks)
    ]
