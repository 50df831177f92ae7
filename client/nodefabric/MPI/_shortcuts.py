# compile: cython
"""The methods of a communicator that inner loops call, with no interpreted code on their common path.

The first call of a collective takes the general path, which compiles its schedule and caches it in the team.
If that plan ran directly on the program's arrays, it is moved to a `CallKey`, which is cheap to make. The
next call with arrays of the same sizes and types then finds the plan, and runs it at once.
"""

from __future__ import annotations

from typing import Any, Final

from fabric_core.limits import NEVER
from fabric_core.native.memory import Memory
from nodefabric._collectives.spans import SizeMismatch
from nodefabric._collectives.team import CachedPlan, Plan, Run
from nodefabric._errors import FabricError
from nodefabric._libnf.core import Contact
from nodefabric.MPI import _moving, _reducing
from nodefabric.MPI._buffer import IN_PLACE
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import _LARGEST_TAG, ANY_SOURCE, ANY_TAG
from nodefabric.MPI._op import SUM, Op
from nodefabric.MPI._operations import (
    STANDARD,
    CompletedReceive,
    Operation,
    StandardSend,
    receive,
    receive_plain,
    send,
)
from nodefabric.MPI._raw import HandleBase, SessionBase, new_handle
from nodefabric.MPI._request import Request
from nodefabric.MPI._session import session
from nodefabric.MPI._specs import item_type, plain_bytes
from nodefabric.MPI._status import Status

# Compiled code reads these faster than imported names.
_IN_PLACE: Final[object] = IN_PLACE
_REQUEST: Final[type[Request]] = Request
_SESSION: Final[SessionBase] = session
_NO_BUFFERS: Final[list[Any]] = []


class CallKey:
    """A collective on plain arrays. Equal calls have the same plan, and pass the same checks of arguments."""

    name: str
    operator: object
    root: int
    source_size: int
    source_type: int
    target_size: int
    target_type: int
    in_place: bool
    aliased: bool
    unusual: bool  # an argument is no plain array, so the call must take the general path
    buffers: list[Any]

    def __hash__(self) -> int:
        return (self.source_size * 31 + self.target_size) * 31 + self.root + len(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallKey) and self.is_like(other)

    def is_like(self, other: CallKey) -> bool:
        return (
            self.name is other.name
            and self.operator is other.operator
            and self.root == other.root
            and self.source_size == other.source_size
            and self.source_type == other.source_type
            and self.target_size == other.target_size
            and self.target_type == other.target_type
            and self.in_place == other.in_place
            and self.aliased == other.aliased
        )


def _communicator_of(comm: HandleBase) -> Communicator:
    communicator: Communicator = comm._live if comm._state is None else comm._state  # type: ignore[attr-defined]
    return communicator if communicator.usable and not _SESSION.finalized else communicator.check()


def _names_another(communicator: Communicator, rank: int) -> bool:
    return 0 <= rank < communicator.size and rank != communicator.rank


def _send(communicator: Communicator, spec: object, dest: int, tag: int) -> Any:
    """Returns an operation, or None if the send is complete."""
    data = (
        plain_bytes(spec, False) if _names_another(communicator, dest) and 0 <= tag <= _LARGEST_TAG else None
    )
    if data is None:
        return send(communicator, spec, dest, tag, STANDARD)
    request = communicator.core.send(communicator.contacts[dest], data, tag, communicator.context)
    return None if request is communicator.core.sent else StandardSend(communicator, request)


def _receive(
    communicator: Communicator, spec: object, source: int, tag: int, blocking: bool, reports: bool
) -> Any:
    """Returns an operation, or None if the receive is complete and the caller needs no status."""
    usual = (source == ANY_SOURCE or _names_another(communicator, source)) and ANY_TAG <= tag <= _LARGEST_TAG
    buffer = plain_bytes(spec, True) if usual else None
    if buffer is None:
        return receive(communicator, spec, source, tag)
    contact: Contact | None = None if source == ANY_SOURCE else communicator.contacts[source]
    wanted = None if tag == ANY_TAG else tag
    operation: CompletedReceive | None = CompletedReceive.__new__(CompletedReceive) if reports else None
    found = communicator.core.receive_at_once(
        contact, wanted, communicator.context, buffer, NEVER if blocking else 0
    )
    if found is None:
        return receive_plain(communicator, buffer, contact, tag)
    if operation is not None:
        operation.communicator = communicator
        operation.envelope = found
    return operation


def Send(self: HandleBase, buf: Any, dest: int, tag: int = 0) -> None:
    communicator = _communicator_of(self)
    operation: Operation | None = _send(communicator, buf, dest, tag)
    if operation is None:
        communicator.core.give_way()
    else:
        operation.finish(None, False)


