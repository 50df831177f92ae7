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
DEEP: Final = 4096  # unexpected messages
KEY_MASK: Final = (1 << 60) - 1
STIR: Final = 0x2545_F491_4F6C_DD1D


class Cell:
    """A place in one circular chain. The cell that anchors a chain has no entry."""

    before: Cell
    after: Cell
    entry: Entry | None = None  # while it is in a chain
    sibling: Cell | None = None  # the same entry, in the chain of another shape


@final
class Anchor(Cell):
    key: int


class Entry(Cell):
    """A receive or a message, and its own first cell. In a receive, `source` and `tag` may be `ANY`."""

    context: int = 0
    source: int = 0
    tag: int = 0
    order: int = 0  # lower is earlier

    def is_queued(self) -> bool:
        return self.entry is not None


def shape_of(source: int, tag: int) -> int:
    return (ANY_SOURCE if source == ANY else 0) | (ANY_TAG if tag == ANY else 0)


def _key(shape: int, context: int, source: int, tag: int) -> int:
    mixed: int = (context * STIR + (0 if shape & ANY_SOURCE else source)) * STIR + (
        0 if shape & ANY_TAG else tag
    )
    return (mixed * SHAPES + shape) & KEY_MASK


def _new_anchor(key: int) -> Anchor:
    anchor = Anchor()
    anchor.key = key
    anchor.before = anchor.after = anchor
    return anchor


class Chains:
    """Entries in order, by pattern. Patterns whose keys collide share a chain."""

    def __init__(self) -> None:
        self.count = 0
        self._nowhere: Anchor = _new_anchor(-1)  # cells out of use point here, and keep no neighbour alive
        # Most programs use one pattern many times running. Its chain is kept at hand, even while empty.
        self._recent: Anchor = _new_anchor(-1)
        self._anchors: dict[int, Anchor] = {-1: self._recent}

    def _turn_to(self, key: int) -> None:
        anchor: Anchor | None = self._anchors.get(key)
        if anchor is None:
            anchor = self._anchors[key] = _new_anchor(key)
        former = self._recent
        self._recent = anchor
        if former.after is former:
            self._drop(former)

    def _drop(self, anchor: Anchor) -> None:
        del self._anchors[anchor.key]
        anchor.before = anchor.after = self._nowhere

    def _file(self, entry: Entry, shape: int) -> None:
        key = _key(shape, entry.context, entry.source, entry.tag)
        if key != self._recent.key:
            self._turn_to(key)
        successor: Cell = self._recent
        last = successor.before.entry
        # A new entry goes last. One that is put back belongs near the front.
        if last is not None and last.order > entry.order:
            successor = successor.after
            while successor.entry is not None and successor.entry.order < entry.order:
                successor = successor.after
        cell: Cell = entry
        if entry.entry is not None:
            cell = Cell()
            cell.sibling = entry.sibling
            entry.sibling = cell
        cell.entry = entry
        cell.after = successor
        cell.before = successor.before
        successor.before.after = cell
        successor.before = cell

    def _first(self, shape: int, context: int, source: int, tag: int) -> Entry | None:
        key = _key(shape, context, source, tag)
        anchor: Anchor = self._recent if key == self._recent.key else self._anchors.get(key, self._nowhere)
        cell: Cell = anchor.after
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
        self.count -= 1
        cell: Cell | None = entry
        while cell is not None:
            before = cell.before
            before.after = cell.after
            cell.after.before = before
            if before.after is before and before is not self._recent:
                self._drop(before)  # type: ignore[arg-type]
            cell = cell.sibling
        entry.before = entry.after = self._nowhere
        entry.entry = entry.sibling = None

    def entries(self) -> list[Entry]:
        """All of them, earliest first."""
        found: list[Entry] = []
        anchor: Anchor
        for anchor in self._anchors.values():
            cell: Cell = anchor.after
            while cell.entry is not None:
                if cell.entry is cell:
                    found.append(cell.entry)
                cell = cell.after
        found.sort(key=attrgetter("order"))
        return found


@final
class Posted(Chains):
    """Receives that wait for a message. Each is filed once, under its own pattern."""

    def __init__(self) -> None:
        super().__init__()
        self._shapes = 0  # a bit for each shape used since the queue was last empty

    def add(self, receive: Entry) -> None:
        shape: int = shape_of(receive.source, receive.tag)
        self._shapes = (self._shapes if self.count else 0) | 1 << shape
        self.count += 1
        self._file(receive, shape)

    def match(self, context: int, source: int, tag: int) -> Entry | None:
        """The earliest receive that a message fits."""
        best: Entry | None = None
        shape: int
        for shape in range(SHAPES if self.count else 0):
            if self._shapes >> shape & 1:
                found = self._first(shape, context, source, tag)
                if found is not None and (best is None or found.order < best.order):
                    best = found
        return best


@final
class Unexpected(Chains):
    """Messages that wait for a receive, each filed under every shape searched for since there were none.

    A shape's first search files the whole queue. So that no search is slow, a deep queue has all shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._shapes: int = 1  # a bit for each

    def add(self, message: Entry) -> None:
        shape: int
        for shape in range(SHAPES if self.count == DEEP else 0):
            self._index(shape)
        self.count += 1
        for shape in range(SHAPES):
            if self._shapes >> shape & 1:
                self._file(message, shape)

    def match(self, context: int, source: int, tag: int) -> Entry | None:
        """The earliest message that fits a receive."""
        shape: int = shape_of(source, tag)
        if not self.count:
            self._shapes = 1 << shape
            return None
        self._index(shape)
        return self._first(shape, context, source, tag)

    def _index(self, shape: int) -> None:
        if not self._shapes >> shape & 1:
            self._shapes |= 1 << shape
            message: Entry
            for message in self.entries():
                self._file(message, shape)
