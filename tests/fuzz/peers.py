"""A peer that holds the key and breaks the rules: in its frames, and in its datagrams."""

import struct

from fabric_core.datagram.constants import PREFIX
from fabric_core.errors import ProtocolError
from fabric_core.limits import KIB, MILLISECOND
from fabric_core.native.memory import allocate, borrow
from fabric_core.trunk.link import Link
from fabric_core.trunk.stream import FrameReader
from fabric_core.wire import header as f
from fabric_core.wire.frames import new_frame
from fuzz.bench import SIZES, UID, Bench
from fuzz.mangling import mangle, slices, word
from harness.datagrams import Net

KINDS = [*range(f.ACK, f.GOODBYE), *range(f.CHUNK, f.PUSH + 1), *[f.CHUNK, f.OFFER, f.PULL] * 4]
LIFE = 7


class Overheard(Link):
    """Keeps the headers that the node writes, so that answers can be nearly right."""

    def __init__(self):
        super().__init__("r0", "tcp", 0, 0)
        self.heard = []
        self.reader = FrameReader(self)

    def write(self, frame):
        if frame.kind != f.ACK:
            self.heard.append((frame.kind, frame.message, frame.size))

    def flush(self):
        pass

    def close(self):
        pass


def encode(frame, payload):
    frame.length = len(payload)
    header = allocate(f.HEADER)
    frame.encode(header, 0)
    return bytes(header) + payload


def _frame(chance, bench, link, kind):
    trunk = bench.node.peers["b"].trunk
    frame = new_frame(kind, word(chance, LIFE, LIFE, LIFE, 8), word(chance, bench.victim.mailbox.life))
    expected = (trunk.chunks if kind == f.CHUNK else trunk.ordered).expected
    frame.seq = word(chance, *[expected] * 12, expected + 1, max(expected - 1, 0), odds=0.99)
    frame.ack = word(chance, len(link.heard), odds=0.99)
    frame.flags = chance.randrange(32) * (chance.random() < 0.3)
    wanted = f.OFFER if kind in (f.PULL, f.DONE) else f.PULL
    known = [(message, size) for heard, message, size in link.heard[-30:] if heard == wanted]
    message, size = chance.choice(known) if known and kind != f.OFFER else (chance.randrange(20), 0)
    frame.message = word(chance, message)
    frame.size = word(chance, UID) if kind >= f.LOOKUP else word(chance, *SIZES)
    frame.offset = word(chance, size, size, 0, 16 * KIB)
    frame.count, frame.credit = word(chance, 0, 1, 2), word(chance, 0, 4 * KIB, 256 * KIB)
    frame.context, frame.tag = word(chance, 0), word(chance, 0, 1)
    if kind == f.MESSAGE and frame.flags & f.BUNDLE:
        frame.size = word(chance, 4)
        entry = struct.pack("<3q", 0, 1, 8) + bytes(8)
        return encode(frame, entry + mangle(chance, entry * 3))
    if kind >= f.LOOKUP:
        return encode(frame, chance.choice((b"bad", b"bad", b"victim", b"\xff/ \0", b"x" * 60_000)))
    return encode(frame, bytes(chance.choice((*SIZES[:4], 4 * KIB, 16 * KIB)) * (kind <= f.MESSAGE)))


def frames(chance):
    bench = Bench()
    peer = bench.node.peer("b")
    for _ in range(60):
        if not peer.trunk.links:
            link = Overheard()
            peer.join(link, 1, peer.epoch)
        if chance.random() < 0.3:
            bench.victim.engage(chance, "b/bad")
        data = _frame(chance, bench, link, chance.choice(KINDS) if peer.directory.names else f.INTRODUCE)
        try:
            for part in slices(chance, mangle(chance, data) if chance.random() < 0.02 else data):
                link.reader.feed(borrow(part), 0, len(part))
        except ProtocolError as error:
            link.fail(str(error))
        bench.run()
    peer.give_up("it is over", peer.epoch + 1)
    bench.check_unharmed()


def datagrams(chance):
    """Real traffic, handshakes too, with some datagrams mangled behind their token and some anywhere."""
    net = Net(chance.random())
    a, b = net.joined_pair(buffers=128)
    bad = net.start("bad", buffers=128)
    odds = chance.choice((0.02, 0.3))

    def intercept(source, target, data):
        if source == "bad" and chance.random() < odds:
            kept = chance.choice((0, PREFIX, PREFIX))
            net.at(net.now, net.deliver, source, target, data[:kept] + mangle(chance, data[kept:]))
        return False

    net.intercept = intercept
    b.contact("bad").land = lambda chunk: False
    b.contact("bad").goodbye = lambda: None
    for _ in range(3):
        bad.dial("b")
        bad.send("b", [bytes(chance.choice(SIZES[:5])) for _ in range(3)])
        b.send("bad", [bytes(5000)])
        net.run_for(2 * MILLISECOND)
    a.send("b", [b"unharmed"])
    net.run_until(lambda: b.contact("a").received == [b"unharmed"])
    b.hub.close("it is over")
    net.run_for(1)
    assert b.nic.pool.free == b.nic.pool.capacity
