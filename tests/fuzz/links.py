"""A client and a peer that break the rules of direct links: in records, in the log, and in PAIR frames."""

from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MILLISECOND
from fabric_core.native.memory import borrow, zeroed
from fabric_core.node.direct_links import Flow, Lender
from fabric_core.node.states import PairState
from fabric_core.ring import layout
from fabric_core.ring import records as r
from fabric_core.wire import header as f
from fabric_core.wire.frames import new_frame
from fuzz.bench import SIZES, UID, Bench
from fuzz.clients import Bad
from fuzz.mangling import word
from fuzz.peers import LIFE, Overheard, encode

RECORDS = [*[r.MARK, r.REPLAY] * 3, r.STIR, r.RETRACT, r.UNLINK]
WORDS = [
    layout.TAIL,
    layout.HEAD,
    layout.ASLEEP,
    layout.LOG_SENT,
    layout.LOG_SENT_BYTES,
    layout.LOG_ARRIVED,
    layout.LOG_SETTLED,
]
VERBS = [*f.Verb, *[f.Verb.MESSAGE, f.Verb.OFFER] * 3]
# What moves a loan on, from the other daemon.
AWAITED = {
    PairState.IDLE: (f.Verb.ASK, f.Verb.PROPOSE),
    PairState.PROPOSED: (f.Verb.AGREE,),
    PairState.RETURNED: (f.Verb.RETURN,),
}


class Dialled(Lender):
    """Has its sockets as soon as it is asked. It lends only to the bad client."""

    def __init__(self, links, chance):
        self.links = links
        self.chance = chance
        self.held = set()

    def can_lend(self, pair, rails):
        return pair.mailbox.name == "bad"

    def dial(self, pair):
        self.held.add(pair)
        if self.chance.random() < 0.9:
            self.links.lend(pair, self.links.borrowers[pair.mailbox.life].logs or zeroed(2 * layout.LOG_SLOT))

    def hand_over(self, pair):
        return self.chance.random() < 0.95

    def inspect(self, pair, now):
        assert pair in self.held
        return self.chance.choice([*Flow, *[Flow.QUIET, Flow.BUSY] * 3])

    def shut(self, pair, reason):
        self.held.discard(pair)


class BadBorrower(Bad):
    def __init__(self, node, chance, peer):
        super().__init__(node, chance, [f"{peer}/far".encode()])
        self.links = node.links
        self.tail = self.number = 0

    def pair(self):
        return self.links.find(self.mailbox.life, self.handles[-1]) if self.handles else None

    def act(self):
        chance, pair = self.chance, self.pair()
        self._listen()
        if chance.random() < 0.05:
            super().act()
        elif pair is not None and pair.log is not None and chance.random() < 0.5:
            self._log(self.links.borrowers[self.mailbox.life].logs.part(pair.log.offset, layout.LOG_SLOT))
        elif pair is not None and (
            pair.state in (PairState.LENT, PairState.RECALLED) or chance.random() < 0.1
        ):
            self._write(chance.choice(RECORDS), chance.choice((0, self.number)), 0)
        else:
            self._write(chance.choice((r.BIND, r.CONNECT)), 0, 0)

    def _log(self, memory):
        chance = self.chance
        self.number += 1
        kind = chance.choice((r.SEND, r.SEND, r.OFFER))
        length = chance.choice(SIZES[:5]) * (kind == r.SEND)
        size = (r.SHORT_HEADER if kind == r.SEND else r.LONG_HEADER) + (length + 7 & -8)
        first = kind | chance.choice((0, 0, r.MARKED)) << 8 | length << 32
        words = first, self.number, 0, 1, self.number << layout.SLOT_BITS, 70 * KIB, 0, 0
        if not self.tail and chance.random() < 0.3:  # so that the log soon wraps
            self.tail = layout.LOG_SIZE - 8 * chance.randrange(1, 40)
            memory.put(layout.HEAD, self.tail)
        if (room := layout.LOG_SIZE - self.tail % layout.LOG_SIZE) < size:
            memory.put(layout.LOG_HEADER + self.tail % layout.LOG_SIZE, r.PAD)
            self.tail += room
        for index, value in enumerate(words):
            memory.put(
                layout.LOG_HEADER + self.tail % layout.LOG_SIZE + 8 * index, word(chance, value, odds=0.99)
            )
        self.tail += size
        memory.put(layout.TAIL, self.tail)
        if chance.random() < 0.1:
            memory.put(
                chance.choice(WORDS), word(chance, self.tail, self.tail - size, self.tail - 4, odds=0.6)
            )


def _frame(chance, peer, link, life, bad, victim):
    """Mostly a PAIR, once the peer has an endpoint."""
    pair, payload = bad.pair(), b""
    kind = f.PAIR if peer.directory.names else f.INTRODUCE
    frame = new_frame(kind, life, chance.choice((*[bad.mailbox.life] * 9, victim.mailbox.life)))
    frame.seq, frame.ack = peer.trunk.ordered.expected, len(link.heard)
    if kind == f.INTRODUCE:
        frame.size, frame.credit, payload = UID, 256 * KIB, b"far"
    elif chance.random() < 0.02:
        frame.kind, payload = f.ENDED, b"it has ended"
    elif chance.random() < 0.05:
        frame.kind, frame.flags, frame.message = f.RELEASE, f.MARKS, word(chance, 1)
    else:
        verbs = AWAITED.get(pair.state, VERBS) if pair and chance.random() < 0.8 else VERBS
        frame.flags = word(chance, *verbs, odds=0.98) & 0xFF
        frame.message, frame.size = word(chance, 1, 1 << layout.SLOT_BITS), word(chance, *SIZES)
        frame.context, frame.tag = word(chance, 0), word(chance, 0, 1)
        payload = bytes(chance.choice((*SIZES[:5], layout.LOG_RECEIPTS_SIZE)))
        if frame.flags == f.Verb.PROPOSE:
            payload = chance.choice((*[b"r0#0"] * 6, b"", b"r0#0 r0#0", b"r1#0", b"\xff#"))
    return encode(frame, payload)


def pairs(chance):
    bench = Bench()
    node, name = bench.node, chance.choice("0b")  # of two nodes, the one with the lower name proposes
    lender = node.links.lender = Dialled(node.links, chance)
    peer, life, bad = node.peer(name), LIFE, BadBorrower(node, chance, name)
    for _ in range(80):
        if not peer.trunk.links:
            link = Overheard()
            link.lends = True
            peer.join(link, 1, peer.epoch)
        if chance.random() < 0.1:
            bench.victim.engage(chance, f"{name}/far")
        bad.act()
        try:
            node.audit(bad.mailbox)
        except ProtocolError as error:
            node.close(bad.mailbox, f"it sent {error}", False)
            bad = BadBorrower(node, chance, name)
        life += not peer.directory.names
        data = _frame(chance, peer, link, life, bad, bench.victim)
        try:
            link.reader.feed(borrow(data), 0, len(data))
        except ProtocolError as error:
            link.fail(str(error))
        node.progress.time += chance.choice((0, 0, 20, 100)) * MILLISECOND
        bench.run()
        assert all(
            0 <= count < 1 << 63 for count in (*node.links.report().values(), node.unexpected(bad.mailbox))
        )
    endings = [
        lambda: peer.give_up("it is over", peer.epoch + 1),
        lambda: node.close(bad.mailbox, "it is over"),
    ]
    for end in chance.sample(endings, 2):
        end()
    bench.check_unharmed()
    assert not lender.held and not node.links.borrowers
    assert not any(account.used for account in node.accounts.values())
