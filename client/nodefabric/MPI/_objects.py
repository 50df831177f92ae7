"""The collectives on pickled objects, as definitions for `_forms`. Objects are combined in rank order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fabric_core.native.memory import Memory
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Reduction, Schedule
from nodefabric._collectives.team import Plan, Run
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._op import SUM
from nodefabric.MPI._pickle import dumped, loaded

Function = Callable[[Any, Any], Any]


def one_object(schedule: Schedule[Memory | None]) -> Schedule[Any]:
    pickled = yield from schedule
    yield None  # if unpickling fails here, the other ranks still get what they wait for
    return loaded(pickled)


def many_objects(schedule: Schedule[list[Memory]]) -> Schedule[list[Any]]:
    pickles = yield from schedule
    yield None
    return list(map(loaded, pickles))


def dumped_each(objects: Iterable[Any] | None, count: int) -> list[Memory]:
    pickles = list(map(dumped, [None] * count if objects is None else objects))
    if len(pickles) != count:
        raise ValueError(f"expected {count} objects, one for each rank, not {len(pickles)}")
    return pickles


def _reduction(op: Function) -> Reduction:
    return Reduction(lambda left, right: dumped(op(loaded(left), loaded(right))))


def bcast(communicator: Communicator, obj: Any = None, root: int = 0) -> Plan[Any]:
    pickled = dumped(obj) if communicator.is_root(root) else None
    return lambda run: one_object(algorithms.broadcast_unsized(run, pickled, root))


def gather(communicator: Communicator, sendobj: Any, root: int = 0) -> Plan[Any]:
    pickled, targets = dumped(sendobj), [None] * communicator.size if communicator.is_root(root) else []

    def schedule(run: Run) -> Schedule[Any]:
        return (yield from many_objects(algorithms.gather(run, pickled, targets, root))) or None

    return schedule


def scatter(communicator: Communicator, sendobj: Iterable[Any] | None = None, root: int = 0) -> Plan[Any]:
    pickles = dumped_each(sendobj, communicator.size) if communicator.is_root(root) else []
    return lambda run: one_object(algorithms.scatter(run, pickles, None, root))


def allgather(communicator: Communicator, sendobj: Any) -> Plan[list[Any]]:
    pickled = dumped(sendobj)
    return lambda run: many_objects(algorithms.allgather_unsized(run, pickled))


def alltoall(communicator: Communicator, sendobj: Iterable[Any] | None) -> Plan[list[Any]]:
    pickles = dumped_each(sendobj, communicator.size)
    return lambda run: many_objects(algorithms.alltoallv(run, pickles, [None] * communicator.size))


def reduce(communicator: Communicator, sendobj: Any, op: Function = SUM, root: int = 0) -> Plan[Any]:
    communicator.is_root(root)
    pickled = dumped(sendobj)
    return lambda run: one_object(algorithms.reduce(run, pickled, None, _reduction(op), root))


def allreduce(communicator: Communicator, sendobj: Any, op: Function = SUM) -> Plan[Any]:
    pickled = dumped(sendobj)
    return lambda run: one_object(algorithms.allreduce(run, pickled, None, _reduction(op)))


def scan(communicator: Communicator, sendobj: Any, op: Function = SUM) -> Plan[Any]:
    pickled = dumped(sendobj)
    return lambda run: one_object(algorithms.scan(run, pickled, None, _reduction(op), inclusive=True))


def exscan(communicator: Communicator, sendobj: Any, op: Function = SUM) -> Plan[Any]:
    pickled = dumped(sendobj)
    return lambda run: one_object(algorithms.scan(run, pickled, None, _reduction(op), inclusive=False))
