# compile: cython
"""Keeps the offers that nobody has answered yet. There may be a million, so each is a row and no object."""

from __future__ import annotations

from typing import Final

from fabric_core.native.memory import Memory, allocate

# A row's words. One that has been taken has the handle 0.
KEY: Final = 0
HANDLE: Final = 8
SIZE: Final = 16
DETAIL: Final = 24
ROW: Final = 32
FEW: Final = 64 * ROW


class Shelf:
    """Rows under rising keys. `handle`, `size` and `detail` are those of the row last taken."""

    def __init__(self) -> None:
        self.count = 0
        self.handle = 0
        self.size = 0
        self.detail = 0
        self._rows: Memory = allocate(0)
        self._end = 0

    def put(self, key: int, handle: int, size: int, detail: int) -> None:
        if self._end == self._rows.size:
            self._repack()
        self._rows.put4(self._end, key, handle, size, detail)
        self._end += ROW
        self.count += 1

    def take(self, key: int) -> bool:
        """Returns whether it was there."""
        at = self._seek(key)
        if at == self._end or self._rows.get(at + KEY) != key or not self._rows.get(at + HANDLE):
            return False
        self.handle = self._rows.get(at + HANDLE)
        self.size = self._rows.get(at + SIZE)
        self.detail = self._rows.get(at + DETAIL)
        self._rows.put(at + HANDLE, 0)
        self.count -= 1
        if self._end > FEW and self._end > 4 * self.count * ROW:
            self._repack()
        return True

    def latest(self, count: int, handle: int) -> list[int]:
        """The keys of the last `count` rows with that handle, or with any if it is 0, in rising order."""
        keys: list[int] = []
        at = self._end
        while len(keys) < count:
            at -= ROW
            found = self._rows.get(at + HANDLE)
            if found and handle in (0, found):
                keys.append(self._rows.get(at + KEY))
        keys.reverse()
        return keys

    def _seek(self, key: int) -> int:
        """Where the first row is whose key is not less."""
        low: int = 0
        high: int = self._end // ROW
        while low < high:
            middle: int = (low + high) // 2
            if self._rows.get(middle * ROW + KEY) < key:
                low = middle + 1
            else:
                high = middle
        return low * ROW

    def _repack(self) -> None:
        """Drop the rows that were taken, and leave room for as many as remain."""
        rows = allocate(max(2 * self.count * ROW, FEW))
        end: int = 0
        at: int
        for at in range(0, self._end, ROW):
            if self._rows.get(at + HANDLE):
                rows.copy(end, self._rows, at, ROW)
                end += ROW
        self._rows = rows
        self._end = end
