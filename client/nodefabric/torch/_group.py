"""The process group: torch's calls, by the names under which its Python and its C++ make them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Final

from torch import Tensor
from torch.distributed import DistBackendError, ProcessGroup, ReduceOp, Store

from nodefabric import FabricError
from nodefabric._collectives import algorithms
from nodefabric._collectives.schedule import Post, Schedule
from nodefabric._collectives.spans import SizeMismatch
from nodefabric._collectives.team import Team
from nodefabric._core import Contact, Request
from nodefabric.torch import _plans as plans
from nodefabric.torch._meeting import meet
from nodefabric.torch._runtime import Runtime
from nodefabric.torch._tensors import Outputs, source
from nodefabric.torch._work import Collective, FabricWork, Receive, failure, seconds

NAME: Final = "fabric"

Tensors = Sequence[Tensor]


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f'the "{NAME}" backend takes one tensor for each process, not {len(tensors)}')
    return tensors[0]


def _op(options: Any) -> Any:
    return getattr(options, "reduceOp", ReduceOp.SUM if options is None else options)


def _root(options: Any) -> int:
    root: int = getattr(options, "rootRank", options or 0)
    return root


def _settled(plan: plans.Plan, post: Post, outputs: Outputs) -> Schedule[None]:
    yield from plan(post)
    yield None
    outputs.settle()


class FabricGroup(ProcessGroup):
    """Collectives take the first two of its contexts, and sends the third."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._timeout = timeout.total_seconds()
        self._name = self._description = ""
        self._pending: dict[Request, FabricWork] = {}
        self._destroyed = False
        try:
            runtime = self._runtime = Runtime.acquire(rank)
            try:
                addresses, context = meet(runtime.core, runtime.address, store, rank, size, self._timeout)
            except BaseException:
                runtime.release()
                raise
        except FabricError as error:
            raise DistBackendError(f"cannot form the group: {error}") from error
        contacts = [runtime.core.contact(address) for address in addresses]
        self._team = Team(runtime.core, contacts, rank, context, "a torch group")
        self._ranks = {contact: rank for rank, contact in enumerate(contacts)}

    # What torch keeps in a C++ backend, which a group written in Python does not have.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._team.name = f"torch group {name}"

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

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
        self, name: str, options: Any, planner: Callable[..., plans.Plan], *calls: tuple[Any, ...]
    ) -> FabricWork:
        """Run the plans of all the calls as one collective."""
        self._check_alive()
        outputs = Outputs()
        plan = plans.in_turn([planner(self._team.layout, outputs, *call) for call in calls])
        timeout = seconds(getattr(options, "timeout", None)) or self._timeout
        run = self._team.begin(name)
        schedule = _settled(plan, run, outputs)
        try:
            if getattr(options, "asyncOp", True):
                work = Collective(self._runtime, run.start(schedule), outputs, timeout, run)
                work.drive()
                return self._track(work)
            run.complete(schedule, timeout)
        except (FabricError, SizeMismatch, TimeoutError) as error:
            raise failure(run.label, error) from error
        return FabricWork(self._runtime, self._runtime.core.sent, outputs, timeout)

    # Collectives.

    def barrier(self, opts: Any = None) -> FabricWork:
        return self._collective("barrier", opts, lambda *_: algorithms.barrier, ())

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> FabricWork:
        return self._collective("broadcast", opts, plans.broadcast, (_only(tensors), _root(opts)))

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> FabricWork:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> FabricWork:
        calls = [(tensor, _op(opts), self._runtime.scratch) for tensor in tensors]
        return self._collective("all_reduce", opts, plans.allreduce, *calls)

    def reduce(self, tensors: Tensors, opts: Any = None) -> FabricWork:
        return self._collective("reduce", opts, plans.reduce, (_only(tensors), _op(opts), _root(opts)))

    def allgather(self, results: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> FabricWork:
        return self._collective("all_gather", opts, plans.allgather, (results[0], _only(tensors)))

    def allgather_coalesced(
        self, results: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> FabricWork:
        calls = zip(zip(*results, strict=True), tensors, strict=True)
        return self._collective("all_gather", opts, plans.allgather, *calls)

    def all_gather_single(self, result: Tensor, tensor: Tensor, opts: Any = None) -> FabricWork:
        return self.all_gather_single_coalesced([result], [tensor], opts)

    def all_gather_single_coalesced(self, results: Tensors, tensors: Tensors, opts: Any = None) -> FabricWork:
        calls = zip(results, tensors, strict=True)
        return self._collective("all_gather", opts, plans.allgather_single, *calls)

    def gather(self, results: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> FabricWork:
        call = (results[0] if results else (), _only(tensors), _root(opts))
        return self._collective("gather", opts, plans.gather, call)

    def scatter(self, results: Tensors, tensors: Sequence[Tensors], opts: Any = None) -> FabricWork:
        call = (_only(results), tensors[0] if tensors else (), _root(opts))
        return self._collective("scatter", opts, plans.scatter, call)

    def reduce_scatter(self, results: Tensors, tensors: Sequence[Tensors], opts: Any = None) -> FabricWork:
        call = (_only(results), tensors[0], _op(opts))
        return self._collective("reduce_scatter", opts, plans.reduce_scatter, call)

    def reduce_scatter_single(self, result: Tensor, tensor: Tensor, opts: Any = None) -> FabricWork:
        return self.reduce_scatter_single_coalesced([result], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, results: Tensors, tensors: Tensors, opts: Any = None
    ) -> FabricWork:
        calls = [(result, tensor, _op(opts)) for result, tensor in zip(results, tensors, strict=True)]
        return self._collective("reduce_scatter", opts, plans.reduce_scatter_single, *calls)

    def alltoall(self, results: Tensors, tensors: Tensors, opts: Any = None) -> FabricWork:
        return self._collective("all_to_all", opts, plans.alltoall, (results, tensors))

    def all_to_all_single(
        self,
        result: Tensor,
        tensor: Tensor,
        result_rows: Sequence[int],
        tensor_rows: Sequence[int],
        opts: Any = None,
    ) -> FabricWork:
        call = (result, tensor, result_rows, tensor_rows)
        return self._collective("all_to_all", opts, plans.alltoall_single, call)

    # The names that older code still calls.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Between two ranks.

    def send(self, tensors: Tensors, rank: int, tag: int) -> FabricWork:
        contact, data = self._peer(rank, tag), source(_only(tensors))
        label = f"the send to rank {rank} with tag {tag} on {self._team.name}"
        try:
            request = self._runtime.core.send(contact, data, tag, self._team.context + 2)
        except FabricError as error:
            raise failure(label, error) from error
        request.label = label
        return self._track(FabricWork(self._runtime, request, Outputs(), self._timeout))

    def recv(self, tensors: Tensors, rank: int, tag: int) -> FabricWork:
        return self._receive(_only(tensors), self._peer(rank, tag), f"rank {rank}", tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> FabricWork:
        self._peer(0, tag)
        return self._receive(_only(tensors), None, "any rank", tag)

    def _receive(self, tensor: Tensor, contact: Contact | None, whom: str, tag: int) -> FabricWork:
        outputs = Outputs()
        label = f"the receive from {whom} with tag {tag} on {self._team.name}"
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