def Recv(
    self: HandleBase, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
) -> None:
    operation: Operation | None = _receive(_communicator_of(self), buf, source, tag, True, status is not None)
    if operation is not None:
        operation.finish(status, False)


def Isend(self: HandleBase, buf: Any, dest: int, tag: int = 0) -> Any:
    communicator = _communicator_of(self)
    operation = _send(communicator, buf, dest, tag)
    if operation is None and communicator.sent is None:
        communicator.sent = StandardSend(communicator, None)
    return new_handle(_REQUEST, communicator.sent if operation is None else operation)


def Irecv(self: HandleBase, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Any:
    handle: HandleBase = new_handle(_REQUEST, None)
    handle._state = _receive(_communicator_of(self), buf, source, tag, False, True)
    return handle


def Barrier(self: HandleBase) -> None:
    communicator, call = _communicator_of(self), _call("Barrier", None, 0)
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _moving.Barrier(communicator))


def Bcast(self: HandleBase, buf: Any, root: int = 0) -> None:
    communicator, call = _communicator_of(self), _call("Bcast", None, root)
    call.buffers = [_target(call, buf) if root != communicator.rank else _source(call, buf)]
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _moving.Bcast(communicator, buf, root))


def Allgather(self: HandleBase, sendbuf: Any, recvbuf: Any) -> None:
    communicator, call = _communicator_of(self), _call("Allgather", None, 0)
    call.buffers = [_target(call, recvbuf)] if sendbuf is _IN_PLACE else _both(call, sendbuf, recvbuf)
    call.unusual = call.unusual or _has_count(recvbuf)
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _moving.Allgather(communicator, sendbuf, recvbuf))


def Alltoall(self: HandleBase, sendbuf: Any, recvbuf: Any) -> None:
    communicator, call = _communicator_of(self), _call("Alltoall", None, 0)
    call.buffers = _both(call, sendbuf, recvbuf)
    call.unusual = call.unusual or _has_count(sendbuf) or _has_count(recvbuf)
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _moving.Alltoall(communicator, sendbuf, recvbuf))


def Reduce(self: HandleBase, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
    communicator, call = _communicator_of(self), _call("Reduce", op, root)
    call.buffers = _both(call, sendbuf, recvbuf) if root == communicator.rank else [_source(call, sendbuf)]
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _reducing.Reduce(communicator, sendbuf, recvbuf, op, root))


def Allreduce(self: HandleBase, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
    communicator, call = _communicator_of(self), _call("Allreduce", op, 0)
    call.buffers = _both(call, sendbuf, recvbuf)
    if not _run_cached(communicator, call):
        _run_and_cache(communicator, call, _reducing.Allreduce(communicator, sendbuf, recvbuf, op))


def _call(name: str, op: object, root: int) -> CallKey:
    call: CallKey = CallKey.__new__(CallKey)
    handle: HandleBase | None = op if isinstance(op, HandleBase) else None
    call.name = name
    call.operator = None if handle is None else handle._state
    call.root = root
    call.buffers = _NO_BUFFERS
    return call


def _source(call: CallKey, spec: object) -> Memory | None:
    memory = plain_bytes(spec, False)
    if memory is None:
        call.unusual = True
    else:
        call.source_size, call.source_type = memory.size, item_type(spec, memory)
    return memory


def _target(call: CallKey, spec: object) -> Memory | None:
    memory = plain_bytes(spec, True)
    if memory is None:
        call.unusual = True
    else:
        call.target_size, call.target_type = memory.size, item_type(spec, memory)
    return memory


def _both(call: CallKey, sendbuf: object, recvbuf: object) -> list[Any]:
    target = _target(call, recvbuf)
    call.in_place = sendbuf is _IN_PLACE
    source = target if call.in_place else _source(call, sendbuf)
    call.aliased = source is not None and target is not None and source.address() == target.address()
    return [source, target]


def _has_count(spec: Any) -> bool:
    """With a block for each rank, a count means one block, and `plain_bytes` would return only that."""
    return (type(spec) is list or type(spec) is tuple) and len(spec) == 3


def _run_cached(communicator: Communicator, call: CallKey) -> bool:
    """False if no plan is cached for the call."""
    plan: CachedPlan | None = None if call.unusual else communicator.team.cached_plans.get(call)
    if plan is None:
        return False
    try:
        communicator.team.complete(call.name, plan, call.buffers)
    except (FabricError, SizeMismatch) as error:
        raise communicator.translate(error) from None
    return True


def _run_and_cache(communicator: Communicator, call: CallKey, plan: Plan[None]) -> None:
    run: Run = communicator.complete(call.name, plan)
    if not call.unusual:
        buffers = call.buffers
        call.buffers = _NO_BUFFERS  # the cache must not keep the program's arrays alive
        run.rekey_plan(call, buffers)
