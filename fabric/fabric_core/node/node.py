# compile: cython
"""A node as its daemon, or the simulator, drives it."""

from __future__ import annotations

from typing import Final

from fabric_core.addresses import split_address
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_INLINE, MAX_LOOKUPS, MAX_REQUESTS, NEVER
from fabric_core.native.memory import Memory, borrow
from fabric_core.node.credits import collect_receipts, release_all, taken
from fabric_core.node.flushing import flush
from fabric_core.node.lives import begin, end, expire_lookups, look_up
from fabric_core.node.observer import Observer
from fabric_core.node.peers import join, new_peer, tick_peer
from fabric_core.node.receiving import accept, decline, drained, redirect
from fabric_core.node.sending import filled, offer, orphan_sends, part, send, unshelve_sends, withdraw
from fabric_core.node.state import Home, Mailbox, Peer, Settings
from fabric_core.ring.layout import RING_SIZE, stamp
from fabric_core.ring.records import (
    ACCEPT,
    BIND,
    CLOSE,
    DECLINE,
    DRAINED,
    ECHO,
    FILLED,
    FLUSH,
    FREE,
    OFFER,
    OFFSET_BITS,
    ONCE,
    PART,
    REDIRECT,
    ROOM,
    SEND,
    TAKEN,
    WITHDRAW,
    Record,
)
from fabric_core.trunk.link import Link
from fabric_core.trunk.loopback import Loopback
from fabric_core.trunk.trunk import Progress, Trunk
from fabric_core.wire.frames import new_frame
from fabric_core.wire.handshake import Agreement, Standing, agreed_epoch
from fabric_core.wire.header import GOODBYE, NOTE

TURN: Final = 256  # records that one client may have served before the next gets its turn


