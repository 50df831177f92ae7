# compile: cython
"""One client's rings and bells, as the pump serves them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from fabric_core.errors import ProtocolError
from fabric_core.limits import MILLISECOND, SECOND
from fabric_core.node.node import Node
from fabric_core.node.state import Mailbox
from fabric_core.ring.layout import ATTENDING, PENDING
from fabricd.pump import Pump, Source
from fabricd.syscalls import ring_client

NEGLECT: Final = 1 * MILLISECOND  # how long records lie unread before the client's own thread is woken


class Doorway(Source):
    """`bells` are the client's, the daemon's and that of the client's thread. `evict` takes a reason.

    The first and the last are the ends of a socket pair, so each is rung by writing to the other.
    """

    def __init__(
        self,
        pump: Pump,
        node: Node,
        mailbox: Mailbox,
        bells: tuple[int, int, int],
        evict: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._pump = pump
        self._node = node
        self._mailbox = mailbox
        self._to_thread: int = bells[0]
        self._bell: int = bells[1]
        self._to_client: int = bells[2]
        self._evict = evict
        self._watched = 0  # the ring's tail when the present watch began
        self._patience = NEGLECT
        pump.clients[mailbox.life] = self
        pump.watch(self._bell, self, False, True)  # on its edge, so that it need never be read
        pump.activate(self)
        self.written()

    def close(self) -> None:
        self._pump.unwatch(self._bell)
        del self._pump.clients[self._mailbox.life]

    def ready(self, readable: bool, writable: bool) -> None:
        self._pump.activate(self)
        self.poll()

    def poll(self) -> bool:
        if not self._mailbox.attached or not self._mailbox.submissions.ready():
            return False
        return self._serve(False)

    def audit(self) -> bool:
        """Take even what rings no bell. Returns whether there was any."""
        return self._serve(True)

    def _serve(self, thoroughly: bool) -> bool:
        try:
            return self._node.audit(self._mailbox) if thoroughly else self._node.serve(self._mailbox)
        except ProtocolError as error:
            self._evict(f"it sent {error}")
            return True

    def rest(self) -> bool:
        return not self._mailbox.attached or self._mailbox.submissions.doze()

    def written(self) -> None:
        ring = self._mailbox.completions
        if ring.corrupt:
            self._evict("it sent a corrupt position for its completion ring")
            return
        if ring.take_sleeper():
            ring_client(self._to_client)
        elif not self.polled_until:
            self._mailbox.submissions.rouse()  # it is awake and about to answer, which then needs no bell
            self._pump.activate(self)
        if not self.due or self._patience > NEGLECT:
            self._watch(NEGLECT)

    def _watch(self, patience: int) -> None:
        self._watched = self._mailbox.completions.tail
        self._patience = patience
        self._pump.call_at(self, self._pump.now() + patience)

    def only_waits(self) -> bool:
        mailbox = self._mailbox
        if not mailbox.attached:
            return True
        return (
            mailbox.arena.acquire(ATTENDING) != 0 and mailbox.completions.read() == mailbox.completions.tail
        )

    def tick(self, now: int) -> None:
        """Started operations must advance while the program computes, and receipts ring no bell."""
        mailbox = self._mailbox
        busy = self.audit()
        if not mailbox.attached:
            return
        read = mailbox.completions.read()
        if read < self._watched and mailbox.arena.acquire(PENDING):
            if not mailbox.arena.acquire(ATTENDING):
                ring_client(self._to_thread)
        elif self._watched <= read < mailbox.completions.tail:
            busy = True
        elif not mailbox.awaits_receipts():
            return
        self._watch(NEGLECT if busy else min(2 * self._patience, SECOND))
