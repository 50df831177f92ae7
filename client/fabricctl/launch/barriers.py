"""The launcher's count of who is in each PMI barrier, over the whole job or a group of its ranks."""

from collections import Counter

from fabricctl.launch import messages


class Barriers:
    """The open barriers. Groups may overlap, and one rank's threads may wait in several, or twice in one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[messages.Barrier, Counter[int]] = {}
        self._fresh: dict[str, str] = {}  # the keys and values that ranks have put since the last release
        self._exited: dict[int, str] = {}

    def enter(self, entry: messages.InBarrier) -> messages.Release | None:
        """Count a rank in. Returns the release if it was the last rank to come."""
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
        """The name of the first rank that has exited though a barrier waits for it, or ""."""
        awaited = (name for each in self._entries for rank, name in self._exited.items() if each.has(rank))
        return next(awaited, "")
