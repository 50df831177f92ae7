"""Rails and single connections fail under direct links, and nothing is lost."""

import contextlib
import random

import pytest

import nodefabric
from harness.daemons import PATIENCE, until
from harness.links import (
    Partner,
    advance_on_links,
    bytes_received,
    drop_connection,
    lent,
    link,
    ping_pong,
    sent_on_links,
    sever,
    stopped,
)
from harness.namespaces import Testbed, links_of, start_all
from harness.streams import CheckedStream

MIB = 1 << 20
CUTS = {
    "down": lambda rail, a: rail.down("b"),
    "reset": lambda rail, a: rail.reset(),
    "black hole": lambda rail, a: rail.black_hole(),
    "no way there": lambda rail, a: rail.black_hole("b"),
    "no way back": lambda rail, a: rail.black_hole("a"),
    "one connection": drop_connection,
    "one connection, there": lambda rail, a: drop_connection(rail, a, "b"),
    "one connection, back": lambda rail, a: drop_connection(rail, a, "a"),
}

pytestmark = [pytest.mark.netns, pytest.mark.slow]


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("nf", numbered=True)) as made:
        made.start("a", "b", rails=2, mbit=200, peer_timeout=PATIENCE)
        yield made


@pytest.fixture
def nodes(bed):
    yield bed.daemons
    for rail in bed.rails:
        rail.heal()
    until(lambda: all(len(links_of(each, state="up", suspect=False)) == 2 for each in bed.daemons))
    until(lambda: not any(map(lent, bed.daemons)))


def cuts(*in_ci):
    return [pytest.param(cut, marks=[] if cut in in_ci else [pytest.mark.long]) for cut in CUTS]


@contextlib.contextmanager
def slowed(bed):
    """So that a large message stays in mid-transfer for seconds."""
    try:
        for rail in bed.rails:
            rail.shape(10)
        yield
    finally:
        for rail in bed.rails:
            rail.shape(200)


@pytest.mark.parametrize("cut", cuts("down", "no way back", "one connection, there"))
def test_a_stream_loses_nothing_to_a_cut_and_is_lent_links_again(bed, nodes, cut):
    a, b = nodes
    with CheckedStream(a, b, [0, 8, 8, 1000, 8193, 70_000], window=8) as stream:
        advance_on_links(stream, a, 2)
        CUTS[cut](bed.rails[0], a)
        stream.advance(50)
        advance_on_links(stream, a, 2 if "connection" in cut else 1)
        bed.rails[0].heal()
        advance_on_links(stream, a, 2)
    assert "is lost" not in a.log() + b.log()


@pytest.mark.parametrize("cut", cuts("black hole", "no way there", "reset", "one connection, back"))
def test_a_large_message_that_is_cut_in_the_middle_arrives_whole(bed, nodes, pair, cut):
    (a, b), (one, other) = nodes, pair
    data, buffer = random.Random(0).randbytes(12 * MIB), bytearray(12 * MIB)
    rail = bed.rails[list(CUTS).index(cut) % 2]
    with slowed(bed):
        receiving, sending = other.irecv_into(buffer), one.isend(other.address, data)
        one.send(other.address, b"behind")
        until(lambda: bytes_received(b) > 200_000)
        CUTS[cut](rail, a)
        assert not receiving.done()
    assert receiving.wait(PATIENCE).size == len(data) and buffer == data
    assert other.recv(timeout=PATIENCE).data == b"behind" and sending.wait(PATIENCE) is None


@pytest.mark.parametrize("severs", [False, True])
def test_a_receive_that_times_out_in_mid_message_leaves_its_buffer_and_loses_nothing(
    bed, nodes, pair, severs
):
    one, other = pair
    data, buffer = b"\1" + random.Random(0).randbytes(12 * MIB), bytearray(13 * MIB)
    with slowed(bed), stopped(*nodes):
        sending = one.isend(other.address, data)
        one.send(other.address, b"behind")
        while not buffer[0]:
            with pytest.raises(TimeoutError):
                other.recv_into(buffer, timeout=0.05)
        buffer[:] = bytes(len(buffer))
        assert not severs or sever(nodes[1])
    assert bytes(other.recv(timeout=PATIENCE).data) == data and sending.wait(PATIENCE) is None
    assert other.recv(timeout=PATIENCE).data == b"behind" and buffer == bytes(len(buffer))


