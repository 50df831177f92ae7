# compile: cython
"""Sends that wait for a match. There may be a million, so each is a row of three words and no object."""

from __future__ import annotations

from typing import Final

from fabric_core.native.memory import Memory, allocate
from fabric_core.ring.blocks import Block, cut

ROW: Final = 24
PAGE: Final = 128 * ROW


class PendingTable:
    """Rows in the order they were added. Any column whose values rise can be searched.

    `seek` moves a cursor to a row, on which `word` and `remove` then act.
    """

    def __init__(self) -> None:
        self.count = 0
        self._pages: list[Block] = []
        self._index = 0
        self._at = 0

    def add(self, first: int, second: int, third: int) -> None:
        page: Block | None = self._pages[-1] if self._pages else None
        if page is None or page.end == page.memory.size:
            page = Block(allocate(PAGE), 0)
            self._pages.append(page)
        page.memory.put(page.end, first)
        page.memory.put(page.end + 8, second)
        page.memory.put(page.end + 16, third)
        page.end += ROW
        self.count += 1

    def seek(self, column: int, key: int) -> int:
        """Move to the first row whose value in `column` is at least `key`. Returns that value, or -1."""
        page: Block
        low: int = 0
        high: int = len(self._pages)
        while low < high:
            middle: int = (low + high) // 2
            page = self._pages[middle]
            if page.memory.get(page.end - ROW + 8 * column) < key:
                low = middle + 1
            else:
                high = middle
        if low == len(self._pages):
            return -1
        self._index = low
        page = self._pages[low]
        low = 0
        high = page.end // ROW
        while low < high:
            middle = (low + high) // 2
            if page.memory.get(middle * ROW + 8 * column) < key:
                low = middle + 1
            else:
                high = middle
        self._at = low * ROW
        return self.word(column)

    def word(self, column: int) -> int:
        page: Block = self._pages[self._index]
        return page.memory.get(self._at + 8 * column)

    def remove(self) -> None:
        cut(self._pages, self._index, self._at, ROW)
        self.count -= 1

    def dump(self) -> memoryview:
        return memoryview(b"".join([memoryview(page.memory)[: page.end] for page in self._pages]))

    def load(self, rows: Memory) -> None:
        """Fill an empty table with the rows that `dump` returned."""
        if rows.size % ROW:
            raise ValueError(f"a table of {rows.size} bytes")
        at: int
        for at in range(0, rows.size, PAGE):
            page = Block(rows.clone(at, min(rows.size - at, PAGE)), 0)
            page.end = page.memory.size
            self._pages.append(page)
        self.count = rows.size // ROW
