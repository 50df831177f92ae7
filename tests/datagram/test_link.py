"""Datagram links on virtual time: what they deliver, how fast, and what they hold."""

import random
import statistics

import pytest

from fabric_core.datagram.buffers import Pool
from fabric_core.limits import KIB, MIB, MILLISECOND, SECOND
from fabric_core.native.memory import allocate
from fabric_core.trunk.constants import ACK_PAUSE, ACK_STREAK
from harness.datagrams import FLOOR, Net

RATE = 37.5  # bytes per microsecond: 300 Mbit/s


def mixed(seed, count):
    chance = random.Random(seed)
    sizes = [0, 1, 8, 420, 1343, 1344, 1345, 5000, 64 * KIB]
    return [chance.randbytes(chance.choice(sizes)) for _ in range(count)]


def transfer(net, source, target, payloads):
    """Returns the rate, in bytes per microsecond."""
    received = target.contact(source.name).received
    received.clear()
    began = net.now
    source.send(target.name, payloads)
    net.run_until(lambda: len(received) >= len(payloads))
    assert received == payloads
    return sum(map(len, payloads)) / (net.now - began)


def bulk(size):
    return [bytes(16 * KIB)] * (size // (16 * KIB))


def holds_nothing(station):
    return station.nic.pool.free == station.nic.pool.capacity and not station.owner.loans


@pytest.mark.parametrize("first", ["ack", "completion"])
def test_buffer_is_free_only_after_both_its_ack_and_its_completion(first):
    pool = Pool(allocate(256), 256)
    buffer = pool.take()
    buffer.posted = True
    steps = {"ack": lambda: pool.acknowledge(buffer), "completion": lambda: pool.complete(buffer.index)}
    steps.pop(first)()
    assert pool.take() is None
    steps.popitem()[1]()
    assert pool.take() is buffer


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_lossy_pair_delivers_everything_once_and_in_order(seed, encrypted):
    chance = random.Random(seed)
    net = Net(
        seed,
        encrypted,
        loss=chance.choice([0, 0.01, 0.2, 0.3]),
        repeats=chance.choice([0, 0.2]),
        jitter=chance.choice([0, 200, 5000]),
        lateness=chance.choice([0, 3000]),
        mtu=chance.choice([FLOOR, 1000, 1472, 9000]),
    )
    a, b = net.joined_pair(
        size=chance.choice([256, 1472, 8972]),
        buffers=chance.choice([64, 1024]),
        inline_limit=chance.choice([0, 64, 512]),
    )
    there, back = mixed(seed, 30), mixed(seed + 100, 30)
    a.send("b", there)
    b.send("a", back)
    net.run_until(lambda: holds_nothing(a) and holds_nothing(b), within=60 * SECOND)
    assert b.contact("a").received == there
    assert a.contact("b").received == back
    assert not a.contact("b").failures


def test_clean_path_has_no_data_sent_twice():
    net = Net(rate=RATE)
    a, b = net.joined_pair()
    transfer(net, a, b, mixed(0, 200))
    assert a.links("b")[0].resent == 0


def log_sources(net):
    """Returns a list that gets the source of each datagram from now on."""
    sources = []
    net.intercept = lambda source, target, data: sources.append(source)
    return sources


def warmed_pair():
    """Two stations with open windows, which have answered each other promptly, and so defer their acks."""
    net = Net(delay=10, batches=True)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(MIB))
    transfer(net, b, a, bulk(MIB))
    net.run_for(10 * MILLISECOND)
    for source, target in [(a, b), (b, a)] * (ACK_STREAK + 2):
        transfer(net, source, target, [bytes(5000)])
        net.run_for(10)
    return net, a, b


@pytest.mark.parametrize("size", [5000, 24 * KIB])
def test_an_answer_carries_the_acks_of_its_message(size):
    net, a, b = warmed_pair()
    sources = log_sources(net)
    for source, target in [(a, b), (b, a)] * 20:
        sources.clear()
        transfer(net, source, target, [bytes(size)])
        net.run_for(ACK_PAUSE // 3)
        assert set(sources) == {source.name}


@pytest.mark.parametrize("size", [5000, 24 * KIB])
def test_ack_leaves_alone_if_no_answer_comes(size):
    net, a, b = warmed_pair()
    transfer(net, a, b, [bytes(size)])
    net.run_for(ACK_PAUSE + 20)
    (link,) = a.links("b")
    assert (link.flight.bytes, link.resent) == (0, 0)


def test_acks_are_not_deferred_once_an_answer_has_been_slow():
    net, a, b = warmed_pair()
    (link,) = a.links("b")
    in_flight = []
    for _ in range(4):
        transfer(net, a, b, [bytes(5000)])
        net.run_for(ACK_PAUSE // 3)
        in_flight.append(link.flight.bytes > 0)
        net.run_for(4 * MILLISECOND)
        transfer(net, b, a, [b"answer"])
    assert in_flight == [True, False, False, False]


def test_sender_with_a_full_window_gets_its_ack_at_once():
    net, a, b = warmed_pair()
    (link,) = a.links("b")
    link.flight.window.size = 4 * link.path.mtu
    began = net.now
    transfer(net, a, b, [bytes(15 * KIB)])
    assert net.now - began < ACK_PAUSE


@pytest.mark.parametrize("delay", [50, 1000])
def test_one_loss_in_a_hundred_costs_little(delay):
    net = Net(rate=RATE, delay=delay)
    a, b = net.joined_pair()
    clean = transfer(net, a, b, bulk(4 * MIB))
    net.weather.loss = 0.01
    assert clean > 0.85 * RATE
    assert transfer(net, a, b, bulk(4 * MIB)) > 0.75 * clean


def test_queue_stays_short_behind_a_deep_buffer():
    net = Net(rate=RATE / 10)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(1 * MIB))
    net.waits.clear()
    assert transfer(net, a, b, bulk(1 * MIB)) > 0.85 * RATE / 10
    assert statistics.quantiles(net.waits, n=20)[-1] < 3 * MILLISECOND


def test_waiting_for_a_cpu_is_not_taken_for_a_queue():
    net = Net(rate=RATE)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(1 * MIB))
    window = a.links("b")[0].flight.window
    before = window.size
    net.weather.turn = 4 * MILLISECOND
    sizes = []
    net.at(net.now + 50 * MILLISECOND, lambda: sizes.append(window.size))
    transfer(net, a, b, bulk(2 * MIB))
    assert sizes[0] >= before


