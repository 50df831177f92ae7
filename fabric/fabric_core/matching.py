# compile: cython
"""MPI's matching rules: the earliest receive that fits takes the earliest message that fits.

Every search costs the same however much is queued. Entries are filed in chains by a pattern of
(context, source, tag); the four *shapes* of a pattern are its ways of having wildcards.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Final

ANY: Final = -1
ANY_SOURCE: Final = 1  # the bits of a shape
ANY_TAG: Final = 2
SHAPES: Final = 4
KEY_MASK: Final = (1 << 60) - 1
STIR: Final = 0x2545_F491_4F6C_DD1D


class Entry:
    """A receive or a message. In a receive, `source` and `tag` may be `ANY`."""

    def __init__(self) -> None:
        self.context = 0
        self.source = ANY
        self.tag = ANY
        self.order = 0  # lower is earlier
        self.cell: Cell | None = None  # set while it is queued


class Cell:
    """An entry's place in one circular chain."""

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.shape = 0
        self.key: object = None
        self.before: Cell | None = None
        self.after: Cell | None = None
        self.sibling: Cell | None = None  # the same entry, in the chain of another shape


def shape_of(source: int, tag: int) -> int:
    return (ANY_SOURCE if source == ANY else 0) | (ANY_TAG if tag == ANY else 0)


def _key(shape: int, context: int, source: int, tag: int) -> int:
    mixed: int = (context * STIR + (0 if shape & ANY_SOURCE else source)) * STIR + (
        0 if shape & ANY_TAG else tag
    )
    return (mixed * SHAPES + shape) & KEY_MASK


class Chains:
    """Entries in order, by pattern. Patterns whose keys collide share a chain."""

    def __init__(self) -> None:
        self.count = 0
        self._heads: dict[object, Cell] = {}

    def file(self, entry: Entry, shape: int) -> None:
        cell = Cell()
        cell.entry = entry
        cell.shape = shape
        cell.key = _key(shape, entry.context, entry.source, entry.tag)
        cell.sibling = entry.cell
        entry.cell = cell
        head: Cell = self._heads.setdefault(cell.key, cell)
        if head is cell:
            cell.before = cell.after = cell
            return
        # A new entry goes last. One that is put back belongs near the front.
        successor: Cell = head
        if _order(head.before) > entry.order:
            while _order(successor) < entry.order:
                successor = _step(successor.after)
            if successor is head:
                self._heads[cell.key] = cell
        cell.after = successor
        cell.before = successor.before
        _step(successor.before).after = cell
        successor.before = cell

    def first(self, shape: int, context: int, source: int, tag: int) -> Entry | None:
        head: Cell | None = self._heads.get(_key(shape, context, source, tag))
        cell: Cell | None = head
        while cell is not None:
            entry = cell.entry
            if (
                entry is not None
                and entry.context == context
                and (shape & ANY_SOURCE or entry.source == source)
                and (shape & ANY_TAG or entry.tag == tag)
            ):
                return entry
            cell = None if cell.after is head else cell.after
        return None

    def remove(self, entry: Entry) -> None:
        cell = entry.cell
        entry.cell = None
        self.count -= 1
        while cell is not None:
            if cell.after is cell:
                del self._heads[cell.key]
            else:
                _step(cell.before).after = cell.after
                _step(cell.after).before = cell.before
                if self._heads[cell.key] is cell:
                    self._heads[cell.key] = _step(cell.after)
            cell.before = cell.after = None
            cell = cell.sibling

    def entries(self) -> list[Entry]:
        """All of them, earliest first."""
        found: list[Entry] = []
        head: Cell
        for head in self._heads.values():
            cell: Cell | None = head
            while cell is not None:
                if cell.entry is not None and cell.sibling is None:
                    found.append(cell.entry)
                cell = None if cell.after is head else cell.after
        found.sort(key=attrgetter("order"))
        return found


def _step(cell: Cell | None) -> Cell:
    assert cell is not None
    return cell


def _order(cell: Cell | None) -> int:
    assert cell is not None and cell.entry is not None
    return cell.entry.order


class Posted(Chains):
    """Receives that wait for a message. Each is filed once, under its own pattern."""

    def __init__(self) -> None:
        super().__init__()
        self._shapes = 0  # a bit for each shape used since the queue was last empty

    def add(self, receive: Entry) -> None:
        shape = shape_of(receive.source, receive.tag)
        self._shapes = (self._shapes if self.count else 0) | 1 << shape
        self.count += 1
        self.file(receive, shape)

    def match(self, context: int, source: int, tag: int) -> Entry | None:
        """The earliest receive that a message fits."""
        best: Entry | None = None
        shape: int
        for shape in range(SHAPES if self.count else 0):
            if self._shapes >> shape & 1:
                found = self.first(shape, context, source, tag)
                if found is not None and (best is None or found.order < best.order):
                    best = found
        return best


class Unexpected(Chains):
    """Messages that wait for a receive. Each is filed under every shape that has been searched for."""

    def __init__(self) -> None:
        super().__init__()
        self._shapes = 0

    def add(self, message: Entry) -> None:
        self._shapes = self._shapes or 1 << (ANY_SOURCE | ANY_TAG)
        self.count += 1
        shape: int
        for shape in range(SHAPES):
            if self._shapes >> shape & 1:
                self.file(message, shape)

    def match(self, context: int, source: int, tag: int) -> Entry | None:
        """The earliest message that fits a receive."""
        shape = shape_of(source, tag)
        if not self._shapes >> shape & 1:
            self._shapes |= 1 << shape
            message: Entry
            for message in self.entries():
                self.file(message, shape)
        return self.first(shape, context, source, tag) if self.count else None
