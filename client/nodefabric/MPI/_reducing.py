"""The collectives that combine buffers, as definitions for `_forms`."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Any

from fabric_core.native.memory import allocate, borrow
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Schedule
from nodefabric._collectives.spans import shares
from nodefabric._collectives.team import Plan, Run
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._data import Data
from nodefabric.MPI._moving import in_place
from nodefabric.MPI._op import SUM, Op, check_alike
from nodefabric.MPI._specs import message


def _operands(sendbuf: Any, recvbuf: Any) -> tuple[Data, Data]:
    target = message(recvbuf, True)
    if in_place(sendbuf):
        return target, target
    source = message(sendbuf, False)
    check_alike(source, target, target.count)
    return source, target


def Reduce(communicator: Communicator, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Plan[None]:
    source, target = (
        _operands(sendbuf, recvbuf) if communicator.is_root(root) else (message(sendbuf, False), None)
    )
    reduction = op._on(source.typemap)

    def schedule(run: Run) -> Schedule[None]:
        result = yield from algorithms.reduce(
            run, source.packed(), target.receive_buffer() if target else None, reduction, root
        )
        if target and result:
            target.finish_receive(result)

    return schedule


def Allreduce(communicator: Communicator, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan[None]:
    source, target = _operands(sendbuf, recvbuf)
    reduction = op._on(source.typemap)

    def schedule(run: Run) -> Schedule[None]:
        target.finish_receive(
            (yield from algorithms.allreduce(run, source.packed(), target.receive_buffer(), reduction))
        )

    return schedule


def Scan(communicator: Communicator, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan[None]:
    return _scan(*_operands(sendbuf, recvbuf), op, inclusive=True)


def Exscan(communicator: Communicator, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan[None]:
    """Rank 0's receive buffer is left as it is, and may be None."""
    if communicator.rank == 0 and recvbuf is None:
        return _scan(message(sendbuf, False), None, op, inclusive=False)
    return _scan(*_operands(sendbuf, recvbuf), op, inclusive=False)


def _scan(source: Data, target: Data | None, op: Op, inclusive: bool) -> Plan[None]:
    reduction = op._on(source.typemap)

    def schedule(run: Run) -> Schedule[None]:
        buffer = target.receive_buffer() if target else None
        result = yield from algorithms.scan(run, source.packed(), buffer, reduction, inclusive)
        if target and result:
            target.finish_receive(result)

    return schedule


def Reduce_scatter_block(communicator: Communicator, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Plan[None]:
    target = message(recvbuf, True, communicator.size if in_place(sendbuf) else 1)
    source = target if in_place(sendbuf) else message(sendbuf, False, communicator.size)
    return _reduce_scatter(
        communicator, source, target, [source.count // communicator.size] * communicator.size, op
    )


def Reduce_scatter(
    communicator: Communicator,
    sendbuf: Any,
    recvbuf: Any,
    recvcounts: Sequence[int] | None = None,
    op: Op = SUM,
) -> Plan[None]:
    """Without `recvcounts`, each rank gets as many items as its receive buffer holds."""
    target = message(recvbuf, True)
    source = target if in_place(sendbuf) else message(sendbuf, False)

    def schedule(run: Run) -> Schedule[None]:
        counts = allocate(8 * communicator.size)
        yield from algorithms.allgather(
            run, borrow(target.count.to_bytes(8, "little")), shares(counts, communicator.size)
        )
        yield from _reduce_scatter(
            communicator, source, target, [counts.get(8 * rank) for rank in range(communicator.size)], op
        )(run)

    return (
        schedule
        if recvcounts is None
        else _reduce_scatter(communicator, source, target, list(map(index, recvcounts)), op)
    )


def _reduce_scatter(
    communicator: Communicator, source: Data, target: Data, counts: list[int], op: Op
) -> Plan[None]:
    if len(counts) != communicator.size or min(counts) < 0:
        raise ValueError(
            f"expected a count of at least 0 for each of {communicator.size} ranks, not {counts}"
        )
    check_alike(source, target, sum(counts))
    own_count = counts[communicator.rank]
    if target is not source and target.count != own_count:
        raise ValueError(f"the receive buffer has {target.count} items, but this rank's share is {own_count}")
    reduction = op._on(source.typemap)
    sizes = [count * source.typemap.size for count in counts]

    def schedule(run: Run) -> Schedule[None]:
        share = target.receive_buffer().part(0, sizes[communicator.rank])
        yield from algorithms.reduce_scatter(run, source.packed(), sizes, share, reduction)
        target.finish_receive(share)

    return schedule
