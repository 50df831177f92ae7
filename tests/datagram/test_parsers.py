"""No datagram, however mangled, does more than get itself dropped or its own link closed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_core.datagram import fragments
from fabric_core.datagram.constants import FORGOTTEN, MAX_DELAY, SPAN, STREAM, STREAM_HEADER
from fabric_core.datagram.packet import Header
from fabric_core.limits import KIB, MILLISECOND
from fabric_core.native.memory import allocate
from harness.datagrams import Net

seeded = settings(derandomize=True, deadline=None, database=None)
counts = st.integers(0, 2**63 - 1)
words = st.integers(-2, 70) | st.integers(SPAN - 2000, SPAN + 1) | st.integers(-(2**63), 2**63 - 1)
FIELDS = ("number", "offset", "largest", "seen", "delivered", "delay", "intake")


def word(value):
    return value.to_bytes(8, "little", signed=True)


def prefix(kind, token):
    return b"NF" + bytes([kind]).ljust(6, b"\0") + word(token)


@seeded
@given(st.tuples(*[counts] * 5, st.integers(0, MAX_DELAY), st.integers(0, SPAN // KIB).map(KIB.__mul__)))
def test_header_survives_the_wire(values):
    header, copy, memory = Header(), Header(), allocate(STREAM_HEADER)
    for name, value in zip(FIELDS, values, strict=True):
        setattr(header, name, value)
    header.encode(memory, 0, 1)
    copy.decode(memory, 0, STREAM_HEADER)
    assert tuple(getattr(copy, name) for name in FIELDS) == values


@seeded
@given(st.integers(0, fragments.MAX_JOINED), st.integers(256, 1472), st.randoms(use_true_random=True))
def test_fragments_join_in_any_order(size, mtu, chance):
    message = chance.randbytes(size)
    bodies = list(fragments.cut(message, 7, mtu))
    chance.shuffle(bodies)
    reassembler = fragments.Reassembler()
    assert [reassembler.add(fragments.parse(body)) for body in bodies] == [None] * (len(bodies) - 1) + [
        message
    ]
    assert max(map(len, bodies)) + 16 <= mtu


@seeded
@given(
    st.lists(st.binary() | st.builds(bytes.__add__, st.builds(prefix, st.integers(0, 9), words), st.binary()))
)
def test_junk_leaves_a_link_working(datagrams):
    net = Net()
    a, b = net.joined_pair()
    for data in datagrams:
        net.deliver("x", "b", data)
    a.send("b", [b"still here"])
    net.run_until(lambda: b.contact("a").received == [b"still here"])


@pytest.mark.slow
@seeded
@given(
    st.lists(st.tuples(st.integers(STREAM, FORGOTTEN), st.lists(words, max_size=6), st.binary(max_size=200)))
)
def test_peer_that_holds_the_token_can_break_only_its_own_link(datagrams):
    net = Net()
    a, b = net.joined_pair()
    c = net.start("c")
    c.dial("b")
    token = a.links("b")[0].token
    b.send("a", [bytes(20_000)])
    for kind, fields, rest in datagrams:
        net.deliver("a", "b", prefix(kind, token) + b"".join(map(word, fields)) + rest)
    c.send("b", [b"unharmed"])
    net.run_for(20 * MILLISECOND)
    assert b.contact("c").received == [b"unharmed"]
    b.hub.close("over")
    net.run_for(1)
    assert b.nic.pool.free == b.nic.pool.capacity


@seeded
@given(st.integers(0, 6), st.integers(0, 400), st.integers(1, 255), st.booleans())
def test_mangled_handshake_ends_in_a_link_or_a_reason(victim, position, flip, truncate):
    net = Net()
    a, _ = net.start("a"), net.start("b")
    passed = []

    def mangle(source, target, data):
        passed.append(data)
        if len(passed) - 1 != victim:
            return False
        at = position % len(data)
        tail = b"" if truncate else bytes([data[at] ^ flip]) + data[at + 1 :]
        net.at(net.now, net.deliver, source, target, data[:at] + tail)
        return True

    net.intercept = mangle
    a.dial("b")
    net.run_until(lambda: a.outcomes)
    assert bool(a.admitted) == (a.outcomes == [""])
