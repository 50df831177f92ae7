"""The collectives among the neighbours in a topology, as definitions for `_forms`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._collectives.patterns import exchange
from nodefabric._collectives.schedule import EMPTY, Schedule
from nodefabric._collectives.team import Plan, Run
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import CART, PROC_NULL
from nodefabric.MPI._moving import Reader, assorted_blocks, equal_blocks, vector_blocks
from nodefabric.MPI._objects import dumped_each, many_objects
from nodefabric.MPI._pickle import dumped
from nodefabric.MPI._shapes import Shape
from nodefabric.MPI._specs import message


def _swap(
    run: Run, shape: Shape, sources: Sequence[Memory], targets: Sequence[Memory | None]
) -> Schedule[list[Memory]]:
    sends = list(zip(shape.destinations, sources, strict=True))
    if shape.kind == CART:
        # In a ring of one or two, both neighbours are one rank, and what goes up must arrive as from below.
        sends = [sends[index ^ 1] for index in range(len(sends))]
    receives = [pair for pair in zip(shape.sources, targets, strict=True) if pair[0] != PROC_NULL]
    arrived = iter((yield from exchange(run, [pair for pair in sends if pair[0] != PROC_NULL], receives)))
    return [EMPTY if source == PROC_NULL else next(arrived) for source in shape.sources]


def _into(shape: Shape, sources: Callable[[], list[Memory]], recvbuf: Any, read: Reader) -> Plan[None]:
    targets = read(recvbuf, True, len(shape.sources))

    def schedule(run: Run) -> Schedule[None]:
        # The blocks of missing neighbours keep their contents.
        yield from _swap(
            run,
            shape,
            sources(),
            targets.packed() if PROC_NULL in shape.sources else targets.receive_buffer(),
        )
        targets.finish_receive()

    return schedule


def _allgather(shape: Shape, sendbuf: Any, recvbuf: Any, read: Reader) -> Plan[None]:
    data = message(sendbuf, False)
    return _into(shape, lambda: [data.packed()] * len(shape.destinations), recvbuf, read)


def _alltoall(shape: Shape, sendbuf: Any, recvbuf: Any, read: Reader) -> Plan[None]:
    return _into(shape, read(sendbuf, False, len(shape.destinations)).packed, recvbuf, read)


def Neighbor_allgather(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    return _allgather(communicator.topology, sendbuf, recvbuf, equal_blocks)


def Neighbor_allgatherv(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    return _allgather(communicator.topology, sendbuf, recvbuf, vector_blocks)


def Neighbor_alltoall(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    return _alltoall(communicator.topology, sendbuf, recvbuf, equal_blocks)


def Neighbor_alltoallv(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    return _alltoall(communicator.topology, sendbuf, recvbuf, vector_blocks)


def Neighbor_alltoallw(communicator: Communicator, sendbuf: Any, recvbuf: Any) -> Plan[None]:
    return _alltoall(communicator.topology, sendbuf, recvbuf, assorted_blocks)


def neighbor_allgather(communicator: Communicator, sendobj: Any) -> Plan[list[Any]]:
    return _objects(communicator.topology, [dumped(sendobj)] * len(communicator.topology.destinations))


def neighbor_alltoall(communicator: Communicator, sendobj: Iterable[Any]) -> Plan[list[Any]]:
    return _objects(communicator.topology, dumped_each(sendobj, len(communicator.topology.destinations)))


def _objects(shape: Shape, pickles: list[Memory]) -> Plan[list[Any]]:
    return lambda run: many_objects(_swap(run, shape, pickles, [None] * len(shape.sources)))
