# compile: cython
"""The pieces of an arena that matched transfers pass through, in one direction."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from fabric_core.limits import MIB
from fabric_core.native.fifo import Fifo

if TYPE_CHECKING:
    from fabric_core.node.state import Flow

FLOW_WINDOW: Final = 4 * MIB  # in flight between two endpoints, in one direction


class Reserve:
    """Lends pieces. Half are kept for flows that hold none, so stalled flows cannot stop the others."""

    def __init__(self, start: int, count: int, piece: int) -> None:
        self.piece = piece
        self.count = count
        # A stack: the piece used last is the one still in cache, and the rest are never touched.
        self.free: list[int] = list(range(start + (count - 1) * piece, start - 1, -piece))
        self.waiting: Fifo[Flow] = Fifo()  # flows that hold none, and found none

    def take(self, held: int) -> int:
        """The place of a piece for a flow that has `held` already, or -1."""
        spare = len(self.free)
        if not spare or (held and (2 * spare <= self.count or held * self.piece >= FLOW_WINDOW)):
            return -1
        return self.free.pop()