def test_shallow_buffer_is_not_flooded():
    net = Net(rate=RATE, delay=500, queue=200)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(1 * MIB))
    link = a.links("b")[0]
    sent, resent = link.flight.newest, link.resent
    assert transfer(net, a, b, bulk(4 * MIB)) > 0.7 * RATE
    assert link.resent - resent < 0.04 * (link.flight.newest - sent)


def test_rate_returns_on_a_path_that_has_become_longer():
    net = Net(rate=RATE / 4)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(1 * MIB))
    net.weather.delay = 2 * MILLISECOND
    transfer(net, a, b, bulk(2 * MIB))
    assert transfer(net, a, b, bulk(1 * MIB)) > 0.7 * RATE / 4


def test_reordering_is_soon_told_from_loss():
    net = Net(rate=RATE, delay=500, jitter=300)
    a, b = net.joined_pair()
    transfer(net, a, b, bulk(4 * MIB))
    link = a.links("b")[0]
    assert link.resent < 0.02 * link.flight.newest


@pytest.mark.parametrize("mtu", [FLOOR, 1000, 1472, 8972])
def test_path_mtu_is_found_with_no_help_from_the_network(mtu):
    net = Net(mtu=mtu, rate=RATE / 4)
    a, b = net.joined_pair(size=8972)
    transfer(net, a, b, bulk(2 * MIB))
    assert a.links("b")[0].path.mtu == mtu


@pytest.mark.parametrize("payloads", [[b"x" * 2000], bulk(1 * MIB)], ids=["lone", "bulk"])
def test_black_hole_is_left_at_once_and_probed_again_later(payloads):
    net = Net(mtu=8972)
    a, b = net.joined_pair(size=8972)
    transfer(net, a, b, bulk(1 * MIB))
    net.weather.mtu = 1200
    began = net.now
    transfer(net, a, b, payloads)
    assert net.now - began < 150 * MILLISECOND
    transfer(net, a, b, bulk(1 * MIB))
    net.weather.mtu = 8972
    net.run_for(11 * SECOND)
    transfer(net, a, b, bulk(1 * MIB))
    assert a.links("b")[0].path.mtu == 8972


def test_outage_is_survived_and_teaches_no_small_mtu():
    net = Net(rate=RATE)
    a, b = net.joined_pair()
    net.at(net.now + 10 * MILLISECOND, setattr, net.weather, "loss", 1)
    net.at(net.now + 1 * SECOND, setattr, net.weather, "loss", 0)
    began = net.now
    transfer(net, a, b, bulk(1 * MIB))
    assert net.now - began < 1.2 * SECOND
    assert a.links("b")[0].path.mtu == 1472


def test_dead_peers_leave_buffers_for_the_living():
    net = Net()
    a, b = net.joined_pair(buffers=64)
    for name in "cdefghij":
        net.start(name)
        a.dial(name)
    net.run_for(10 * MILLISECOND)
    for name in "cdefghij":
        del net.stations[name]
        a.send(name, bulk(1 * MIB))
    began = net.now
    transfer(net, a, b, mixed(0, 10))
    assert net.now - began < SECOND


def test_stalled_link_lets_go_of_the_senders_memory_and_still_sends_the_right_bytes():
    net = Net()
    a, b = net.joined_pair()
    net.weather.loss = 1
    payload = bytearray(b"x" * 64 * KIB)
    a.send("b", [payload])
    (link,) = a.links("b")
    link.recall()
    assert not any(frame.readers for frame in link.unacknowledged.items())
    payload[:] = bytes(len(payload))
    net.weather.loss = 0
    net.run_until(lambda: b.contact("a").received)
    assert b.contact("a").received == [b"x" * 64 * KIB]


def test_closed_link_gives_every_buffer_back_and_tells_the_peer_why():
    net = Net(lateness=1000)
    a, b = net.joined_pair()
    a.send("b", bulk(1 * MIB))
    a.contact("b").trunk.end("the daemon is stopping\x1b[2J")
    net.run_for(20 * MILLISECOND)
    assert holds_nothing(a)
    assert b.contact("a").failures == ["closed by the peer: the daemon is stopping\\x1b[2J"]
