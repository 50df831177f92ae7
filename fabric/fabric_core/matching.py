# compile: cython
"""MPI's matching rules: the earliest receive that fits takes the earliest message that fits.

Every search costs the same however much is queued. Entries are filed in chains by a pattern of
(context, source, tag); the four *shapes* of a pattern are its ways of having wildcards.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Final, final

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


@final
class Cell:
    """An entry's place in one circular chain. The cell that anchors a chain has no entry."""

    before: Cell
    after: Cell
    entry: Entry | None
    sibling: Cell | None  # the same entry, in the chain of another shape
    key: int  # of an anchor


def shape_of(source: int, tag: int) -> int:
    return (ANY_SOURCE if source == ANY else 0) | (ANY_TAG if tag == ANY else 0)


def _key(shape: int, context: int, source: int, tag: int) -> int:
    mixed: int = (context * STIR + (0 if shape & ANY_SOURCE else source)) * STIR + (
        0 if shape & ANY_TAG else tag
    )
    return (mixed * SHAPES + shape) & KEY_MASK


def _new_cell(entry: Entry | None, key: int) -> Cell:
    cell = Cell()
    cell.entry = entry
    cell.sibling = None
    cell.key = key
    cell.before = cell.after = cell
    return cell


class Chains:
    """Entries in order, by pattern. Patterns whose keys collide share a chain."""

    def __init__(self) -> None:
        self.count = 0
        self._anchors: dict[int, Cell] = {}
        # Most programs use one pattern many times running. Its chain is kept at hand, even while empty.
        self._recent: Cell = _new_cell(None, -1)
        self._anchors[-1] = self._recent

    def _anchor(self, key: int) -> Cell:
        if key != self._recent.key:
            anchor: Cell | None = self._anchors.get(key)
            if anchor is None:
                anchor = self._anchors[key] = _new_cell(None, key)
            former = self._recent
            self._recent = anchor
            self._prune(former)
        return self._recent

    def _prune(self, cell: Cell) -> None:
        if cell.after is cell and cell is not self._recent:
            del self._anchors[cell.key]
            cell.before = cell.after = _NOWHERE

    def file(self, entry: Entry, shape: int) -> None:
        anchor = self._anchor(_key(shape, entry.context, entry.source, entry.tag))
        successor: Cell = anchor
        last = anchor.before.entry
        # A new entry goes last. One that is put back belongs near the front.
        if last is not None and last.order > entry.order:
            successor = anchor.after
            while successor.entry is not None and successor.entry.order < entry.order:
                successor = successor.after
        cell = _new_cell(entry, 0)
        cell.sibling = entry.cell
        entry.cell = cell
        cell.after = successor
        cell.before = successor.before
        successor.before.after = cell
        successor.before = cell

    def first(self, shape: int, context: int, source: int, tag: int) -> Entry | None:
        key = _key(shape, context, source, tag)
        anchor: Cell | None = self._recent if key == self._recent.key else self._anchors.get(key)
        cell: Cell = _NOWHERE if anchor is None else anchor.after
        while (entry := cell.entry) is not None:
            if (
                entry.context == context
                and (shape & ANY_SOURCE or entry.source == source)
                and (shape & ANY_TAG or entry.tag == tag)
            ):
                return entry
            cell = cell.after
        return None

    def remove(self, entry: Entry) -> None:
        cell: Cell | None = entry.cell
        entry.cell = None
        self.count -= 1
        while cell is not None:
            cell.before.after = cell.after
            cell.after.before = cell.before
            self._prune(cell.before)
            cell = cell.sibling

    def entries(self) -> list[Entry]:
        """All of them, earliest first."""
        found: list[Entry] = []
        anchor: Cell
        for anchor in self._anchors.values():
            cell: Cell = anchor.after
            while cell.entry is not None:
                if cell.sibling is None:
                    found.append(cell.entry)
                cell = cell.after
        found.sort(key=attrgetter("order"))
        return found


_NOWHERE: Cell = _new_cell(None, -1)


@final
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


@final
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
