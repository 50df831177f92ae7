# compile: cython
"""Decides whether an ack that is due may wait for an answer to carry it.

That saves a packet and a wake-up. But a daemon that has left its core to a program which computes may not run
for milliseconds, and its peer would resend meanwhile. So, as in TCP's ping-pong mode, a trunk defers acks
only while its traffic has been answered promptly.
"""

from __future__ import annotations

from fabric_core.limits import NEVER
from fabric_core.trunk.constants import ACK_DELAY, ACK_STREAK


class Deferral:
    def __init__(self) -> None:
        self.since: int = NEVER  # when the ack that is waiting was first deferred
        self._renewed = False  # the present flush has deferred it again, so no frame has carried it
        self._expired = False  # the next flush defers nothing
        self._unanswered_since: int = NEVER
        self._streak = 0

    def grant(self, now: int) -> bool:
        """An ack is due. Returns whether it may wait. Each flush asks again, until the ack has left."""
        self._unanswered_since = min(self._unanswered_since, now)
        if self._expired or self._streak < ACK_STREAK or now - self._unanswered_since >= ACK_DELAY:
            return False
        self.since = min(self.since, now)
        self._renewed = True
        return True

    def note_answer(self, now: int) -> None:
        """A frame is queued for the peer."""
        if self._unanswered_since != NEVER:
            self._streak = self._streak + 1 if now - self._unanswered_since < ACK_DELAY else 0
            self._unanswered_since = NEVER

    def expire(self) -> None:
        self._expired = True

    def begin_flush(self) -> None:
        self._renewed = False

    def end_flush(self) -> None:
        if not self._renewed:
            self.since = NEVER
        self._expired = False
