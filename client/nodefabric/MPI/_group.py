"""`Group`: an ordered set of the job's processes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import index as as_int
from typing import Self

from nodefabric.MPI._constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from nodefabric.MPI._error_classes import ERR_ARG, ERR_GROUP, ERR_RANK
from nodefabric.MPI._errors import Error
from nodefabric.MPI._handles import Handle
from nodefabric.MPI._session import session

Ranges = Sequence[tuple[int, int, int]]


class Group(Handle[dict[int, int]]):
    """The state maps each member's rank in `COMM_WORLD` to its rank in the group, in group order."""

    _kind, _error_class = "group", ERR_GROUP

    @classmethod
    def _from_members(cls, members: Iterable[int]) -> Self:
        return cls._of({member: rank for rank, member in enumerate(members)} or GROUP_EMPTY._state)

    def Free(self) -> None:
        self._live  # noqa: B018 (raises if null; `GROUP_EMPTY` may be freed, as any call may return it)
        self._let_go()

    def Get_size(self) -> int:
        return len(self._live)

    def Get_rank(self) -> int:
        return self._live.get(session.rank, UNDEFINED)

    size = property(Get_size)
    rank = property(Get_rank)

    def Translate_ranks(self, ranks: Sequence[int] | None = None, group: Group | None = None) -> list[int]:
        """The ranks that these members have in `group`, or by default in `COMM_WORLD`."""
        members = list(self._live)
        other = {member: member for member in members} if group is None else group._live
        return [
            PROC_NULL if rank == PROC_NULL else other.get(members[self._checked(rank)], UNDEFINED)
            for rank in (range(len(members)) if ranks is None else ranks)
        ]

    def Compare(self, group: Group) -> int:
        if self._live == group._live:
            return IDENT
        return SIMILAR if self._live.keys() == group._live.keys() else UNEQUAL

    def Dup(self) -> Self:
        return self._from_members(self._live)

    @classmethod
    def Union(cls, group1: Group, group2: Group) -> Self:
        return cls._from_members(group1._live | group2._live)

    @classmethod
    def Intersection(cls, group1: Group, group2: Group) -> Self:
        return cls._from_members(filter(group2._live.__contains__, group1._live))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: Group, group2: Group) -> Self:
        return cls._from_members(member for member in group1._live if member not in group2._live)

    def Incl(self, ranks: Sequence[int]) -> Self:
        members = list(self._live)
        return self._from_members(members[rank] for rank in self._distinct(ranks))

    def Excl(self, ranks: Sequence[int]) -> Self:
        left_out = set(self._distinct(ranks))
        return self._from_members(member for member, rank in self._live.items() if rank not in left_out)

    def Range_incl(self, ranks: Ranges) -> Self:
        return self.Incl(self._expanded(ranks))

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Excl(self._expanded(ranks))

    def _checked(self, rank: int) -> int:
        if not 0 <= as_int(rank) < len(self._live):
            raise Error(ERR_RANK, f"there is no rank {rank} in a group of {len(self._live)}")
        return rank

    def _distinct(self, ranks: Sequence[int]) -> list[int]:
        checked = [self._checked(rank) for rank in ranks]
        if len(set(checked)) < len(checked):
            raise Error(ERR_RANK, "a rank is named twice")
        return checked

    def _expanded(self, ranges: Ranges) -> list[int]:
        ranks: list[int] = []
        for first, last, stride in ranges:
            if stride == 0:
                raise Error(ERR_ARG, "the stride of a range of ranks is 0")
            ranks += map(self._checked, range(first, last + (1 if stride > 0 else -1), stride))
        return ranks


GROUP_NULL = Group._define("GROUP_NULL", None)
GROUP_EMPTY = Group._define("GROUP_EMPTY", {})
