"""`Intercomm`: a communicator whose messages pass between two groups."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple, Self

from nodefabric.MPI._buffer import IN_PLACE
from nodefabric.MPI._comm import Comm
from nodefabric.MPI._communicator import Communicator
from nodefabric.MPI._constants import PROC_NULL, ROOT, SIMILAR, UNDEFINED, UNEQUAL
from nodefabric.MPI._error_classes import ERR_ARG, ERR_BUFFER
from nodefabric.MPI._group import Group
from nodefabric.MPI._info import Info
from nodefabric.MPI._op import SUM, Op
from nodefabric.MPI._unsupported import NEWER, unsupported

# The methods of `Comm` that assume one group. Those that `Intercomm` does not override are refused. `Barrier`
# and `Ibarrier` work as they are, since an intercommunicator's team spans both groups.
_COLLECTIVES = re.compile(
    r"i?(all)?(bcast|gather|scatter|toall|reduce|scan|exscan)|split|create$|barrier_init", re.IGNORECASE
)


class InterGroups(NamedTuple):
    """The ordinary communicators on which an intercommunicator's collectives run."""

    local: Comm
    both: Comm
    remote: range  # the other group's ranks in `both`


class Intercomm(Comm):
    """A rank in a send or a receive is one of the remote group."""

    @classmethod
    def _admits(cls, state: Communicator) -> bool:
        return state.inter is not None

    @classmethod
    def _between(cls, own: Comm, leader: int, peers: Comm, remote_leader: int, tag: int) -> Self:
        """The leaders exchange their groups, and contexts that make the new ones unique."""
        communicator = own._communicator
        communicator.is_root(leader)
        ours = communicator.members, communicator.twin("Create_intercomm").context
        theirs = None
        if communicator.rank == leader:
            theirs = peers.sendrecv(ours, remote_leader, tag, None, remote_leader, tag)
        theirs = own.bcast(theirs, leader)
        if not set(ours[0]).isdisjoint(theirs[0]):
            raise communicator.fail(ERR_ARG, "the two groups of an intercommunicator may share no rank")
        first, second = sorted([ours, theirs])
        both = Communicator("").derive(first[0] + second[0], "Create_intercomm", (first[1], second[1]))
        assert both is not None
        both.errhandler = communicator.errhandler
        remote = range(len(first[0])) if first is theirs else range(len(first[0]), both.size)
        return cls._over(own._plain(both), remote)

    @classmethod
    def _over(cls, both: Comm, remote: range) -> Self:
        whole = both._communicator
        members = [member for rank, member in enumerate(whole.members) if rank not in remote]
        local, communicator = both._plain(whole.derive(members, "Intercomm")), whole.twin("Intercomm")
        communicator.inter = InterGroups(local, both, remote)
        # The team still spans both groups. A message names a remote rank, so no number means this rank.
        communicator.members, communicator.rank, communicator.size = members, UNDEFINED, len(remote)
        communicator.contacts = [whole.contacts[rank] for rank in remote]
        communicator.ranks = {contact: rank for rank, contact in enumerate(communicator.contacts)}
        return cls._of(communicator)

    @property
    def _groups(self) -> InterGroups:
        groups: InterGroups = self._communicator.inter
        return groups

    def Get_rank(self) -> int:
        return self._groups.local.Get_rank()

    def Get_size(self) -> int:
        return self._groups.local.Get_size()

    def Get_remote_size(self) -> int:
        return self._communicator.size

    def Get_remote_group(self) -> Group:
        _, both, remote = self._groups
        return Group._from_members(both._communicator.members[remote.start : remote.stop])

    rank = property(Get_rank)
    size = property(Get_size)
    remote_size = property(Get_remote_size)
    remote_group = property(Get_remote_group)

    def Compare(self, comm: Comm) -> int:
        if (likeness := super().Compare(comm)) == UNEQUAL:
            return likeness
        remote = self.Get_remote_group().Compare(Intercomm(comm).Get_remote_group())
        return remote if remote in (SIMILAR, UNEQUAL) else likeness

    def Dup(self, info: Info | None = None) -> Self:
        _, both, remote = self._groups
        twin = self._over(both.Dup(), remote)
        twin._live.errhandler = self._live.errhandler
        twin._live.hints = dict(self._live.hints if info is None else info.items())
        return self._copy_attributes(twin)

    Clone = Dup_with_info = Dup

    def Merge(self, high: bool = False) -> Any:
        merged = self._groups.both.Split(0, bool(high))
        merged._live.errhandler = self._live.errhandler
        return merged

    # In these collectives, rank 0 of each group exchanges the data with the other group.

    def bcast(self, obj: Any = None, root: int = 0) -> Any:
        local, both, remote = self._groups
        if root == ROOT:
            both.send(obj, remote[0])
        if root in (ROOT, PROC_NULL):
            return None
        self._communicator.is_root(root)
        return local.bcast(None if local.rank else both.recv(source=remote[root]))

    def Bcast(self, buf: Any, root: int = 0) -> None:
        local, both, remote = self._groups
        if root == ROOT:
            both.Send(buf, remote[0])
        elif root != PROC_NULL:
            self._communicator.is_root(root)
            if local.rank == 0:
                both.Recv(buf, remote[root])
            local.Bcast(buf)

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        local, both, remote = self._groups
        total = local.reduce(sendobj, op)
        return local.bcast(None if local.rank else both.sendrecv(total, remote[0], source=remote[0]))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        local, both, remote = self._groups
        if sendbuf is IN_PLACE or sendbuf is None:
            raise self._communicator.fail(ERR_BUFFER, "an intercommunicator has no IN_PLACE")
        local.Reduce(sendbuf, recvbuf, op)
        if local.rank == 0:
            both.Sendrecv_replace(recvbuf, remote[0], source=remote[0])
        local.Bcast(recvbuf)

    Create_from_groups = unsupported(NEWER)


for _name in dir(Comm):
    if _COLLECTIVES.match(_name) and _name not in vars(Intercomm):
        _refusal = unsupported(f"{_name} on an intercommunicator")
        setattr(Intercomm, _name, functools.wraps(getattr(Comm, _name))(_refusal))
Comm._parent = Intercomm
