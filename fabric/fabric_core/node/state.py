# compile: cython
"""All that a node remembers, as plain records. The rules that change them are in the modules beside this."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from fabric_core.limits import KIB, MIB, NEVER, SECOND
from fabric_core.native.fifo import Fifo
from fabric_core.native.memory import Memory
from fabric_core.node.observer import Observer
from fabric_core.node.reserve import Reserve
from fabric_core.node.shelf import Shelf
from fabric_core.ring.layout import (
    COMPLETION_RING,
    COMPLETION_WORDS,
    MESSAGE_COST,
    PIECES,
    POSTED,
    SUBMIT_RING,
    SUBMIT_WORDS,
    piece_size,
)
from fabric_core.ring.ring import RingReader, RingWriter
from fabric_core.trunk.scheduler import Lane
from fabric_core.trunk.trunk import Progress, Trunk
from fabric_core.wire.frames import Frame
from fabric_core.wire.header import NOTHING

if TYPE_CHECKING:
    from fabric_core.node.flushing import Batch
    from fabric_core.node.receiving import Incoming
    from fabric_core.node.sending import Outgoing, Segment

CREDIT_POOL: Final = 512 * MIB


class Settings:
    """What a node's configuration means to the protocol."""

    def __init__(
        self, eager_limit: int = 64 * KIB, peer_timeout: int = 10 * SECOND, first_seq: int = 0
    ) -> None:
        self.eager_limit = eager_limit
        self.peer_timeout = peer_timeout
        self.first_seq = first_seq  # the same on every node; tests start near a power of two


class Home:
    """What all parts of one node share."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.progress = Progress()
        self.observer: Observer = Observer()
        self.peers: dict[str, Peer] = {}
        self.mailboxes: dict[int, Mailbox] = {}  # by life; closed ones stay while their clients or sends do
        self.names: dict[tuple[int, str], Mailbox] = {}  # the open ones, by uid and name
        self.serial = 0  # the last life, handle or look-up number given out
        self.credit_pool = CREDIT_POOL
        self.touched: Fifo[Mailbox] = Fifo()  # whose completion rings were written in this pass
        self.owing: Fifo[Channel] = Fifo()  # with a RELEASE to send by `release_at`
        self.release_at = NEVER
        self.lookups_due = NEVER

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial


class Peer:
    """Another node, or this one as its own peer. All but the name and the look-ups end with the epoch."""

    trunk: Trunk

    def __init__(self, home: Home, name: str) -> None:
        self.home = home
        self.name = name
        self.epoch = 0
        self.incarnation = 0  # the peer's; 0 until a link is admitted in this epoch
        self.generation = 0  # the node's, when that incarnation was first seen
        self.failure = ""  # why it cannot be reached, for error messages
        self.heard_at = 0
        self.give_up_at = NEVER
        self.strays = 0  # frames that made no sense, and were dropped
        self.lane = Lane()  # for what no one endpoint sends
        self.remotes: dict[int, Remote] = {}  # by life; ended ones stay while their messages do
        self.names: dict[tuple[int, str], Remote] = {}  # the living ones, by uid and name
        self.presences: dict[int, Presence] = {}  # by local life
        self.farewells: dict[tuple[int, str], Lane] = {}  # lanes that still hold an ENDED
        self.curious: set[tuple[int, str]] = set()  # names that it waits to see opened here
        self.lookups: dict[tuple[int, str], dict[int, Lookup]] = {}  # by uid and name, then local life

    @property
    def joined(self) -> bool:
        return self.incarnation != 0

    @property
    def wanted(self) -> bool:
        return bool(self.lookups)


class Lookup:
    """One endpoint's wait for a name to have a life."""

    def __init__(self, mailbox: Mailbox, serial: int, deadline: int, once: bool) -> None:
        self.mailbox = mailbox
        self.serial = serial
        self.deadline = deadline  # 0: only while the peer is joined
        self.once: bool = once or not deadline  # the first answer ends it


class Remote:
    """One life of an endpoint on a peer."""

    def __init__(self, peer: Peer, life: int, uid: int, name: str, handle: int) -> None:
        self.peer = peer
        self.life = life
        self.uid = uid
        self.name = name
        self.handle = handle  # how local clients know it
        self.credit = 0  # payload that this node may still send it unasked
        self.ended = False
        self.channels: dict[int, Channel] = {}  # by local life


