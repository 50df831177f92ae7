# compile: cython
"""The methods of a communicator that inner loops call, with no interpreted code on their common path.

The first call of a collective takes the general path, which compiles its schedule and caches it in the team.
If that plan ran directly on the program's arrays, it is moved to a key that is cheap to make, the `Call`. The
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
from nodefabric.MPI._channel import Channel
from nodefabric.MPI._constants import _LARGEST_TAG, ANY_SOURCE, ANY_TAG
from nodefabric.MPI._op import SUM, Op
from nodefabric.MPI._operations import STANDARD, Delivered, Eager, Operation, receive, receive_bare, send
from nodefabric.MPI._raw import Holder, Lifetime, holding
from nodefabric.MPI._request import Request
from nodefabric.MPI._session import session
from nodefabric.MPI._specs import bare, item_type
from nodefabric.MPI._status import Status

# Compiled code reads these faster than imported names.
_IN_PLACE: Final[object] = IN_PLACE
_REQUEST: Final[type[Request]] = Request
_LIFETIME: Final[Lifetime] = session
_NO_BUFFERS: Final[list[Any]] = []


class Call:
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
        return isinstance(other, Call) and self.is_like(other)

    def is_like(self, other: Call) -> bool:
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


def _channel_of(comm: Holder) -> Channel:
    channel: Channel = comm._live if comm._state is None else comm._state  # type: ignore[attr-defined]
    return channel if channel.usable and not _LIFETIME.finalized else channel.check()


def _names_another(channel: Channel, rank: int) -> bool:
    return 0 <= rank < channel.size and rank != channel.rank


def _send(channel: Channel, spec: object, dest: int, tag: int) -> Any:
    """Returns an operation, or None if the send is complete."""
    data = bare(spec, False) if _names_another(channel, dest) and 0 <= tag <= _LARGEST_TAG else None
    if data is None:
        return send(channel, spec, dest, tag, STANDARD)
    request = channel.core.send(channel.contacts[dest], data, tag, channel.context)
    return None if request is channel.core.sent else Eager(channel, request)


def _receive(channel: Channel, spec: object, source: int, tag: int, blocking: bool, reports: bool) -> Any:
    """Returns an operation, or None if the receive is complete and nobody asks what it brought."""
    usual = (source == ANY_SOURCE or _names_another(channel, source)) and ANY_TAG <= tag <= _LARGEST_TAG
    room = bare(spec, True) if usual else None
    if room is None:
        return receive(channel, spec, source, tag)
    contact: Contact | None = None if source == ANY_SOURCE else channel.contacts[source]
    wanted = None if tag == ANY_TAG else tag
    operation: Delivered | None = Delivered.__new__(Delivered) if reports else None
    found = channel.core.receive_at_once(contact, wanted, channel.context, room, NEVER if blocking else 0)
    if found is None:
        return receive_bare(channel, room, contact, tag)
    if operation is not None:
        operation.channel = channel
        operation.envelope = found
    return operation


def Send(self: Holder, buf: Any, dest: int, tag: int = 0) -> None:
    channel = _channel_of(self)
    operation: Operation | None = _send(channel, buf, dest, tag)
    if operation is None:
        channel.core.give_way()
    else:
        operation.finish(None, False)


def Recv(
    self: Holder, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
) -> None:
    operation: Operation | None = _receive(_channel_of(self), buf, source, tag, True, status is not None)
    if operation is not None:
        operation.finish(status, False)


def Isend(self: Holder, buf: Any, dest: int, tag: int = 0) -> Any:
    channel = _channel_of(self)
    operation = _send(channel, buf, dest, tag)
    if operation is None and channel.sent is None:
        channel.sent = Eager(channel, None)
    return holding(_REQUEST, channel.sent if operation is None else operation)


def Irecv(self: Holder, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Any:
    handle: Holder = holding(_REQUEST, None)
    handle._state = _receive(_channel_of(self), buf, source, tag, False, True)
    return handle


def Barrier(self: Holder) -> None:
    channel, call = _channel_of(self), _call("Barrier", None, 0)
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _moving.Barrier(channel))


def Bcast(self: Holder, buf: Any, root: int = 0) -> None:
    channel, call = _channel_of(self), _call("Bcast", None, root)
    call.buffers = [_target(call, buf) if root != channel.rank else _source(call, buf)]
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _moving.Bcast(channel, buf, root))


def Allgather(self: Holder, sendbuf: Any, recvbuf: Any) -> None:
    channel, call = _channel_of(self), _call("Allgather", None, 0)
    call.buffers = [_target(call, recvbuf)] if sendbuf is _IN_PLACE else _both(call, sendbuf, recvbuf)
    call.unusual = call.unusual or _has_count(recvbuf)
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _moving.Allgather(channel, sendbuf, recvbuf))


def Alltoall(self: Holder, sendbuf: Any, recvbuf: Any) -> None:
    channel, call = _channel_of(self), _call("Alltoall", None, 0)
    call.buffers = _both(call, sendbuf, recvbuf)
    call.unusual = call.unusual or _has_count(sendbuf) or _has_count(recvbuf)
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _moving.Alltoall(channel, sendbuf, recvbuf))


def Reduce(self: Holder, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
    channel, call = _channel_of(self), _call("Reduce", op, root)
    call.buffers = _both(call, sendbuf, recvbuf) if root == channel.rank else [_source(call, sendbuf)]
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _reducing.Reduce(channel, sendbuf, recvbuf, op, root))


def Allreduce(self: Holder, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
    channel, call = _channel_of(self), _call("Allreduce", op, 0)
    call.buffers = _both(call, sendbuf, recvbuf)
    if not _run_cached(channel, call):
        _run_and_cache(channel, call, _reducing.Allreduce(channel, sendbuf, recvbuf, op))


def _call(name: str, op: object, root: int) -> Call:
    call: Call = Call.__new__(Call)
    handle: Holder | None = op if isinstance(op, Holder) else None
    call.name = name
    call.operator = None if handle is None else handle._state
    call.root = root
    call.buffers = _NO_BUFFERS
    return call


def _source(call: Call, spec: object) -> Memory | None:
    memory = bare(spec, False)
    if memory is None:
        call.unusual = True
    else:
        call.source_size, call.source_type = memory.size, item_type(spec, memory)
    return memory


def _target(call: Call, spec: object) -> Memory | None:
    memory = bare(spec, True)
    if memory is None:
        call.unusual = True
    else:
        call.target_size, call.target_type = memory.size, item_type(spec, memory)
    return memory


def _both(call: Call, sendbuf: object, recvbuf: object) -> list[Any]:
    target = _target(call, recvbuf)
    call.in_place = sendbuf is _IN_PLACE
    source = target if call.in_place else _source(call, sendbuf)
    call.aliased = source is not None and target is not None and source.address() == target.address()
    return [source, target]


def _has_count(spec: Any) -> bool:
    """In a buffer with a block for each rank, a count is that of one block, which is all that `bare` sees."""
    return (type(spec) is list or type(spec) is tuple) and len(spec) == 3


def _run_cached(channel: Channel, call: Call) -> bool:
    """False if no plan is cached for the call."""
    plan: CachedPlan | None = None if call.unusual else channel.team.cached_plans.get(call)
    if plan is None:
        return False
    try:
        channel.team.complete(call.name, plan, call.buffers)
    except (FabricError, SizeMismatch) as error:
        raise channel.translate(error) from None
    return True


def _run_and_cache(channel: Channel, call: Call, plan: Plan[None]) -> None:
    run: Run = channel.complete(call.name, plan)
    if not call.unusual:
        buffers = call.buffers
        call.buffers = _NO_BUFFERS  # the cache must not keep the program's arrays alive
        run.rekey_plan(call, buffers)
