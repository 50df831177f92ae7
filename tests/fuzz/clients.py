"""A client that writes what it likes to its arena."""

from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MIB
from fabric_core.native.memory import borrow, zeroed
from fabric_core.ring import layout
from fabric_core.ring import records as r
from fabric_core.ring.ring import RingReader, RingWriter
from fuzz.bench import REGION, SIZES, UID, Bench
from fuzz.mangling import word

UNASKED = [*[r.SEND, r.OFFER, r.PART] * 3, r.WITHDRAW, r.ROOM, r.BIND, r.FLUSH, r.ECHO, r.REDIRECT, r.FREE]
ANSWERS = {
    r.SEND: [r.TAKEN],
    r.OFFER: [r.ACCEPT, r.ACCEPT, r.DECLINE],
    r.FILL: [r.FILLED],
    r.DRAIN: [r.DRAINED],
}
NAMES = (*[b"victim"] * 12, b"bad", b"bad", b"far/away", b"\xff//")
WORDS = [layout.RECEIPTS, layout.REFUNDED_COUNT, layout.WANTS_REFUND, layout.POSTED]
WORDS += [
    ring + position
    for ring in (layout.SUBMISSION_WORDS, layout.COMPLETION_WORDS)
    for position in (layout.TAIL, layout.HEAD, layout.ASLEEP, layout.WANTS_ROOM)
]


class Bad:
    def __init__(self, node, chance, names=NAMES):
        self.chance = chance
        self.names = names
        self.arena = zeroed(1 * MIB)
        self.mailbox = node.open(UID, 1, "bad", self.arena)
        self.mailbox.arena.add_region(1, zeroed(REGION))
        self.writer = RingWriter(self.arena, layout.SUBMISSION_WORDS, layout.SUBMISSION_RING)
        self.reader = RingReader(self.arena, layout.COMPLETION_WORDS, layout.COMPLETION_RING)
        self.handles = []
        self.offers = [(2, 0)]
        self.tickets = [3]
        self.owed = []
        self._write(r.BIND, 0, SIZES[-1])

    def act(self):
        chance = self.chance
        self._listen()
        if chance.random() < 0.03:
            recent = layout.SUBMISSION_RING + max(
                self.writer.tail % layout.RING_SIZE - 8 * chance.randrange(9), 0
            )
            self.arena.put(chance.choice((recent, recent, chance.choice(WORDS))), word(chance))
        elif self.owed and chance.random() < 0.6:
            self._write(*self.owed.pop(0))
        else:
            kind = (
                word(chance, *UNASKED, odds=0.99) & 0xFF
                if chance.random() < 0.97
                else chance.randrange(r.PUSH + 2)
            )
            message, size = chance.choice(self.offers[-2:])
            if kind == r.OFFER:
                message, size = self.offers[-1][0] + 2, chance.choice(SIZES)
                self.offers.append((message, size))
            self._write(kind, self.tickets[-1] if kind == r.REDIRECT else message, size)

    def _listen(self):
        try:
            while (record := self.reader.next()) is not None:
                if record.kind == r.BOUND:
                    self.handles.append(record.handle)
                elif record.kind == r.OFFER:
                    self.tickets.append(record.message)
                if record.kind in ANSWERS:
                    run = record.handle << r.RUN_HANDLE_SHIFT | record.length << r.RUN_SIZE_SHIFT | 1
                    message = run if record.kind == r.SEND else record.message
                    self.owed.append((self.chance.choice(ANSWERS[record.kind]), message, record.length))
            self.reader.release()
        except ProtocolError:
            pass  # it has spoilt the ring itself

    def _write(self, kind, message, size):
        chance = self.chance
        handle = word(chance, *self.handles or [1])
        record = self.writer.start(kind, handle, word(chance, message, odds=0.99))
        record.flags = chance.choice((0, 0, r.SHARED, r.BUFFERABLE, chance.randrange(32)))
        record.size = word(chance, size, odds=0.98)
        record.offset = word(chance, 0, 0, 0, 0, 5, odds=0.98)
        record.shared_offset = word(chance, 1 << r.OFFSET_BITS, odds=0.98)
        payload = b""
        if kind == r.BIND:
            payload = chance.choice(self.names)
        elif kind in (r.SEND, r.PART):
            payload = bytes(chance.choice((min(size, 4 * KIB),) * 3 + (5,)))
        record.carry(borrow(payload), 0, len(payload))
        self.writer.put()


def ring(chance):
    bench = Bench()
    node = bench.node
    bad = Bad(node, chance)
    for _ in range(60):
        if chance.random() < 0.4:
            bench.victim.engage(chance, "bad")
        for _ in range(chance.choice((1, 1, 3))):
            bad.act()
        try:
            node.audit(bad.mailbox)
        except ProtocolError as error:
            node.close(bad.mailbox, f"it sent {error}", False)
            bad = Bad(node, chance)
        bench.run()
    bad.act()
    node.close(bad.mailbox, "it is over")
    bench.check_unharmed()