class Presence:
    """A local endpoint, as one peer knows it."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.bulk = Lane()
        self.granted = 0  # credit
        self.starved = False  # the peer has had to hold a payload back for want of credit


class Mailbox:
    """One life of a local endpoint."""

    def __init__(self, home: Home, life: int, uid: int, pid: int, name: str, arena: Memory) -> None:
        self.home = home
        self.life = life
        self.uid = uid
        self.pid = pid
        self.name = name
        self.open = True  # the life goes on
        self.attached = True  # the client is there, if only to finish its sends
        self.arena = arena
        self.arena_size: int = arena.size
        self.eager_limit: int = home.settings.eager_limit
        self.regions: dict[int, Memory] = {}
        self.submissions = RingReader(arena, SUBMIT_WORDS, SUBMIT_RING)
        self.completions = RingWriter(arena, COMPLETION_WORDS, COMPLETION_RING)
        piece = piece_size(arena.size)
        count = (arena.size - PIECES) // piece // 2
        self.send_reserve = Reserve(PIECES, count, piece)
        self.receive_reserve = Reserve(PIECES + count * piece, count, piece)
        self.channels: dict[int, Channel] = {}  # by handle
        self.recent: Channel | None = None  # the last one sent on
        self.outgoing: dict[int, Outgoing] = {}  # by message
        self.incoming: dict[int, Incoming] = {}  # by ticket
        self.unpulled = Shelf()  # not yet in `outgoing`; the detail is a shared buffer's place, or -1
        self.unaccepted = Shelf()  # not yet in `incoming`; the detail is the sender's number
        self.filling: Fifo[Segment] = Fifo()  # pieces that the client was asked to fill
        self.draining: Fifo[tuple[Channel, int]] = Fifo()  # and to drain
        self.batches: Fifo[Batch] = Fifo()  # closed by a flush
        self.batch: Batch | None = None
        self.last_offer = 0  # the client numbers its offers with rising even numbers
        self.serial = 1  # tickets, and the messages that the daemon offers itself, take the odd ones
        self.lookups = 0
        self.requests_unread = 0  # since the client last kept up with its completion ring
        self.buffered_count = 0
        self.buffered_bytes = 0
        self.refunded_count = 0
        self.refunded_bytes = 0
        self.touched = False

    def next_serial(self) -> int:
        self.serial += 2
        return self.serial

    def writer(self) -> RingWriter:
        """The completion ring, for one who is about to write to it."""
        if not self.touched:
            self.touched = True
            self.home.touched.push(self)
            self.home.progress.wake()
        return self.completions

    def posted(self) -> int:
        return max(self.arena.acquire(POSTED), 0) if self.attached else 0

    def unexpected(self) -> int:
        """Messages that have reached this node, and that no receive has taken."""
        untaken = self.unaccepted.count + sum(channel.untaken_count for channel in self.channels.values())
        return untaken + sum(incoming.landings is None for incoming in self.incoming.values())

    def awaits_receipts(self) -> bool:
        channel: Channel
        for channel in self.channels.values():  # noqa: SIM110 (a generator would not be compiled)
            if channel.untaken_count:
                return True
        return False

    def footprint(self) -> int:
        """What it counts against its user's memory."""
        count = self.buffered_count - self.refunded_count
        unreceived = self.buffered_bytes - self.refunded_bytes + count * MESSAGE_COST
        reserve = self.send_reserve
        staged = (reserve.count - len(reserve.free)) * reserve.piece
        shared = sum(region.size for region in self.regions.values())
        return unreceived + staged + shared + (PIECES if self.attached else 0)

    def shed(self) -> None:
        """Let go of a departed client's shared memory. Chunks under way keep what they need of it."""
        for memory in (self.arena, *self.regions.values()):
            self.home.observer.freed(memory)
        self.attached = False
        self.arena = NOTHING
        self.regions = {}
        self.submissions = RingReader(NOTHING, 0, 0)
        self.completions = RingWriter(NOTHING, 0, 0)
        self.draining.drain()
        self.batch = None
        self.tidy()

    def tidy(self) -> None:
        """Forget the mailbox once its client is gone and nothing that it sent is left."""
        if not self.attached and not self.channels:
            self.home.mailboxes.pop(self.life, None)


class Flow:
    """The matched transfers between two endpoints in one direction. They take pieces in turn."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.transfers: Fifo[Outgoing | Incoming] = Fifo()
        self.pieces = 0
        self.direct = 0  # bytes asked for that need no piece
        self.waiting = False  # in the reserve's queue


class Channel:
    """All that passes between a local endpoint and one life of another."""

    def __init__(self, mailbox: Mailbox, remote: Remote, presence: Presence) -> None:
        self.mailbox = mailbox
        self.remote = remote
        self.presence = presence
        # Outwards.
        self.outgoing: dict[int, Outgoing] = {}
        self.unpulled = 0  # its rows on the mailbox's shelf
        self.outflow = Flow(self)
        self.handed = 0  # sends that the client has counted as returned
        self.unreleased_count = 0  # sent with their payload, and not known to be received
        self.unreleased_bytes = 0
        # Inwards.
        self.incoming: dict[int, Incoming] = {}  # by the sender's number
        self.unaccepted = 0
        self.inflow = Flow(self)
        self.untaken_count = 0
        self.untaken_bytes = 0
        self.owed_count = 0
        self.owed_bytes = 0
        self.owed_credit = 0
        self.owing = False

    def frame(self, kind: int, message: int) -> Frame:
        frame = Frame()
        frame.kind = kind
        frame.source = self.mailbox.life
        frame.target = self.remote.life
        frame.message = message
        return frame

    def send(self, frame: Frame) -> None:
        self.remote.peer.trunk.send(self.presence.lane, frame)

    def tidy(self) -> None:
        """Forget the channel once one end is gone and nothing that it sent is left."""
        mailbox = self.mailbox
        remote = self.remote
        sent_all = not mailbox.open and not (self.unreleased_count or self.outgoing or self.unpulled)
        got_all = remote.ended and not (self.untaken_count or self.incoming or self.unaccepted)
        if not (sent_all or got_all) or mailbox.channels.pop(remote.handle, None) is None:
            return
        del remote.channels[mailbox.life]
        if remote.ended and not remote.channels:
            remote.peer.remotes.pop(remote.life, None)
        mailbox.tidy()
