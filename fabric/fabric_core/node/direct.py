"""Lends direct rings to pairs of local endpoints, and holds each until both ends have let go of it.

The daemon is not on their path. It relays their wake-ups, tells each end of the other's end, and reads the
counters in their headers. `client/libnf/state/direct_ring.h` has the rest of the protocol.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fabric_core.errors import ProtocolError
from fabric_core.native.memory import Memory
from fabric_core.node.bounce_buffers import Account
from fabric_core.node.mailbox import Mailbox
from fabric_core.ring.layout import (
    DIRECT_ANNEX,
    DIRECT_FIRST_OFFER,
    DIRECT_HEADER,
    DIRECT_OFFERS,
    DIRECT_RECEIVED,
    DIRECT_SENT,
    DIRECT_SENT_BYTES,
    DIRECT_SLOT,
    OFFER_BITS,
    OFFER_OPEN,
    POOL_SLOTS,
)
from fabric_core.ring.records import AGAIN, CONNECT, FAILED, GONE, NUDGE, ROOM, SHARED
from fabric_core.ring.ring import Record


@dataclass
class End:
    mailbox: Mailbox | None  # until it lets go
    handle: int  # by which it knows the other


@dataclass
class DirectRing:
    offset: int
    source: str  # the writer's address
    writer: End
    reader: End
    reusable: bool = True  # not after an eviction, as that process may go on writing


@dataclass
class Pool:
    """One user's slots. All of that user's endpoints that ask for direct rings map it."""

    memory: Memory
    account: Account
    members: set[int] = field(default_factory=set)  # lives
    rings: dict[int, DirectRing] = field(default_factory=dict)  # by place
    free: list[int] = field(default_factory=list)  # places, below `unused`
    unused: int = 0
    by_reader: dict[int, dict[int, DirectRing]] = field(default_factory=dict)  # by life, then place

    def add(self, ring: DirectRing) -> None:
        self.rings[ring.offset] = ring
        if ring.reader.mailbox is not None:
            self.by_reader.setdefault(ring.reader.mailbox.life, {})[ring.offset] = ring

    def read_by(self, mailbox: Mailbox) -> Iterable[DirectRing]:
        return self.by_reader.get(mailbox.life, {}).values()

    def word(self, ring: DirectRing, at: int) -> int:
        return self.memory.acquire(ring.offset + at)

    def unreceived(self, ring: DirectRing) -> int:
        offers = (self.word(ring, DIRECT_FIRST_OFFER + 8 * index) for index in range(DIRECT_OFFERS))
        waiting = sum(offer % (1 << OFFER_BITS) == OFFER_OPEN for offer in offers)
        return waiting + min(
            max(self.word(ring, DIRECT_SENT) - self.word(ring, DIRECT_RECEIVED), 0), DIRECT_SLOT
        )


def _tell(end: End, kind: int, offset: int, flags: int, annex: int = 0) -> None:
    if end.mailbox is not None:
        record = end.mailbox.arena.writer().start(kind, end.handle, 0)
        record.shared_offset, record.flags, record.offset = offset, flags, annex
        end.mailbox.arena.completions.put()


class DirectRings:
    def __init__(self, most: int) -> None:
        self.pools: dict[int, Pool] = {}  # by uid
        self.past = (0, 0)  # messages and bytes of the rings that are over
        self._most = most  # for one reader

    def pool_of(self, mailbox: Mailbox) -> Pool | None:
        pool = self.pools.get(mailbox.uid)
        return pool if pool is not None and mailbox.life in pool.members else None

    def connect(self, source: str, writer: End, reader: End) -> None:
        """Past a limit the pair gets no answer, and goes on through the daemon."""
        assert writer.mailbox is not None and reader.mailbox is not None
        pool = self.pool_of(writer.mailbox)
        if pool is None or pool is not self.pool_of(reader.mailbox) or writer.mailbox is reader.mailbox:
            return
        # A departed writer's ring is not polled, and stays only to count what is unreceived.
        others = [ring.writer.mailbox for ring in pool.read_by(reader.mailbox) if ring.writer.mailbox]
        # As with pieces, half of a user's memory is left for what it cannot do without.
        if (
            writer.mailbox in others
            or len(others) >= self._most
            or 2 * pool.account.used >= pool.account.limit
        ):
            return
        if not pool.free:
            if pool.unused + DIRECT_SLOT > min(pool.memory.size, POOL_SLOTS):
                return
            pool.free.append(pool.unused)
            pool.unused += DIRECT_SLOT
            pool.account.used += DIRECT_SLOT  # for as long as the pool has the pages
        offset = pool.free.pop()
        for at in range(offset, offset + DIRECT_HEADER, 32):
            pool.memory.put4(at, 0, 0, 0, 0)
        pool.add(DirectRing(offset, source, writer, reader))
        annex = POOL_SLOTS + offset // DIRECT_SLOT * DIRECT_ANNEX  # a client uses it only if its pool has it
        _tell(reader, CONNECT, offset, AGAIN, annex)
        _tell(writer, CONNECT, offset, AGAIN | SHARED, annex)

    def obey(self, mailbox: Mailbox, record: Record) -> None:
        """A NUDGE or a GONE."""
        pool = self.pool_of(mailbox)
        ring = None if pool is None else pool.rings.get(record.shared_offset)
        if pool is None or ring is None or mailbox not in (ring.writer.mailbox, ring.reader.mailbox):
            raise ProtocolError("a record about a direct ring that it does not have")
        own, other = (
            (ring.writer, ring.reader) if ring.writer.mailbox is mailbox else (ring.reader, ring.writer)
        )
        if record.kind == NUDGE:
            _tell(other, ROOM, 0, 0)
            return
        if record.flags & FAILED and own is ring.reader and other.mailbox is not None:
            other.mailbox.offence = f'a corrupt record to "{mailbox.name}"'
            other.mailbox.arena.writer()
        self._let_go(pool, ring, own)

    def closed(self, mailbox: Mailbox) -> None:
        """Its life is over, so it will read no more."""
        pool = self.pool_of(mailbox)
        for ring in pool.read_by(mailbox) if pool else ():
            _tell(ring.writer, GONE, ring.offset, SHARED)

    def detached(self, mailbox: Mailbox, sound: bool) -> Memory | None:
        """Its client is gone. Returns the pool's memory if that was its last member."""
        pool = self.pool_of(mailbox)
        if pool is None:
            return None
        for ring in list(pool.rings.values()):
            if ring.writer.mailbox is mailbox:
                _tell(ring.reader, GONE, ring.offset, 0)
            for end in ring.writer, ring.reader:
                if end.mailbox is mailbox:
                    ring.reusable &= sound
                    self._let_go(pool, ring, end)
        pool.members.remove(mailbox.life)
        if pool.members:
            return None
        pool.account.used -= pool.unused
        return self.pools.pop(mailbox.uid).memory

    def _let_go(self, pool: Pool, ring: DirectRing, end: End) -> None:
        if end is ring.reader and end.mailbox is not None:
            read = pool.by_reader[end.mailbox.life]
            del read[ring.offset]
            if not read:
                del pool.by_reader[end.mailbox.life]
        end.mailbox = None
        if ring.writer.mailbox is None and ring.reader.mailbox is None:
            self.past = _plus(self.past, pool, ring)
            del pool.rings[ring.offset]
            pool.free += [ring.offset] * ring.reusable

    # What a daemon reports.

    def unreceived(self, mailbox: Mailbox) -> dict[str, int]:
        """By the senders' addresses."""
        pool, counts = self.pool_of(mailbox), dict[str, int]()
        for ring in pool.read_by(mailbox) if pool else ():
            if pool and (count := pool.unreceived(ring)):
                counts[ring.source] = counts.get(ring.source, 0) + count
        return counts

    def report(self) -> dict[str, int]:
        """The rings now, and the short messages that any has ever carried."""
        total = self.past
        for pool in self.pools.values():
            for ring in pool.rings.values():
                total = _plus(total, pool, ring)
        return {
            "rings": sum(len(pool.rings) for pool in self.pools.values()),
            "messages": total[0],
            "bytes": total[1],
        }


def _plus(total: tuple[int, int], pool: Pool, ring: DirectRing) -> tuple[int, int]:
    """The counters are a client's word, so they wrap rather than outgrow a reply."""
    messages, size = total[0] + pool.word(ring, DIRECT_SENT), total[1] + pool.word(ring, DIRECT_SENT_BYTES)
    return messages % (1 << 62), size % (1 << 62)
