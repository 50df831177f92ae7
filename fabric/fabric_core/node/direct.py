"""Lends direct rings to pairs of local endpoints, and keeps each ring until both ends have let go.

Messages on a direct ring bypass the daemon. The daemon only relays wake-ups, tells each end when the other is
gone, and reads the counters in the ring's header. `client/libnf/state/direct_ring.h` has the rest of the
protocol.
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
    mailbox: Mailbox | None  # None once this end has let go of the ring
    handle: int  # by which this end knows the other


@dataclass
class DirectRing:
    offset: int
    source: str  # the writer's address
    writer: End
    reader: End
    reusable: bool = True  # False after an eviction, because the evicted process may go on writing


@dataclass
class Pool:
    """The shared memory for one user's direct rings. Each of that user's endpoints that asks maps it."""

    memory: Memory
    account: Account
    members: set[int] = field(default_factory=set)  # the lives that map it
    rings: dict[int, DirectRing] = field(default_factory=dict)  # by offset
    free: list[int] = field(default_factory=list)  # the offsets of free slots below `unused`
    unused: int = 0
    by_reader: dict[int, dict[int, DirectRing]] = field(default_factory=dict)  # by life, then offset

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
        self.past = (0, 0)  # the messages and bytes that closed rings have carried
        self._most = most  # rings that one endpoint may read

    def pool_of(self, mailbox: Mailbox) -> Pool | None:
        pool = self.pools.get(mailbox.uid)
        return pool if pool is not None and mailbox.life in pool.members else None

    def connect(self, source: str, writer: End, reader: End) -> None:
        """Give a pair a ring. If a limit forbids that, the pair gets no answer and keeps to the daemon."""
        assert writer.mailbox is not None and reader.mailbox is not None
        pool = self.pool_of(writer.mailbox)
        if pool is None or pool is not self.pool_of(reader.mailbox) or writer.mailbox is reader.mailbox:
            return
        # Rings whose writers are gone do not count: nobody polls them, and they stay only for their counters.
        others = [ring.writer.mailbox for ring in pool.read_by(reader.mailbox) if ring.writer.mailbox]
        if writer.mailbox in others or len(others) >= self._most or not pool.account.can_spare():
            return
        if not pool.free:
            if pool.unused + DIRECT_SLOT > min(pool.memory.size, POOL_SLOTS):
                return
            pool.free.append(pool.unused)
            pool.unused += DIRECT_SLOT
            pool.account.used += DIRECT_SLOT  # charged for as long as the pool exists
        offset = pool.free.pop()
        for at in range(offset, offset + DIRECT_HEADER, 32):
            pool.memory.put4(at, 0, 0, 0, 0)
        pool.add(DirectRing(offset, source, writer, reader))
        # The client checks that this lies in the pool.
        annex = POOL_SLOTS + offset // DIRECT_SLOT * DIRECT_ANNEX
        _tell(reader, CONNECT, offset, AGAIN, annex)
        _tell(writer, CONNECT, offset, AGAIN | SHARED, annex)

    def obey(self, mailbox: Mailbox, record: Record) -> None:
        """Handle a client's NUDGE or GONE record."""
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
            other.mailbox.violation = f'a corrupt record to "{mailbox.name}"'
            other.mailbox.arena.writer()
        self._let_go(pool, ring, own)

    def closed(self, mailbox: Mailbox) -> None:
        """Tell the writers of this mailbox's rings that its life is over and it will read no more."""
        pool = self.pool_of(mailbox)
        for ring in pool.read_by(mailbox) if pool else ():
            _tell(ring.writer, GONE, ring.offset, SHARED)

    def detached(self, mailbox: Mailbox, sound: bool) -> Memory | None:
        """Let go of the rings of a client that is gone. `sound` is False if the client was evicted.

        Returns the pool's memory if the client was the pool's last member.
        """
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

    # For reports.

    def unreceived(self, mailbox: Mailbox) -> dict[str, int]:
        """Count the unreceived messages in this mailbox's rings, by sender's address."""
        pool, counts = self.pool_of(mailbox), dict[str, int]()
        for ring in pool.read_by(mailbox) if pool else ():
            if pool and (count := pool.unreceived(ring)):
                counts[ring.source] = counts.get(ring.source, 0) + count
        return counts

    def report(self) -> dict[str, int]:
        """The number of rings now, and the totals of the short messages that rings have ever carried."""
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
    """Add a ring's counters to a total. Clients write them, so the sums wrap to fit in a reply."""
    messages, size = total[0] + pool.word(ring, DIRECT_SENT), total[1] + pool.word(ring, DIRECT_SENT_BYTES)
    return messages % (1 << 62), size % (1 << 62)
