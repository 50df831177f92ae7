# compile: cython
"""Tells a client when all of its earlier sends are at their receivers' nodes."""

from __future__ import annotations

from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_REQUESTS, NEVER
from fabric_core.node.arena import Arena
from fabric_core.ring.records import ECHO
from fabric_core.wire.frames import Owner


class Batch(Owner):
    """The sends between two flushes. Each counts in `loans` until it has arrived or failed."""

    def __init__(self, flushes: Flushes, number: int) -> None:
        Owner.__init__(self)
        self.number = number
        self.request = 0  # the client's number for the flush that closed this batch
        self.last_offer: int = NEVER  # offers up to this number belong to this batch or an older one
        self._flushes = flushes

    def freed(self) -> None:
        self._flushes.answer()


class Flushes:
    """One endpoint's batches. A flush waits for each of them except `current`."""

    def __init__(self, arena: Arena) -> None:
        self.current = Batch(self, 0)
        self.batches: dict[int, Batch] = {0: self.current}
        self.oldest = 0
        self._arena = arena

    def close(self, request: int, last_offer: int) -> None:
        if len(self.batches) > MAX_REQUESTS:
            raise ProtocolError(f"more than {MAX_REQUESTS} flushes at once")
        self.current.request = request
        self.current.last_offer = last_offer
        self.current = Batch(self, self.current.number + 1)
        self.batches[self.current.number] = self.current

    def answer(self) -> None:
        while self.oldest != self.current.number:
            batch: Batch = self.batches[self.oldest]
            if batch.loans:
                return
            del self.batches[self.oldest]
            self.oldest += 1
            self._arena.writer().tell(ECHO, batch.request, 0)

    def batch_of(self, offer: int) -> Batch:
        low: int = self.oldest
        high: int = self.current.number
        while low < high:
            middle: int = (low + high) // 2
            batch: Batch = self.batches[middle]
            if batch.last_offer < offer:
                low = middle + 1
            else:
                high = middle
        return self.batches[low]
