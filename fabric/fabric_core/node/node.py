# compile: cython
"""The node: the whole protocol of one daemon, as fabricd or the simulator drives it."""

from __future__ import annotations

from collections import Counter
from typing import Final

from fabric_core.addresses import split_address
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_INLINE, MAX_LOOKUPS, MAX_REQUESTS, MAX_STRANGERS, NEVER
from fabric_core.native.memory import Memory, borrow
from fabric_core.node.arena import Arena, Doorbells
from fabric_core.node.bounce_buffers import Account
from fabric_core.node.channel import Channel, Reaper
from fabric_core.node.credits import CreditPool
from fabric_core.node.direct import DirectRings, End, Pool
from fabric_core.node.direct_links import DirectLinks
from fabric_core.node.directory import Directory
from fabric_core.node.driver import Observer, Settings
from fabric_core.node.headroom import Headroom
from fabric_core.node.mailbox import Mailbox, Registry
from fabric_core.node.peer import Peer
from fabric_core.node.receiving import Releases
from fabric_core.node.states import DETACHED, OPEN
from fabric_core.ring.layout import IDENTITY, MAGIC, RING_SIZE, TINY, TINY_SIZE
from fabric_core.ring.records import (
    BIND,
    CLOSE,
    CONNECT,
    ECHO,
    FLUSH,
    FREE,
    GONE,
    MARK,
    NUDGE,
    OFFER,
    OFFSET_BITS,
    ONCE,
    PART,
    REPLAY,
    RETRACT,
    ROOM,
    SEND,
    STIR,
    TAKEN,
    UNLINK,
    WITHDRAW,
)
from fabric_core.ring.ring import Record
from fabric_core.trunk.link import Link
from fabric_core.trunk.loopback import Loopback
from fabric_core.trunk.trunk import Progress, Trunk
from fabric_core.wire.frames import new_frame
from fabric_core.wire.handshake import Agreement, Standing, agreed_epoch
from fabric_core.wire.header import GOODBYE, MARKS, NOTE, RELEASE

TURN: Final = 256  # records that are served for one client before the next client gets its turn


