"""The collectives that move buffers, as definitions for `_forms`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Schedule
from nodefabric._collectives.spans import shares
from nodefabric._collectives.team import Plan, Run
from nodefabric.MPI._buffer import IN_PLACE
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._data import Data
from nodefabric.MPI._specs import assorted, message, vector


def in_place(spec: Any) -> bool:
    return spec is IN_PLACE or spec is None


class Blocks:
    """A buffer with a block for each rank: either equal parts of one message, or one message per rank."""

    def __init__(self, messages: Sequence[Data], count: int) -> None:
        self._messages, self._count = messages, count
        self._memories: list[Memory] = []

    def packed(self) -> list[Memory]:
        return self._cut([data.packed() for data in self._messages])

    def copied(self) -> list[Memory]:
        return self._cut([data.copied() for data in self._messages])

    def receive_buffer(self) -> list[Memory]:
        return self._cut([data.receive_buffer() for data in self._messages])

    def _cut(self, memories: list[Memory]) -> list[Memory]:
        self._memories = memories
        return memories if len(memories) == self._count else shares(memories[0], self._count)

    def finish_receive(self) -> None:
        for data, memory in zip(self._messages, self._memories, strict=True):
            data.finish_receive(memory)


Reader = Callable[[Any, bool, int], Blocks]


def equal_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks([message(spec, writable, count)] if count else [], count)


def vector_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks(vector(spec, writable, count), count)


def assorted_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks(assorted(spec, writable, count), count)


def Barrier(communicator: Communicator) -> Plan[None]:
    return algorithms.barrier


def Bcast(communicator: Communicator, buf: Any, root: int = 0) -> Plan[None]:
    sending = communicator.is_root(root)
    data = message(buf, not sending)

    def schedule(run: Run) -> Schedule[None]:
        received = yield from algorithms.broadcast(
            run, data.packed() if sending else data.receive_buffer(), root
        )
        if not sending:
            data.finish_receive(received)

    return schedule


def Gather(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _gather(communicator, sendbuf, recvbuf, root, equal_blocks)


def Gatherv(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _gather(communicator, sendbuf, recvbuf, root, vector_blocks)


def _gather(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int, read: Reader) -> Plan[None]:
    blocks = read(recvbuf, True, communicator.size) if communicator.is_root(root) else None
    own = None if blocks and in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        targets = [] if blocks is None else blocks.receive_buffer() if own else blocks.packed()
        yield from algorithms.gather(run, own.packed() if own else targets[root], targets, root)
        if blocks:
            blocks.finish_receive()

    return schedule


def Scatter(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _scatter(communicator, sendbuf, recvbuf, root, equal_blocks)


def Scatterv(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _scatter(communicator, sendbuf, recvbuf, root, vector_blocks)


def _scatter(communicator: Communicator, sendbuf: Any, recvbuf: Any, root: int, read: Reader) -> Plan[None]:
    blocks = read(sendbuf, False, communicator.size) if communicator.is_root(root) else None
    own = None if blocks and in_place(recvbuf) else message(recvbuf, True)

    def schedule(run: Run) -> Schedule[None]:
        received = yield from algorithms.scatter(
            run, blocks.packed() if blocks else [], own.receive_buffer() if own else None, root
        )
        if own:
            own.finish_receive(received)

    return schedule


def Allgather(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    target = message(recvbuf, True, communicator.size)
    own = None if in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        buffer = target.receive_buffer() if own else target.packed()
        yield from algorithms.allgather_into(run, own.packed() if own else None, buffer)
        target.finish_receive(buffer)

    return schedule


def Allgatherv(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    blocks = vector_blocks(recvbuf, True, communicator.size)
    own = None if in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        targets = blocks.receive_buffer() if own else blocks.packed()
        yield from algorithms.allgather(run, own.packed() if own else targets[communicator.rank], targets)
        blocks.finish_receive()

    return schedule


def Alltoall(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    target = message(recvbuf, True, communicator.size)
    source = None if in_place(sendbuf) else message(sendbuf, False, communicator.size)

    def schedule(run: Run) -> Schedule[None]:
        buffer = target.receive_buffer()
        yield from algorithms.alltoall(run, source.packed() if source else target.copied(), buffer)
        yield None
        target.finish_receive(buffer)

    return schedule


def Alltoallv(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    sources = None if in_place(sendbuf) else vector_blocks(sendbuf, False, communicator.size)
    return _alltoall(sources, vector_blocks(recvbuf, True, communicator.size))


def Alltoallw(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    sources = None if in_place(sendbuf) else assorted_blocks(sendbuf, False, communicator.size)
    return _alltoall(sources, assorted_blocks(recvbuf, True, communicator.size))


def _alltoall(sources: Blocks | None, targets: Blocks) -> Plan[None]:
    def schedule(run: Run) -> Schedule[None]:
        yield from algorithms.alltoallv(
            run, sources.packed() if sources else targets.copied(), targets.receive_buffer()
        )
        targets.finish_receive()

    return schedule
