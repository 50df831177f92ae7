"""Someone on the path of an encrypted link, who has no key."""

import contextlib

from fabric_core.datagram.constants import HELLO, PREFIX
from fabric_core.errors import NotAuthentic
from fabric_core.limits import KIB, MAX_INLINE
from fabric_core.wire.header import CHUNK, NOTE
from fuzz.mangling import mangle, slices
from harness.datagrams import Net
from harness.records import Receiver, sealed, sessions

SIZES = (0, 1, 100, 8 * KIB, 8 * KIB + 1, MAX_INLINE)


def records(chance):
    """What is delivered is a prefix of what was sent, and no other byte reaches a chunk's destination."""
    ours, theirs = sessions(chance)
    kind = chance.choice((NOTE, CHUNK))
    sizes = SIZES + (200 * KIB,) * (kind == CHUNK)
    payloads = [chance.randbytes(chance.choice(sizes)) for _ in range(chance.randint(1, 8))]
    stream, whole = sealed(ours, *payloads, kind=kind), b"".join(payloads)
    at = chance.randrange(len(stream))
    bad = chance.choice((mangle(chance, stream[at]), chance.choice(stream), b"", sealed(theirs, b"back")[0]))
    untouched, stream[at] = bad == stream[at], bad
    receiver = Receiver(theirs, len(whole))
    with contextlib.suppress(NotAuthentic):
        receiver.feed(*slices(chance, b"".join(stream)))
    assert receiver.payloads == payloads[: len(payloads) if untouched else len(receiver.payloads)]
    assert whole.startswith(bytes(receiver.memory).rstrip(b"\0"))


def datagrams(chance):
    """Beside each true datagram may come a mangled, a repeated or a reflected one. The link never notices."""
    net = Net(chance.random(), encrypted=True, loss=chance.choice((0, 0.05)), jitter=chance.choice((0, 300)))
    a, b = net.joined_pair(buffers=128, lifetime=chance.choice((100, 1000)))

    def intercept(source, target, data):
        if data[2] < HELLO and chance.random() < 0.5:
            kept = chance.choice((0, PREFIX, PREFIX))
            kind = data[:2] + bytes([chance.randrange(1, HELLO)]) + data[3 : chance.choice((PREFIX, None))]
            forged = chance.choice((data[:kept] + mangle(chance, data[kept:]), kind, data))
            ends = chance.choice(((source, target), (source, target), (target, source)))
            net.at(net.now + chance.choice((0, 5000)), net.deliver, *ends, forged)
        return False

    net.intercept = intercept
    payloads = [chance.randbytes(chance.choice(SIZES)) for _ in range(6)]
    a.send("b", payloads)
    b.send("a", payloads)
    here, there = a.contact("b"), b.contact("a")
    net.run_until(lambda: len(here.received) == len(there.received) == len(payloads))
    net.run_for(500_000)
    assert here.received == there.received == payloads
    assert not here.failures + there.failures