def test_a_cut_under_idle_links_is_found_by_the_next_lone_message(bed, nodes, pair):
    (a, _), (one, other) = nodes, pair
    with pytest.raises(TimeoutError):
        other.recv(timeout=0.2)  # by which the daemons have stopped watching
    drop_connection(bed.rails[0], a)
    drop_connection(bed.rails[1], a)
    before = sent_on_links(a)
    ping_pong(one, other)
    assert sent_on_links(a) == before + 1


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGSTOP"])
def test_returned_sends_arrive_though_the_links_were_silent_when_their_sender_ended(
    bed, nodes, opener, ending
):
    a, b = nodes
    ep = opener(b)
    code = f"""
    input()
    for tag in range(100):
        ep.send(peer, bytes([tag]) * 3000, tag)
    say("sent")
    os.kill(os.getpid(), signal.{ending})
    """
    with Partner(a, code, ep, b) as partner:
        before = sent_on_links(a)
        with stopped(a):  # so that it cannot take the links back before the end
            for rail in bed.rails:
                drop_connection(rail, b)
            partner.go_on()
            assert partner.says() == "sent"
            assert ending == "SIGSTOP" or partner.wait(PATIENCE)
            assert ep.probe(wait=False) is None
        for tag in range(100):
            message = ep.recv(timeout=PATIENCE)
            assert (message.tag, message.data) == (tag, bytes([tag]) * 3000)
        assert sent_on_links(a) == before + 100


def test_a_sender_whose_acks_were_lost_learns_that_its_killed_receiver_had_everything(bed, nodes, opener):
    a, b = nodes
    ep = opener(a)
    with Partner(b, "    ep.recv(), ep.recv()\n    os.kill(os.getpid(), signal.SIGKILL)", ep, a) as partner:
        with stopped(a, b):
            for rail in bed.rails:
                drop_connection(rail, a, "a")
            ep.send(partner.address, b"one")
            ep.send(partner.address, b"two")
            partner.wait(PATIENCE)
        ep.lost(partner.address, PATIENCE)
    ep.flush(PATIENCE)


def test_a_lost_node_fails_what_waits_on_its_links_and_is_lent_new_ones_when_it_returns(testbed, opener):
    a, b = daemons = testbed.start("a", "b", peer_timeout=1)
    one, other = opener(a), opener(b)
    link(daemons, one, other)
    testbed.rails[0].black_hole()
    one.send(other.address, b"never")
    for request in one.isend(other.address, bytes(MIB)), other.irecv(one.address):
        with pytest.raises(nodefabric.PeerLost):
            request.wait(PATIENCE)
    with pytest.raises(nodefabric.PeerLost, match="may not have arrived"):
        one.flush(PATIENCE)
    assert lent(a) == lent(b) == 0
    testbed.rails[0].heal()
    until(lambda: a.peer("b")["state"] == b.peer("a")["state"] == "up")
    link(daemons, one, other)
    assert other.probe(wait=False) is None


@pytest.mark.parametrize("hidden", ["a", "b"])
def test_links_are_lent_to_a_node_that_cannot_be_dialled_behind_a_firewall(testbed, opener, hidden):
    rail = testbed.add_rail("a", "b")
    rail.filter("tcp flags & (syn | ack) == syn drop", hidden)
    daemons = testbed.start("a", "b")
    link(daemons, *map(opener, daemons))
    assert "took back" not in daemons[0].log() + daemons[1].log()


@pytest.mark.parametrize(("inside", "outside"), ["ab", "ba"])
def test_links_are_lent_through_nat(testbed, opener, inside, outside):
    near, far = testbed.add_rail(inside, "router"), testbed.add_rail(outside, "router")
    router = testbed.host("router")
    router.sysctl("net.ipv4.ip_forward", 1)
    rules = "table ip nat {\nchain out { type nat hook postrouting priority 100; masquerade; }\n}\n"
    router.run("nft", "-f", "-", input=rules)
    testbed.host(inside).ip(f"route add default via {near.addresses['router']}")
    daemons = start_all(
        testbed.daemon(
            inside, [{"name": "wan", "interface": near.name}], {outside: [far.addresses[outside]]}
        ),
        testbed.daemon(outside, [{"name": "wan", "interface": far.name}]),
    )
    link(daemons, *map(opener, daemons))
    assert "took back" not in daemons[0].log() + daemons[1].log()
