"""The launcher's view of PMI's barriers, each over the whole job or a group of its ranks."""

from collections import Counter

from fabricctl.launch import messages


class Barriers:
    """Groups may overlap, and the threads of one rank may wait in several barriers, or twice in one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[messages.Barrier, Counter[int]] = {}
        self._fresh: dict[str, str] = {}  # what ranks have put since the last release
        self._exited: dict[int, str] = {}

    def enter(self, entry: messages.InBarrier) -> messages.Release | None:
        """Returns the release if this rank is the last to come."""
        self._fresh |= entry.values
        barrier = entry.barrier
        entries = self._entries.setdefault(barrier, Counter())
        entries[entry.rank] += 1
        if len(entries) < (len(barrier.ranks) or self._size):
            return None
        entries -= Counter(entries.keys())
        if not entries:
            del self._entries[barrier]
        values, self._fresh = self._fresh, {}
        return messages.Release(barrier, values)

    def exited(self, rank: int, name: str) -> None:
        self._exited[rank] = name

    def missing(self) -> str:
        """The first rank to have exited that a barrier waits for."""
        awaited = (name for each in self._entries for rank, name in self._exited.items() if each.has(rank))
        return next(awaited, "")
