# compile: cython
"""Encrypts the datagrams of a link. Each is sealed on its own, so any may be lost or reordered.

The prefix stays readable, because it identifies the link. The ciphertext, the tag and the counter follow.
"""

from __future__ import annotations

from typing import Final

from fabric_core.crypto.cipher import Session
from fabric_core.crypto.constants import DATAGRAM_TRAILER, WORD
from fabric_core.datagram.constants import PREFIX
from fabric_core.native.memory import Memory, allocate, zeroed

SLOTS: Final = 512  # a datagram that this many later ones have overtaken may be dropped as a replay


class Sealing:
    """Seals and opens one link's datagrams, and drops replays. Every `length` includes the trailer."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._prefix: Memory = allocate(PREFIX)
        self._floors: Memory = zeroed(SLOTS * WORD)  # for each counter modulo SLOTS, the lowest new value

    def seal(self, out: Memory, data: Memory, start: int, length: int) -> None:
        """Encrypt the datagram at `start` in `data` to the same offset in `out`."""
        self._prefix.copy(0, data, start, PREFIX)
        out.copy(start, data, start, PREFIX)
        out.put(start + length - WORD, self._session.counter())
        body: int = start + PREFIX
        self._session.seal(out, body, data, body, length - PREFIX - DATAGRAM_TRAILER, self._prefix)

    def open(self, out: Memory, data: Memory, start: int, length: int) -> bool:
        """Whether the datagram is authentic and new. If so, its plaintext is at the start of `out`."""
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
