# compile: cython
"""The datagrams of an encrypted link. Each is sealed on its own, so any may be lost or overtaken.

The prefix stays readable, to find the link by. The ciphertext follows, then its tag, then its counter.
"""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import DATAGRAM_TRAILER, WORD
from fabric_core.datagram.constants import PREFIX
from fabric_core.native.memory import Memory, allocate, zeroed

SLOTS: Final = 512  # a datagram that this many have overtaken may be taken for a repeat


class Sealing:
    """Seals and opens one link's datagrams, and lets none through twice. A `length` includes the trailer."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._prefix: Memory = allocate(PREFIX)
        self._floors: Memory = zeroed(SLOTS * WORD)  # by counter modulo SLOTS: the lowest that is new

    def seal(self, out: Memory, data: Memory, start: int, length: int) -> None:
        """Write a datagram of `data` to the same place in `out`."""
        self._prefix.copy(0, data, start, PREFIX)
        out.copy(start, data, start, PREFIX)
        out.put(start + length - WORD, self._session.counter())
        body: int = start + PREFIX
        self._session.seal(out, body, data, body, length - PREFIX - DATAGRAM_TRAILER, self._prefix)

    def open(self, out: Memory, data: Memory, start: int, length: int) -> bool:
        """Whether the datagram is authentic and new. If so, `out` starts with what was sealed."""
        counter: int = data.get(start + length - WORD)
        self._prefix.copy(0, data, start, PREFIX)
        if length > out.size or not self._session.open(
            counter, out, PREFIX, data, start + PREFIX, length - PREFIX - WORD, self._prefix
        ):
            self._session.count_failure()
            return False
        slot: int = counter % SLOTS * WORD
        if counter < self._floors.get(slot):
            return False
        self._floors.put(slot, counter + 1)
        out.copy(0, self._prefix, 0, PREFIX)
        return True