class Node:
    """Ties the parts together.

    A driver sets `progress.time`, feeds the node (`serve`, links' `deliver`, `tick` once `progress.due`
    has come), calls `flush`, and then wakes the clients that `next_touched` returns.
    """

    def __init__(self, name: str, incarnation: int, settings: Settings) -> None:
        self.name = name
        self.incarnation = incarnation
        self.generation = 0  # counts the incarnations that it has met
        self.home = Home(name, settings)
        self.progress: Progress = self.home.progress
        self.peers: dict[str, Peer] = self.home.peers
        self._local: Peer = new_peer(self.home, name)
        join(self._local, Loopback(), incarnation, 0)

    @property
    def observer(self) -> Observer:
        return self.home.observer

    @observer.setter
    def observer(self, observer: Observer) -> None:
        self.home.observer = observer

    # Peers.

    def peer(self, name: str) -> Peer:
        return self.peers.get(name) or new_peer(self.home, name)

    def standing(self, peer_name: str) -> Standing:
        peer: Peer | None = self.peers.get(peer_name)
        if peer is None:
            return Standing(self.name, self.incarnation, 0, 0)
        return Standing(self.name, self.incarnation, peer.epoch, peer.incarnation)

    def admit(self, agreement: Agreement, link: Link, generation: int) -> str:
        """Attach a proved link, or fail it and say why. `generation` is from its handshake's start."""
        theirs = agreement.theirs.standing
        peer = self.peer(theirs.node)
        epoch: int = agreed_epoch(agreement.ours.standing, theirs)
        link.dialled = agreement.dialled
        same_life = theirs.incarnation == peer.incarnation
        # A handshake that began before the present life was met may be the last word of an older one.
        stale = epoch < peer.epoch or (
            not same_life and peer.incarnation != 0 and generation < peer.generation
        )
        if stale or not theirs.incarnation or peer is self._local:
            link.fail("a stale handshake")
        elif same_life and epoch == peer.epoch:
            self._settle_crossing(peer, link)
        if link.failure:
            return link.failure
        if not same_life:
            self.generation += 1
            peer.generation = self.generation
        join(peer, link, theirs.incarnation, epoch)
        return ""

    def _settle_crossing(self, peer: Peer, link: Link) -> None:
        """Of two links with one name, both ends keep the one that the lower-named node dialled."""
        rival: Link
        for rival in peer.trunk.links[:]:
            if rival.rail == link.rail and rival.index == link.index:
                if rival.dialled != link.dialled and rival.dialled == (self.name < peer.name):
                    link.fail("both nodes dialled at once")
                else:
                    rival.fail("replaced by a newer link")

    def send_note(self, peer_name: str, payload: bytes) -> None:
        """Send to the peer's daemon, reliably and in order. A peer that is not joined gets nothing."""
        if len(payload) > MAX_INLINE:
            raise ValueError(f"a note of {len(payload)} bytes is over the limit of {MAX_INLINE}")
        peer: Peer | None = self.peers.get(peer_name)
        if peer is not None and peer.incarnation:
            frame = new_frame(NOTE, 0, 0)
            frame.carry(borrow(payload, False), 0, len(payload))
            peer.trunk.send(peer.lane, frame)

    def delivering(self) -> bool:
        """Whether a live link has frames under way."""
        return any(link.unacknowledged.count for peer in self.peers.values() for link in peer.trunk.links)

    def say_goodbye(self) -> None:
        """Spare the peers their time-out."""
        peer: Peer
        for peer in self.peers.values():
            peer.trunk.signal_all(GOODBYE)

    # Clients.

    def open(self, uid: int, pid: int, name: str, arena: Memory) -> Mailbox:
        """Start a life. The name must be free, and the arena blank."""
        stamp(arena)
        mailbox = Mailbox(self.home, self.home.next_serial(), uid, pid, name, arena)
        begin(self.home, mailbox)
        return mailbox

    def close(self, mailbox: Mailbox, reason: str, sound: bool = True) -> None:
        """The client is gone. What it left in its ring is served first, if that is `sound`."""
        try:
            last = mailbox.submissions.head + RING_SIZE
            while sound and mailbox.submissions.head < last and self.serve(mailbox):
                pass
            if sound:
                collect_receipts(mailbox)
        except ProtocolError as error:
            reason = f"it sent {error}"
        orphan_sends(mailbox)
        if mailbox.open:
            end(mailbox, reason)
        mailbox.shed()

    def serve(self, mailbox: Mailbox) -> bool:
        """Take a turn's worth of a client's records. Returns whether it had any; raises `ProtocolError`."""
        reader = mailbox.submissions
        count = 0
        while count < TURN and (record := reader.next()) is not None:
            count += 1
            if record.kind == SEND:
                send(mailbox, record)
            elif record.kind == TAKEN:
                taken(mailbox, record.message)
            else:
                self._obey(mailbox, record)
        if not count:
            return False
        if reader.release():
            mailbox.writer().tell(ROOM, 0, 0)
        if mailbox.completions.overflow.count:
            mailbox.writer().retry()
        if mailbox.completions.corrupt:
            raise ProtocolError("a corrupt position for its completion ring")
        return True

    def audit(self, mailbox: Mailbox) -> bool:
        """`serve`, with the receipts that ring no bell. A driver calls it while `awaits_receipts`."""
        served = mailbox.attached and self.serve(mailbox)
        return collect_receipts(mailbox) or served

    def _obey(self, mailbox: Mailbox, record: Record) -> None:
        collect_receipts(mailbox)  # they may be older than this record
        kind = record.kind
        if kind == FILLED:
            filled(mailbox, record)
        elif kind == DRAINED:
            drained(mailbox)
        elif kind == PART:
            part(mailbox, record)
        elif kind == ACCEPT:
            accept(mailbox, record)
        elif kind == DECLINE:
            decline(mailbox, record)
        elif kind == REDIRECT:
            redirect(mailbox, record)
        elif kind == CLOSE and mailbox.open:
            end(mailbox, "it was closed")
        elif kind == FREE:
            self._free(mailbox, record.place >> OFFSET_BITS)
        elif kind != ROOM:
            self._answer(mailbox, record)

    def _answer(self, mailbox: Mailbox, record: Record) -> None:
        """The records that make the daemon write back, which a client that never reads could pile up."""
        mailbox.requests_unread = mailbox.requests_unread + 1 if mailbox.completions.overflow.count else 0
        if mailbox.requests_unread > 3 * MAX_REQUESTS:
            raise ProtocolError("requests without ever reading the answers")
        kind = record.kind
        if kind == OFFER:
            offer(mailbox, record)
        elif kind == BIND and mailbox.open:
            self._bind(mailbox, record)
        elif kind == WITHDRAW:
            withdraw(mailbox, record)
        elif kind == ECHO:
            self._local.trunk.flush()  # what it has sent to this node is delivered ahead of the answer
            mailbox.writer().tell(ECHO, record.message, 0)
        elif kind == FLUSH:
            unshelve_sends(mailbox)
            flush(mailbox, record.message)
        else:
            raise ProtocolError(f"a corrupt ring record of kind {kind}")

    def _bind(self, mailbox: Mailbox, record: Record) -> None:
        try:
            node, name = split_address(record.text(), self.name)
        except ValueError as error:
            raise ProtocolError(f"a {error}") from None
        if mailbox.lookups >= MAX_LOOKUPS:
            raise ProtocolError(f"more than {MAX_LOOKUPS} look-ups at once")
        look_up(mailbox, self.peer(node), name, min(record.size, NEVER), record.flags & ONCE != 0)

    def _free(self, mailbox: Mailbox, number: int) -> None:
        unshelve_sends(mailbox)
        region: Memory | None = mailbox.regions.pop(number, None)
        if region is not None:
            self.home.observer.freed(region)

    # Each pass.

    def tick(self) -> None:
        home = self.home
        now = self.progress.now()
        self.progress.due = NEVER
        if home.release_at <= now:
            release_all(home)
        expiring = home.lookups_due <= now
        if expiring:
            home.lookups_due = NEVER
        peer: Peer
        for peer in list(self.peers.values()):
            if expiring:
                expire_lookups(peer)
            if peer is not self._local:
                tick_peer(peer)
        self.progress.wake_by(min(home.release_at, home.lookups_due))

    def flush(self) -> None:
        while self.progress.unflushed.count:
            trunk: Trunk = self.progress.unflushed.pop()
            trunk.flush()

    def next_touched(self) -> Mailbox | None:
        """A mailbox that was written to since it was last returned."""
        while self.home.touched.count:
            mailbox: Mailbox = self.home.touched.pop()
            mailbox.touched = False
            if mailbox.attached:
                return mailbox
        return None
