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
from nodefabric.MPI._channel import Channel
from nodefabric.MPI._data import Data
from nodefabric.MPI._specs import assorted, message, vector


def in_place(spec: Any) -> bool:
    return spec is IN_PLACE or spec is None


class Blocks:
    """One buffer's block for each rank: either equal parts of one message, or a message each."""

    def __init__(self, messages: Sequence[Data], count: int) -> None:
        self._messages, self._count = messages, count
        self._memories: list[Memory] = []

    def packed(self) -> list[Memory]:
        return self._cut([data.packed() for data in self._messages])

    def copied(self) -> list[Memory]:
        return self._cut([data.copied() for data in self._messages])

    def room(self) -> list[Memory]:
        return self._cut([data.room() for data in self._messages])

    def _cut(self, memories: list[Memory]) -> list[Memory]:
        self._memories = memories
        return memories if len(memories) == self._count else shares(memories[0], self._count)

    def settle(self) -> None:
        for data, memory in zip(self._messages, self._memories, strict=True):
            data.settle(memory)


Reader = Callable[[Any, bool, int], Blocks]


def equal_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks([message(spec, writable, count)] if count else [], count)


def vector_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks(vector(spec, writable, count), count)


def assorted_blocks(spec: Any, writable: bool, count: int) -> Blocks:
    return Blocks(assorted(spec, writable, count), count)


def Barrier(channel: Channel) -> Plan[None]:
    return algorithms.barrier


def Bcast(channel: Channel, buf: Any, root: int = 0) -> Plan[None]:
    sending = channel.is_root(root)
    data = message(buf, not sending)

    def schedule(run: Run) -> Schedule[None]:
        received = yield from algorithms.broadcast(run, data.packed() if sending else data.room(), root)
        if not sending:
            data.settle(received)

    return schedule


def Gather(channel: Channel, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _gather(channel, sendbuf, recvbuf, root, equal_blocks)


def Gatherv(channel: Channel, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _gather(channel, sendbuf, recvbuf, root, vector_blocks)


def _gather(channel: Channel, sendbuf: Any, recvbuf: Any, root: int, read: Reader) -> Plan[None]:
    blocks = read(recvbuf, True, channel.size) if channel.is_root(root) else None
    own = None if blocks and in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        targets = [] if blocks is None else blocks.room() if own else blocks.packed()
        yield from algorithms.gather(run, own.packed() if own else targets[root], targets, root)
        if blocks:
            blocks.settle()

    return schedule


def Scatter(channel: Channel, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _scatter(channel, sendbuf, recvbuf, root, equal_blocks)


def Scatterv(channel: Channel, sendbuf: Any, recvbuf: Any, root: int = 0) -> Plan[None]:
    return _scatter(channel, sendbuf, recvbuf, root, vector_blocks)


def _scatter(channel: Channel, sendbuf: Any, recvbuf: Any, root: int, read: Reader) -> Plan[None]:
    blocks = read(sendbuf, False, channel.size) if channel.is_root(root) else None
    own = None if blocks and in_place(recvbuf) else message(recvbuf, True)

    def schedule(run: Run) -> Schedule[None]:
        received = yield from algorithms.scatter(
            run, blocks.packed() if blocks else [], own.room() if own else None, root
        )
        if own:
            own.settle(received)

    return schedule


def Allgather(channel: Channel, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    target = message(recvbuf, True, channel.size)
    own = None if in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        room = target.room() if own else target.packed()
        yield from algorithms.allgather_into(run, own.packed() if own else None, room)
        target.settle(room)

    return schedule


def Allgatherv(channel: Channel, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    blocks = vector_blocks(recvbuf, True, channel.size)
    own = None if in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        targets = blocks.room() if own else blocks.packed()
        yield from algorithms.allgather(run, own.packed() if own else targets[channel.rank], targets)
        blocks.settle()

    return schedule


def Alltoall(channel: Channel, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    target = message(recvbuf, True, channel.size)
    source = None if in_place(sendbuf) else message(sendbuf, False, channel.size)

    def schedule(run: Run) -> Schedule[None]:
        room = target.room()
        yield from algorithms.alltoall(run, source.packed() if source else target.copied(), room)
        yield None
        target.settle(room)

    return schedule


def Alltoallv(channel: Channel, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    sources = None if in_place(sendbuf) else vector_blocks(sendbuf, False, channel.size)
    return _alltoall(sources, vector_blocks(recvbuf, True, channel.size))


def Alltoallw(channel: Channel, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    sources = None if in_place(sendbuf) else assorted_blocks(sendbuf, False, channel.size)
    return _alltoall(sources, assorted_blocks(recvbuf, True, channel.size))


def _alltoall(sources: Blocks | None, targets: Blocks) -> Plan[None]:
    def schedule(run: Run) -> Schedule[None]:
        yield from algorithms.alltoallv(
            run, sources.packed() if sources else targets.copied(), targets.room()
        )
        targets.settle()

    return schedule
