# compile: cython
"""One client's rings and doorbells, as the pump serves them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import MILLISECOND, SECOND
from fabric_core.node.arena import Arena
from fabric_core.node.mailbox import Mailbox
from fabric_core.node.node import Node
from fabric_core.ring.layout import ASLEEP, ATTENDING, CLIENT_CORE, COMPLETION_WORDS, DAEMON_CORE, PENDING
from fabricd.pump import Pump, Source
from fabricd.syscalls import wake_client

# How long records may lie unread before the client's background thread is woken.
UNREAD_TIME: Final = 1 * MILLISECOND
STALL_RETRY: Final = 20 * MILLISECOND  # between tries, while the daemon has no memory for a record


def _shares_our_session(pid: int) -> bool:
    """Whether a yield can reach this process. Linux divides a core among sessions and services first."""
    try:
        return pid != 0 and os.getsid(pid) == os.getsid(0)  # pid 0: in another PID namespace
    except OSError:
        return False


class ClientRings(Source):
    """Serves one client. `evict` is called with the reason if the client breaks the protocol.

    `doorbells` holds the descriptors on which the client, the daemon and the client's background thread wait.
    The first and the last are the ends of a socket pair, so writing to one of them wakes whoever waits on the
    other.
    """

    def __init__(
        self,
        pump: Pump,
        node: Node,
        mailbox: Mailbox,
        doorbells: tuple[int, int, int],
        evict: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._pump = pump
        self._node = node
        self._mailbox = mailbox
        self._arena: Arena = mailbox.arena  # it has no memory once the client is gone
        self._to_thread: int = doorbells[0]
        self._doorbell: int = doorbells[1]
        self._to_client: int = doorbells[2]
        self._evict = evict
        self._watched = 0  # the completion ring's tail when the timer was last set
        self._patience = UNREAD_TIME
        self._in_other_session: bool = not _shares_our_session(mailbox.pid)
        if self._in_other_session:
            pump.count_other_session(1)
        pump.clients[mailbox.life] = self
        pump.watch(self._doorbell, self, False, True)  # edge-triggered, so it is never read
        pump.activate(self)
        self.written()

    def close(self) -> None:
        self._pump.unwatch(self._doorbell)
        if self._in_other_session:
            self._pump.count_other_session(-1)
            self._pump.note_core(self, 0)
        del self._pump.clients[self._mailbox.life]

    def ready(self, readable: bool, writable: bool) -> None:
        self._pump.activate(self)
        self.poll()

    def poll(self) -> bool:
        if not self._arena.memory.size or not self._arena.submissions.ready():
            return False
        self._exchange_cores()
        return self._serve(False)

    def _exchange_cores(self) -> None:
        header = self._arena.memory
        if self._in_other_session and header.size:
            if header.acquire(DAEMON_CORE) != self._pump.core:
                header.publish(DAEMON_CORE, self._pump.core)
            self._pump.note_core(self, header.acquire(CLIENT_CORE))

    def needs_core(self, core: int) -> bool:
        header = self._arena.memory
        if not header.size or header.acquire(CLIENT_CORE) != core:
            return False
        return header.acquire(COMPLETION_WORDS + ASLEEP) == 0

    def audit(self) -> bool:
        """Serve the ring and collect the receipts too. Returns whether there was any work."""
        return self._serve(True)

    def _serve(self, thoroughly: bool) -> bool:
        try:
            served = self._node.audit(self._mailbox) if thoroughly else self._node.serve(self._mailbox)
        except ProtocolError as error:
            self._evict(f"it sent {error}")
            served = True
        else:
            if self._mailbox.stalled and not self.due:
                self._watch(STALL_RETRY)
        return served

    def rest(self) -> bool:
        return not self._arena.memory.size or self._arena.submissions.mark_asleep() or self._mailbox.stalled

    def written(self) -> None:
        ring = self._arena.completions
        if ring.corrupt:
            self._evict("it sent a corrupt position for its completion ring")
            return
        if self._mailbox.violation:
            self._evict(f"it sent {self._mailbox.violation}")
            return
        self._exchange_cores()
        if ring.take_sleeper():
            wake_client(self._to_client)
        elif not self.polled_until:
            # The client is awake and likely to answer. Poll its ring, so that it need not signal the
            # doorbell.
            self._arena.submissions.mark_awake()
            self._pump.activate(self)
        if not self.due or self._patience > UNREAD_TIME:
            self._watch(UNREAD_TIME)

    def _watch(self, patience: int) -> None:
        self._watched = self._arena.completions.tail
        self._patience = patience
        self._pump.call_at(self, self._pump.now() + patience)

    def only_waits(self) -> bool:
        header = self._arena.memory
        ring = self._arena.completions
        return not header.size or (header.acquire(ATTENDING) != 0 and ring.read() == ring.tail)

    def tick(self, now: int) -> None:
        """Wake the client's background thread if records lie unread that its operations need.

        So transfers advance while the program computes, and records do not pile up in the daemon.
        """
        busy = self.audit()  # the client signals no doorbell for receipts
        header = self._arena.memory
        if not header.size:
            return
        ring = self._arena.completions
        read = ring.read()
        # An unanswered FILL counts too: it may have crossed the PARTs of a send that is no longer pending.
        needed = ring.overflow or header.acquire(PENDING) != 0 or self._mailbox.outbox.filling.count > 0
        if read < self._watched and needed:
            if not header.acquire(ATTENDING):
                wake_client(self._to_thread)
        elif self._watched <= read < ring.tail:
            busy = True
        elif not self._mailbox.awaits_receipts():
            return
        self._watch(UNREAD_TIME if busy else min(2 * self._patience, SECOND))
