"""`Comm`: a communicator's properties, the calls that derive new communicators, and the collectives."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from operator import index as as_int
from typing import Any, ClassVar, NoReturn, Self

from nodefabric.MPI import _constants, _moving, _objects, _reducing, _shortcuts
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import (
    _LARGEST_TAG,
    COMM_TYPE_SHARED,
    CONGRUENT,
    IDENT,
    MAX_OBJECT_NAME,
    UNDEFINED,
    UNEQUAL,
)
from nodefabric.MPI._errhandler import Errhandler
from nodefabric.MPI._error_classes import ERR_ARG, ERR_GROUP
from nodefabric.MPI._errors import last_used_code
from nodefabric.MPI._forms import blocking, complete, forms
from nodefabric.MPI._group import Group
from nodefabric.MPI._info import INFO_NULL, Info
from nodefabric.MPI._operations import Operation
from nodefabric.MPI._point_to_point import PointToPoint
from nodefabric.MPI._request import Request
from nodefabric.MPI._session import session
from nodefabric.MPI._unsupported import DYNAMIC, FAULT_TOLERANCE, NEWER, unsupported

_PREDEFINED_ATTRIBUTES: dict[int, Callable[[], int]] = {
    _constants.TAG_UB: lambda: _LARGEST_TAG,
    _constants.HOST: lambda: _constants.PROC_NULL,
    _constants.IO: lambda: _constants.ANY_SOURCE,
    _constants.WTIME_IS_GLOBAL: lambda: 0,
    _constants.APPNUM: lambda: int(os.environ.get("FABRIC_APPNUM", 0)),
    _constants.LASTUSEDCODE: last_used_code,
    _constants.UNIVERSE_SIZE: lambda: len(session.contacts),
}


class Comm(PointToPoint):
    """A group of ranks with a matching context of its own."""

    _parent: ClassVar[type[Comm]]  # `Intercomm`

    def Get_size(self) -> int:
        return self._communicator.size

    def Get_rank(self) -> int:
        return self._communicator.rank

    def Get_group(self) -> Group:
        return Group._from_members(self._communicator.members)

    def Compare(self, comm: Comm) -> int:
        if self._communicator is comm._communicator:
            return IDENT
        if self.Is_inter() != comm.Is_inter():
            return UNEQUAL
        likeness = self.Get_group().Compare(comm.Get_group())
        return CONGRUENT if likeness == IDENT else likeness

    def Is_intra(self) -> bool:
        return self._communicator.inter is None

    def Is_inter(self) -> bool:
        return not self.Is_intra()

    def Get_topology(self) -> int:
        return UNDEFINED if self._communicator.topology is None else int(self._communicator.topology.kind)

    def Get_name(self) -> str:
        return self._live.name if self else "MPI_COMM_NULL"

    def Set_name(self, name: str) -> None:
        """`fabricctl why` shows this name too."""
        self._communicator.name = self._communicator.team.name = name[: MAX_OBJECT_NAME - 1]

    def Get_info(self) -> Info:
        return Info.Create(self._communicator.hints)

    def Set_info(self, info: Info) -> None:
        self._communicator.hints.update(info.items())

    def Get_attr(self, keyval: int) -> Any:
        if self._communicator and keyval in _PREDEFINED_ATTRIBUTES:
            return _PREDEFINED_ATTRIBUTES[keyval]()
        return super().Get_attr(keyval)

    size = property(Get_size)
    rank = property(Get_rank)
    group = property(Get_group)
    is_intra = property(Is_intra)
    is_inter = property(Is_inter)
    topology = property(Get_topology)
    is_topo = property(lambda self: self.topology != UNDEFINED)
    name = property(Get_name, Set_name)
    info = property(Get_info, Set_info)

    def Dup(self, info: Info | None = None) -> Self:
        communicator = self._communicator
        twin = communicator.twin("Dup")
        twin.topology, twin.hints = (
            communicator.topology,
            dict(communicator.hints if info is None else info.items()),
        )
        return self._copy_attributes(self._of(twin))

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        return self.Dup(info), Request._of(Operation(self._communicator, None))

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    def Create(self, group: Group) -> Any:
        return self._plain(self._communicator.derive(self._members_of(group), "Create"))

    def Split(self, color: int = 0, key: int = 0) -> Any:
        if color < 0 and color != UNDEFINED:
            raise self._communicator.fail(
                ERR_ARG, f"the color {color} is negative; use MPI.UNDEFINED to stay out"
            )
        return self._split("Split", None if color == UNDEFINED else as_int(color), key)

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> Any:
        """The only hardware that the fabric knows of is the node."""
        by_node = split_type == COMM_TYPE_SHARED or (
            split_type != UNDEFINED and info.get("mpi_hw_resource_type") == "mpi_shared_memory"
        )
        return self._split("Split_type", self._communicator.team.layout.local[0] if by_node else None, key)

    def _split(self, how: str, color: int | None, key: int) -> Any:
        communicator = self._communicator
        choices = complete(communicator, how, _objects.allgather(communicator, (color, as_int(key))))
        order = sorted(
            (key, rank) for rank, (theirs, key) in enumerate(choices) if theirs == color and color is not None
        )
        return self._plain(communicator.derive([communicator.members[rank] for _, rank in order], how))

    def _members_of(self, group: Group) -> list[int]:
        if not group._live.keys() <= set(self._communicator.members):
            raise self._communicator.fail(ERR_GROUP, "the group has members that are not in the communicator")
        return list(group._live)

    def _plain(self, communicator: Communicator | None) -> Any:
        """A handle of the nearest class that needs no topology, as the new communicator has none."""
        bases = (base for base in type(self).__mro__ if issubclass(base, Comm))
        return next(base for base in bases if communicator is None or base._admits(communicator))._of(
            communicator
        )

    def Free(self) -> None:
        """Operations that are under way still complete."""
        communicator = self._check_freeable()
        self._delete_attributes()
        communicator.usable = False
        self._let_go()

    def Disconnect(self) -> None:
        self.Barrier()
        self.Free()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End the whole job, with `errorcode` as this rank's exit status, or 1 in place of 0."""
        session.abort(errorcode, f"rank {session.rank} called Abort({errorcode})")

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Comm, int], None]) -> Errhandler:
        return Errhandler._of(
            lambda communicator, error: errhandler_fn(cls._of(communicator), error.error_code)
        )

    def Get_errhandler(self) -> Errhandler:
        return Errhandler._of(self._communicator.errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._communicator.errhandler = errhandler._live

    def Call_errhandler(self, errorcode: int) -> None:
        self._communicator.fail(errorcode, "")

    @staticmethod
    def Get_parent() -> Comm:
        """Always a null handle, since no process is ever spawned."""
        return Comm._parent()

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        with _comm_lock(self, "bcast"):
            return complete(self._communicator, "bcast", _objects.bcast(self._communicator, obj, root))

    Barrier = _shortcuts.Barrier
    Ibarrier, Barrier_init = forms(_moving.Barrier)[1:]
    Bcast = _shortcuts.Bcast
    Ibcast, Bcast_init = forms(_moving.Bcast)[1:]
    Gather, Igather, Gather_init = forms(_moving.Gather)
    Gatherv, Igatherv, Gatherv_init = forms(_moving.Gatherv)
    Scatter, Iscatter, Scatter_init = forms(_moving.Scatter)
    Scatterv, Iscatterv, Scatterv_init = forms(_moving.Scatterv)
    Allgather = _shortcuts.Allgather
    Iallgather, Allgather_init = forms(_moving.Allgather)[1:]
    Allgatherv, Iallgatherv, Allgatherv_init = forms(_moving.Allgatherv)
    Alltoall = _shortcuts.Alltoall
    Ialltoall, Alltoall_init = forms(_moving.Alltoall)[1:]
    Alltoallv, Ialltoallv, Alltoallv_init = forms(_moving.Alltoallv)
    Alltoallw, Ialltoallw, Alltoallw_init = forms(_moving.Alltoallw)
    Reduce = _shortcuts.Reduce
    Ireduce, Reduce_init = forms(_reducing.Reduce)[1:]
    Allreduce = _shortcuts.Allreduce
    Iallreduce, Allreduce_init = forms(_reducing.Allreduce)[1:]
    Reduce_scatter, Ireduce_scatter, Reduce_scatter_init = forms(_reducing.Reduce_scatter)
    Reduce_scatter_block, Ireduce_scatter_block, Reduce_scatter_block_init = forms(
        _reducing.Reduce_scatter_block
    )
    Scan, Iscan, Scan_init = forms(_reducing.Scan)
    Exscan, Iexscan, Exscan_init = forms(_reducing.Exscan)

    barrier = Barrier
    gather = blocking(_objects.gather)
    scatter = blocking(_objects.scatter)
    allgather = blocking(_objects.allgather)
    alltoall = blocking(_objects.alltoall)
    reduce = blocking(_objects.reduce)
    allreduce = blocking(_objects.allreduce)
    scan = blocking(_objects.scan)
    exscan = blocking(_objects.exscan)

    Join = unsupported(DYNAMIC)
    Psend_init = Precv_init = Iflush_buffer = unsupported(NEWER)
    Revoke = Is_revoked = Get_failed = Ack_failed = Agree = Iagree = Shrink = Ishrink = unsupported(
        FAULT_TOLERANCE
    )


def _comm_lock_table(comm: Comm) -> dict[object, threading.Lock]:
    return comm._communicator.locks


def _comm_lock(comm: Comm, key: object = None) -> threading.Lock:
    """A lock that libraries built on mpi4py share, to keep threads' calls on one communicator apart."""
    return _comm_lock_table(comm).setdefault(key, threading.Lock())


COMM_NULL = Comm._define("COMM_NULL", None)
