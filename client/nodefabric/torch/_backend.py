"""The backend: one group's operations on CPU tensors, with the same method names as gloo's backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Final

from torch import Tensor
from torch.distributed import DistBackendError, Store

from nodefabric import FabricError
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Executor, Schedule
from nodefabric._collectives.spans import SizeMismatch
from nodefabric._collectives.team import Team
from nodefabric._libnf.core import Contact, Request
from nodefabric.torch import _plans as plans
from nodefabric.torch._bootstrap import form_group
from nodefabric.torch._monitor import monitored_barrier
from nodefabric.torch._options import Options
from nodefabric.torch._runtime import Runtime
from nodefabric.torch._tensors import Outputs, source
from nodefabric.torch._uncompiled import uncompiled
from nodefabric.torch._work import Collective, FabricWork, Receive, failure, profiled

NAME: Final = "fabric"

Tensors = Sequence[Tensor]
Lists = Sequence[Tensors] | Tensors


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f'the "{NAME}" backend takes one tensor for each process, not {len(tensors)}')
    return tensors[0]


def _list(lists: Lists) -> Tensors:
    """Torch passes `[tensors]`, and the short form of each call passes plain `tensors`."""
    return lists if not lists or isinstance(lists[0], Tensor) else lists[0]


def _settled(plan: plans.Plan, executor: Executor, outputs: Outputs) -> Schedule[None]:
    yield from plan(executor)
    yield None
    outputs.settle()


@uncompiled
class FabricBackend:
    """A group has three matching contexts: two for its collectives, and the third for `send` and `recv`."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self.store = store
        self.set_timeout(timeout)
        self._pending: dict[Request, FabricWork] = {}
        self._destroyed = False
        try:
            runtime = self._runtime = Runtime.acquire(rank, store)
            try:
                addresses, context = form_group(
                    runtime.core, runtime.address, store, rank, size, self._timeout
                )
            except BaseException:
                runtime.release()
                raise
        except FabricError as error:
            raise DistBackendError(f"cannot form the group: {error}") from error
        contacts = [runtime.core.contact(address) for address in addresses]
        self._team = Team(runtime.core, contacts, rank, context, "a torch group")
        self._ranks = {contact: rank for rank, contact in enumerate(contacts)}

    def name(self) -> str:
        return NAME

    def rank(self) -> int:
        return self._team.layout.rank

    def size(self) -> int:
        return self._team.layout.size

    def set_group_name(self, name: str) -> None:
        self._team.name = f"torch group {name}"

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout, self._timeout = timeout, timeout.total_seconds()

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._team.sequence

    def _set_sequence_number_for_group(self) -> None:
        """There is nothing to set, since every rank counts its collectives from 0."""

    def shutdown(self) -> None:
        """Finish the collectives that were started, as the other ranks count on them."""
        for work in list(self._pending.values()):
            if isinstance(work, Collective):
                with contextlib.suppress(DistBackendError):
                    work.wait()
        self.abort()

    def abort(self) -> None:
        if not self._destroyed:
            self._destroyed = True
            for work in list(self._pending.values()):
                work.give_up(RuntimeError("the process group was destroyed"))
            self._runtime.release()

    # Running an operation.

    def _check_alive(self) -> None:
        if self._destroyed:
            raise DistBackendError(f"{self._team.name} has been destroyed")

    def _track(self, work: FabricWork) -> FabricWork:
        if not work.request.finished:
            self._pending[work.request] = work
            self._runtime.core.on_done(work.request, self._pending.pop)
        return work

    def _collective(
        self, name: str, options: Options, planner: Callable[..., plans.Plan], *calls: tuple[Any, ...]
    ) -> FabricWork:
        """Run the plans of all the calls as one collective."""
        self._check_alive()
        outputs = Outputs()
        plan = plans.in_turn([planner(self._team.layout, outputs, *call) for call in calls])
        return profiled(name, self._run, name, options, plan, outputs)

    def _run(self, name: str, options: Options, plan: plans.Plan, outputs: Outputs) -> FabricWork:
        timeout = options.timeout or self._timeout
        run = self._team.begin(name)
        schedule = _settled(plan, run, outputs)
        try:
            if options.asynchronous:
                work = Collective(self._runtime, run.start(schedule), outputs, timeout, run)
                work.drive()
                return self._track(work)
            run.complete(schedule, timeout)
        except (FabricError, SizeMismatch, TimeoutError) as error:
            raise failure(run.label, error) from error
        return FabricWork(self._runtime, self._runtime.core.sent, outputs, timeout)

    # Collectives.

    def barrier(self, *given: Any, **named: Any) -> FabricWork:
        return self._collective("barrier", Options(*given, **named), lambda *_: algorithms.barrier, ())

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._check_alive()
        limit = self._timeout if timeout is None else timeout.total_seconds()
        try:
            monitored_barrier(self._team, limit, self._timeout, wait_all_ranks)
        except FabricError as error:
            raise failure(f"monitored_barrier on {self._team.name}", error) from error

    def broadcast(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> FabricWork:
        options = Options(*given, **named)
        return self._collective("broadcast", options, plans.broadcast, (_only(tensors), options.root))

    def allreduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> FabricWork:
        return self.allreduce_coalesced([_only(tensors)], *given, **named)

    def allreduce_coalesced(self, tensors: Tensors, *given: Any, **named: Any) -> FabricWork:
        options = Options(*given, **named)
        calls = [(tensor, options.op, self._runtime.scratch) for tensor in tensors]
        return self._collective("all_reduce", options, plans.allreduce, *calls)

    def reduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> FabricWork:
        options = Options(*given, **named)
        return self._collective("reduce", options, plans.reduce, (_only(tensors), options.op, options.root))

    def allgather(self, results: Lists, tensors: Tensors | Tensor, *given: Any, **named: Any) -> FabricWork:
        call = (_list(results), _only(tensors))
        return self._collective("all_gather", Options(*given, **named), plans.allgather, call)

    def allgather_coalesced(self, results: Lists, tensors: Tensors, *given: Any, **named: Any) -> FabricWork:
        calls = zip(zip(*results, strict=True), tensors, strict=True)
        return self._collective("all_gather", Options(*given, **named), plans.allgather, *calls)

    def all_gather_single(self, result: Tensor, tensor: Tensor, *given: Any, **named: Any) -> FabricWork:
        return self.all_gather_single_coalesced([result], [tensor], *given, **named)

    def all_gather_single_coalesced(
        self, results: Tensors, tensors: Tensors, *given: Any, **named: Any
    ) -> FabricWork:
        calls = zip(results, tensors, strict=True)
        return self._collective("all_gather", Options(*given, **named), plans.allgather_single, *calls)

    def gather(self, results: Lists, tensors: Tensors | Tensor, *given: Any, **named: Any) -> FabricWork:
        options = Options(*given, **named)
        call = (_list(results), _only(tensors), options.root)
        return self._collective("gather", options, plans.gather, call)

    def scatter(self, results: Tensors | Tensor, tensors: Lists, *given: Any, **named: Any) -> FabricWork:
        options = Options(*given, **named)
        call = (_only(results), _list(tensors), options.root)
        return self._collective("scatter", options, plans.scatter, call)

    def reduce_scatter(
        self, results: Tensors | Tensor, tensors: Lists, *given: Any, **named: Any
    ) -> FabricWork:
        options = Options(*given, **named)
        call = (_only(results), _list(tensors), options.op)
        return self._collective("reduce_scatter", options, plans.reduce_scatter, call)

    def reduce_scatter_single(self, result: Tensor, tensor: Tensor, *given: Any, **named: Any) -> FabricWork:
        return self.reduce_scatter_single_coalesced([result], [tensor], *given, **named)

    def reduce_scatter_single_coalesced(
        self, results: Tensors, tensors: Tensors, *given: Any, **named: Any
    ) -> FabricWork:
        options = Options(*given, **named)
        calls = [(result, tensor, options.op) for result, tensor in zip(results, tensors, strict=True)]
        return self._collective("reduce_scatter", options, plans.reduce_scatter_single, *calls)

    def alltoall(self, results: Tensors, tensors: Tensors, *given: Any, **named: Any) -> FabricWork:
        return self._collective("all_to_all", Options(*given, **named), plans.alltoall, (results, tensors))

    def all_to_all_single(
        self,
        result: Tensor,
        tensor: Tensor,
        result_rows: Sequence[int],
        tensor_rows: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> FabricWork:
        call = (result, tensor, result_rows, tensor_rows)
        return self._collective("all_to_all", Options(*given, **named), plans.alltoall_single, call)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    # Between two ranks.

    def send(self, tensors: Tensors, rank: int, tag: int) -> FabricWork:
        return profiled("send", self._send, _only(tensors), rank, tag)

    def _send(self, tensor: Tensor, rank: int, tag: int) -> FabricWork:
        contact, data = self._peer(rank, tag), source(tensor)
        label = f"the send to rank {rank} with tag {tag} on {self._team.name}"
        try:
            request = self._runtime.core.send(contact, data, tag, self._team.context + 2)
        except FabricError as error:
            raise failure(label, error) from error
        request.label = label
        return self._track(FabricWork(self._runtime, request, Outputs(), self._timeout))

    def recv(self, tensors: Tensors, rank: int, tag: int) -> FabricWork:
        contact = self._peer(rank, tag)
        return profiled("recv", self._receive, _only(tensors), contact, f"rank {rank}", tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> FabricWork:
        self._peer(0, tag)
        return profiled("recvAnySource", self._receive, _only(tensors), None, "any rank", tag)

    def _receive(self, tensor: Tensor, contact: Contact | None, sender: str, tag: int) -> FabricWork:
        outputs = Outputs()
        label = f"the receive from {sender} with tag {tag} on {self._team.name}"
        try:
            request = self._runtime.core.receive(contact, tag, self._team.context + 2, outputs.target(tensor))
        except FabricError as error:
            raise failure(label, error) from error
        request.label = label
        return self._track(Receive(self._runtime, request, outputs, self._timeout, self._ranks.__getitem__))

    def _peer(self, rank: int, tag: int) -> Contact:
        self._check_alive()
        plans.check_rank(self._team.layout, rank)
        if tag < 0:
            raise ValueError(f"a tag is 0 or more, not {tag}")
        return self._team.contacts[rank]
