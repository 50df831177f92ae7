# compile: cython
"""The state of a datatype: its bounds, the basic elements in it, and its copy plan."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from nodefabric.MPI._raw import CopyPlan

MAX_SPAN: Final = 1 << 60  # of a datatype or a message, so that no sum of them overflows
_NO_STEPS = CopyPlan([])


class Typemap:
    """Built with `add` and `seal`, after which its layout never changes."""

    def __init__(self) -> None:
        self.size = 0
        self.lb = 0
        self.ub = 0
        self.true_lb = 0
        self.true_ub = 0
        self.extent = 0
        self.alignment = 1
        self.resized = False  # bounds from `Create_resized` take priority over those of the data
        self.elements = 0
        self.parts: list[tuple[int, Typemap]] = []  # its type signature; empty for a basic type
        self.unit: Typemap | None = None  # the one predefined type that all of it is made of
        self.steps: list[tuple[int, int, int, Any]] = []
        self.plan: CopyPlan = _NO_STEPS
        self.dense = False  # an item is one block of bytes

        self.code = ""  # NumPy's name for a basic type, such as "f8"
        self.char = "V"
        self.name = ""
        self.committed = False
        self.constructor: Any = None  # the call that made it
        self.attributes: dict[int, Any] = {}

    def add(self, part: Typemap, offset: int, count: int, stride: int) -> None:
        """Append `count` items of `part`, `stride` bytes apart."""
        if count == 0 or (part.size == 0 and not part.resized):
            return
        reach: int = max(abs(part.lb), abs(part.ub), abs(part.true_lb), abs(part.true_ub))
        if (
            float(count) * max(abs(float(stride)), part.size) + abs(float(offset)) + self.size + reach
            > MAX_SPAN
        ):
            raise OverflowError("the datatype would span more than 2**60 bytes")
        low: int = offset + min(0, (count - 1) * stride)
        high: int = offset + max(0, (count - 1) * stride)
        if part.resized > self.resized or not (self.size or self.resized):
            self.lb, self.ub, self.resized = low + part.lb, high + part.ub, part.resized
        elif part.resized == self.resized:
            self.lb, self.ub = min(self.lb, low + part.lb), max(self.ub, high + part.ub)
        if part.size:
            self.true_lb = min(self.true_lb, low + part.true_lb) if self.size else low + part.true_lb
            self.true_ub = max(self.true_ub, high + part.true_ub) if self.size else high + part.true_ub
            self._add_elements(part, count)
            self._add_step(part, offset, count, stride)

    def _add_elements(self, part: Typemap, count: int) -> None:
        self.unit = part.unit if self.size == 0 or self.unit is part.unit else None
        self.size += count * part.size
        self.elements += count * part.elements
        self.alignment = max(self.alignment, part.alignment)
        if self.parts and self.parts[-1][1] is part:
            count += self.parts.pop()[0]
        self.parts.append((count, part))

    def _add_step(self, part: Typemap, offset: int, count: int, stride: int) -> None:
        if not part.dense:
            self.steps.append((offset, count, stride, part.plan))
        elif count > 1 and stride != part.size:
            self.steps.append((offset + part.true_lb, count, stride, part.size))
        else:
            self._add_block(offset + part.true_lb, count * part.size)

    def _add_block(self, offset: int, length: int) -> None:
        if self.steps:
            start, count, _, body = self.steps[-1]
            if count == 1 and isinstance(body, int) and start + body == offset:
                self.steps[-1] = (start, 1, 0, body + length)
                return
        self.steps.append((offset, 1, 0, length))

    def seal(self) -> Typemap:
        if not self.resized:
            self.ub += (self.lb - self.ub) % self.alignment
        self.extent = self.ub - self.lb
        self.dense = not self.steps or (
            len(self.steps) == 1 and self.steps[0][1] == 1 and isinstance(self.steps[0][3], int)
        )
        self.plan = CopyPlan(self.steps)
        self.steps = []
        return self

    def is_contiguous(self, count: int) -> bool:
        return self.dense and (count <= 1 or self.size == self.extent)

    def elements_in(self, size: int) -> int:
        """How many basic elements the first `size` packed bytes hold; -1 if they end within one."""
        part: Typemap
        if self.size == 0:
            return 0
        elements: int = size // self.size * self.elements
        size %= self.size
        for count, part in self.parts:
            taken: int = min(size, count * part.size)
            inner: int = part.elements_in(taken)
            if inner < 0:
                return -1
            elements += inner
            size -= taken
        return -1 if size else elements

    def size_of(self, elements: int) -> int:
        """The packed size of the first `elements` basic elements."""
        part: Typemap
        if self.elements == 0:
            return 0
        size: int = elements // self.elements * self.size
        elements %= self.elements
        for count, part in self.parts:
            taken: int = min(elements, count * part.elements)
            size += part.size_of(taken)
            elements -= taken
        return size


def basic(code: str, char: str, size: int, alignment: int) -> Typemap:
    typemap = Typemap()
    typemap.code, typemap.char, typemap.alignment = code, char, alignment
    typemap.size = typemap.ub = typemap.true_ub = size
    typemap.elements = 1
    typemap.unit = typemap
    typemap.steps.append((0, 1, 0, size))
    return typemap.seal()


def repeated(part: Typemap, count: int, stride: int, offset: int = 0) -> Typemap:
    typemap = Typemap()
    typemap.add(part, offset, count, stride)
    return typemap.seal()


def composed(blocks: Iterable[tuple[int, int, Typemap]]) -> Typemap:
    """A type of blocks, each given as (count, offset in bytes, type)."""
    part: Typemap
    typemap = Typemap()
    for count, offset, part in blocks:
        typemap.add(part, offset, count, part.extent)
    return typemap.seal()


def resized(part: Typemap, lb: int, extent: int) -> Typemap:
    if abs(float(lb)) + abs(float(extent)) > MAX_SPAN:
        raise OverflowError("the datatype would span more than 2**60 bytes")
    typemap = Typemap()
    typemap.add(part, 0, 1, 0)
    typemap.lb, typemap.ub, typemap.resized = lb, lb + extent, True
    return typemap.seal()