class Node:
    """Ties the parts together.

    In each pass, a driver sets `progress.time` and feeds the node: `serve` for a client's ring,
    `Link.deliver` for a frame, and `tick` once `progress.due` has come. It then calls `flush`, and wakes the
    clients that `doorbells.next` returns.
    """

    def __init__(self, name: str, incarnation: int, settings: Settings) -> None:
        self.name = name
        self.incarnation = incarnation
        self.settings = settings
        self.generation = 0  # counts the incarnations of peers that this node has met
        self.progress = Progress()
        self.peers: dict[str, Peer] = {}
        self.mailboxes = Registry()
        self.accounts: dict[int, Account] = {}  # by uid
        self.direct = DirectRings(settings.direct_rings)
        self.links = DirectLinks(name, settings.direct_links, self.mailboxes, self.accounts, self.progress)
        self.credit = CreditPool()
        self.doorbells = Doorbells(self.progress)
        self.releases = Releases(self.progress)
        self.reaper = Reaper(self.progress, settings.sweep_slice)
        self._observer: Observer = Observer()
        self._headroom = Headroom(self.progress, self._observer)
        self._local: Peer = self.peer(name)
        self._local.local = True
        self._local.join(Loopback(), incarnation, 0)

    def observe(self, observer: Observer) -> None:
        self._observer = self._headroom.observer = observer
        peer: Peer
        for peer in self.peers.values():
            peer.observer = observer

    # Queries.

    def holder(self, uid: int, name: str) -> Mailbox | None:
        """Return the open endpoint of that name, if there is one."""
        return self.mailboxes.by_name.get((uid, name))

    def endpoints(self) -> list[Mailbox]:
        """Return the open endpoints."""
        return list(self.mailboxes.by_name.values())

    def footprints(self) -> dict[int, int]:
        """The bytes of `memory_per_user` that each user holds, by uid."""
        held = {uid: account.used for uid, account in self.accounts.items()}
        for mailbox in self.mailboxes.by_life.values():
            held[mailbox.uid] += mailbox.extra_charge()
        for pair in self.links.pairs():
            held[pair.mailbox.uid] += pair.extra_charge()
        return held

    def unexpected(self, mailbox: Mailbox) -> int:
        """Count the messages that have reached this node by any route, and that no receive has taken."""
        return mailbox.unexpected() + self._unreceived_directly(mailbox).total()

    def unreceived(self, mailbox: Mailbox) -> dict[str, int]:
        """Count the unexpected messages and those in mid-transfer, by sender's address."""
        return dict(Counter(mailbox.unreceived()) + self._unreceived_directly(mailbox))

    def _unreceived_directly(self, mailbox: Mailbox) -> Counter[str]:
        return Counter(self.direct.unreceived(mailbox)) + Counter(self.links.unreceived(mailbox))

    def short_of_memory(self) -> bool:
        """Whether the node refuses new messages for now, and leaves them with their senders."""
        return not self._headroom.probe(0)

    # Peers.

    def peer(self, name: str) -> Peer:
        if name not in self.peers:
            directory = Directory(name, self.mailboxes, self.credit, self.reaper)
            self.peers[name] = Peer(
                name, directory, self.settings, self.progress, self._headroom, self.reaper, self.links
            )
        return self.peers[name]

    def _forget_if_stranger(self, peer: Peer) -> bool:
        """Forget a peer that was never joined, if there are too many. Returns whether it was forgotten.

        Such a peer is kept only for its `failure`, and clients can name any number of them.
        """
        if peer.epoch or peer.incarnation or peer.directory.lookups or len(self.peers) <= MAX_STRANGERS:
            return False
        del self.peers[peer.name]
        return True

    def standing(self, peer_name: str) -> Standing:
        peer: Peer | None = self.peers.get(peer_name)
        if peer is None:
            return Standing(self.name, self.incarnation, 0, 0)
        return Standing(self.name, self.incarnation, peer.epoch, peer.incarnation)

    def admit(self, agreement: Agreement, link: Link, generation: int) -> str:
        """Attach a link whose handshake is done and return "", or fail the link and return the reason.

        `generation` is the node's generation when the handshake began.
        """
        theirs = agreement.theirs.standing
        peer = self.peer(theirs.node)
        epoch: int = agreed_epoch(agreement.ours.standing, theirs)
        link.dialled = agreement.dialled
        same_life = theirs.incarnation == peer.incarnation
        # A handshake that began before this node met the peer's present incarnation may come from an older
        # one.
        stale = epoch < peer.epoch or (
            not same_life and peer.incarnation != 0 and generation < peer.generation
        )
        if stale or not theirs.incarnation or peer.local:
            link.fail("a stale handshake")
        elif same_life and epoch == peer.epoch:
            self._settle_crossing(peer, link)
        if link.failure:
            return link.failure
        if not same_life:
            self.generation += 1
            peer.generation = self.generation
        peer.join(link, theirs.incarnation, epoch)
        return ""

    def _settle_crossing(self, peer: Peer, link: Link) -> None:
        """Choose between `link` and an existing link with the same rail and index, and fail the other.

        If each node dialled one, both keep the link that the node with the lower name dialled.
        """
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
            peer.trunk.send(peer.directory.lane, frame)

    def delivering(self) -> bool:
        """Whether any live link has unacknowledged frames."""
        return any(link.unacknowledged.count for peer in self.peers.values() for link in peer.trunk.links)

    def say_goodbye(self) -> None:
        """Tell the peers that this daemon is stopping, so that they need not wait for their time-out."""
        peer: Peer
        for peer in self.peers.values():
            peer.trunk.signal_all(GOODBYE)

    # Clients.

    def open(self, uid: int, pid: int, name: str, memory: Memory) -> Mailbox:
        """Start a life. The name must be free, and the arena's memory blank."""
        memory.put(IDENTITY, MAGIC)
        memory.put(TINY_SIZE, TINY)
        arena = self.new_arena(uid, self.mailboxes.next_serial(), memory, memory.size)
        mailbox = Mailbox(uid, pid, name, arena, self.settings.eager_limit, self.releases, self.reaper)
        self.mailboxes.add(mailbox)
        peer: Peer
        for peer in self.peers.values():
            peer.directory.opened(mailbox)
        return mailbox

    def join_pool(self, mailbox: Mailbox, memory: Memory) -> None:
        """Let a client use direct rings. `memory` is its user's existing pool, or blank memory for one."""
        pool = self.direct.pools.setdefault(mailbox.uid, Pool(memory, self.accounts[mailbox.uid]))
        pool.members.add(mailbox.life)

    def new_arena(self, uid: int, life: int, memory: Memory, size: int) -> Arena:
        account = self.accounts.setdefault(uid, Account(self.settings.memory_per_user))
        return Arena(life, memory, size, account, self.doorbells)

    def close(self, mailbox: Mailbox, reason: str, sound: bool = True) -> None:
        """Clean up after a client that is gone.

        The records left in its ring are served first, unless `sound` is False because it was evicted.
        """
        arena = mailbox.arena
        try:
            last = arena.submissions.head + RING_SIZE
            while sound and arena.submissions.head < last and self._serve(mailbox, True):
                pass
            if sound:
                mailbox.collect_receipts()
        except ProtocolError as error:
            reason = f"it sent {error}"
        memories = [arena.memory, *arena.regions.values()]
        was_open = mailbox.state is OPEN
        mailbox.detach()
        if was_open:
            self._end_life(mailbox, reason)
        if (pool := self.direct.detached(mailbox, sound)) is not None:
            memories.append(pool)
        for memory in memories:
            self._observer.freed(memory)
        self._forget_if_unused(mailbox)

    def _end_life(self, mailbox: Mailbox, reason: str) -> None:
        del self.mailboxes.by_name[mailbox.uid, mailbox.name]
        self.links.closed(mailbox)
        peer: Peer
        for peer in list(self.peers.values()):
            peer.directory.closed(mailbox, reason)
            self._forget_if_stranger(peer)
        self._local.trunk.flush()  # so that a direct ring's writer reads ENDED before it reads GONE
        self.direct.closed(mailbox)

    def _forget_if_unused(self, mailbox: Mailbox) -> None:
        if mailbox.state is DETACHED and not mailbox.channels:
            del self.mailboxes.by_life[mailbox.life]

    def serve(self, mailbox: Mailbox) -> bool:
        """Serve up to `TURN` of a client's records, and return whether there were any.

        Raises `ProtocolError`. If the mailbox is left `stalled`, the driver must try again on a timer.
        """
        return self._serve(mailbox, False)

    def audit(self, mailbox: Mailbox) -> bool:
        """Like `serve`, but also collect the receipts, for which a client signals no doorbell.

        A driver calls this on a timer while `Mailbox.awaits_receipts`.
        """
        served = mailbox.state is not DETACHED and self._serve(mailbox, False)
        return mailbox.collect_receipts() or served

    def _serve(self, mailbox: Mailbox, last_chance: bool) -> bool:
        arena = mailbox.arena
        reader = arena.submissions
        count = 0
        mailbox.stalled = False
        while count < TURN and (record := reader.next()) is not None:
            kind = record.kind
            if kind in (SEND, OFFER, PART, BIND):
                size = record.size if kind == PART and not record.offset else record.length
                if not self._headroom.admit(min(size, mailbox.outbox.budget.eager_limit)) and not last_chance:
                    reader.unread()
                    mailbox.stalled = True
                    break
            count += 1
            if kind == SEND:
                mailbox.send(record)
            elif kind == TAKEN:
                mailbox.taken(record.message)
            else:
                self._obey(mailbox, record)
        if not count and not mailbox.stalled:
            return False
        if count and reader.release():
            arena.writer().tell(ROOM, 0, 0)
        if arena.completions.overflow and arena.completions.retry():
            arena.writer()
        if arena.completions.corrupt:
            raise ProtocolError("a corrupt position for its completion ring")
        return count > 0

    def _obey(self, mailbox: Mailbox, record: Record) -> None:
        mailbox.collect_receipts()  # first, because they may be older than this record
        kind = record.kind
        if kind in (OFFER, BIND, WITHDRAW, ECHO, FLUSH):  # a client that never reads piles up answers
            mailbox.unread_answers = mailbox.unread_answers + 1 if mailbox.arena.completions.overflow else 0
            if mailbox.unread_answers > 3 * MAX_REQUESTS:
                raise ProtocolError("requests without ever reading the answers")
        if kind == BIND and mailbox.state is OPEN:
            self._bind(mailbox, record)
        elif kind == CLOSE and mailbox.state is OPEN:
            mailbox.close()
            self._end_life(mailbox, "it was closed")
        elif kind == ECHO:
            self._local.trunk.flush()  # its earlier sends within this node are delivered before the answer
            mailbox.arena.writer().tell(ECHO, record.message, 0)
        elif kind == FREE:
            region = mailbox.arena.drop_region(record.shared_offset >> OFFSET_BITS)
            if region is not None:
                self._observer.freed(region)
        elif kind in (CONNECT, MARK):
            self._about_route(mailbox, record)
        elif kind in (NUDGE, GONE):
            self.direct.obey(mailbox, record)
        elif kind in (UNLINK, STIR, REPLAY, RETRACT):
            self.links.obey(mailbox, record)
        elif kind != ROOM:
            mailbox.obey(record)

    def _about_route(self, mailbox: Mailbox, record: Record) -> None:
        channel: Channel | None = mailbox.channels.get(record.handle)
        if channel is None or not channel.open:
            return
        if channel.remote.node != self.name:
            if record.kind == MARK:
                self.links.obey(mailbox, record)
            else:
                self.links.wanted(channel)
            return
        if record.kind == MARK:
            frame = channel.egress.frame(RELEASE, channel.remote.life, record.message)
            frame.flags = MARKS
            channel.egress.send(frame)
        self._local.trunk.flush()
        back = (
            self._local.directory.connect(mailbox.life, channel.remote.life)
            if record.kind == CONNECT
            else None
        )
        if back is not None and back.open:
            reader = End(self.mailboxes.by_life[channel.remote.life], back.remote.handle)
            self.direct.connect(f"{self.name}/{mailbox.name}", End(mailbox, record.handle), reader)

    def _bind(self, mailbox: Mailbox, record: Record) -> None:
        try:
            node, name = split_address(record.text(), self.name)
        except ValueError as error:
            raise ProtocolError(f"a {error}") from None
        if mailbox.lookups >= MAX_LOOKUPS:
            raise ProtocolError(f"more than {MAX_LOOKUPS} look-ups at once")
        peer = self.peer(node)
        deadline = min(self.progress.now() + min(record.size, NEVER), NEVER) if record.size else 0
        peer.directory.look_up(mailbox, name, deadline, record.flags & ONCE != 0)
        self.progress.wake_by(peer.directory.due)
        if not peer.incarnation and not self._forget_if_stranger(peer):
            self._observer.wanted(node)

    # Each pass.

    def tick(self) -> None:
        now = self.progress.now()
        self.progress.due = NEVER
        if self.releases.due <= now:
            self.releases.send_all()
        if self.links.due <= now:
            self.links.tick(now)
        channel: Channel
        for channel in self.reaper.collect() if self.reaper.due <= now else []:
            mailbox: Mailbox = self.mailboxes.by_life[channel.egress.life]
            del mailbox.channels[channel.remote.handle]
            self.peers[channel.remote.node].directory.forget(channel)
            self._forget_if_unused(mailbox)
        peer: Peer
        for peer in list(self.peers.values()):
            peer.tick(now)
            self._forget_if_stranger(peer)
        self.progress.wake_by(min(self.releases.due, self.reaper.due, self.links.due))

    def flush(self) -> None:
        while self.progress.unflushed.count:
            trunk: Trunk = self.progress.unflushed.pop()
            trunk.flush()
