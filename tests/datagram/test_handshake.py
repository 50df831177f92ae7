"""Handshakes over datagrams: whatever is lost, repeated or late is an ordinary event."""

import itertools

import pytest

from fabric_core.datagram.constants import CLOSE, HELLO, PROOF, STREAM, WELCOME
from fabric_core.datagram.handshake import GRACE, TIMEOUT
from fabric_core.limits import MAX_PENDING_HANDSHAKES, MILLISECOND, SECOND
from fabric_core.native.memory import borrow
from harness.datagrams import Net


def record(net, swallow=()):
    """Note every datagram from now on, and swallow those of some kinds."""
    seen = []

    def intercept(source, target, data):
        seen.append((source, target, data))
        return data[2] in swallow

    net.intercept = intercept
    return seen


def assert_they_talk(net, a, b):
    a.send(b.name, [b"ping"])
    net.run_until(lambda: b.contact(a.name).received == [b"ping"])


@pytest.mark.parametrize("inline_limit", [0, 64, 150, 1472])
def test_every_pair_connects_at_once_on_a_nic_that_reads_late(inline_limit):
    net = Net(inline_limit, lateness=2000, loss=0.05)
    stations = [net.start(name, inline_limit=inline_limit) for name in "abcdef"]
    pairs = list(itertools.permutations(stations, 2))
    for one, other in pairs:
        one.dial(other.name)
        one.send(other.name, [one.name.encode() * size for size in (1, 100, 3000)])
    net.run_until(lambda: all(len(other.contact(one.name).received) == 3 for one, other in pairs))
    net.run_until(lambda: all(station.outcomes == [""] * 5 for station in stations))
    for one, other in pairs:
        assert other.contact(one.name).received == [one.name.encode() * size for size in (1, 100, 3000)]


@pytest.mark.parametrize("seed", range(10))
def test_hello_of_many_datagrams_makes_one_link_under_loss_and_repeats(seed):
    net = Net(seed, seed % 2, loss=0.2, repeats=0.3, jitter=30 * MILLISECOND, mtu=548)
    a, b = net.joined_pair(rails=200)
    assert_they_talk(net, a, b)
    assert (len(a.admitted), len(b.admitted), a.outcomes, b.refusals) == (1, 1, [""], [])


@pytest.mark.parametrize("wait", [0, TIMEOUT + SECOND], ids=["at once", "past the time-out"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_replayed_handshake_changes_nothing(wait, encrypted):
    net = Net(encrypted=encrypted)
    seen = record(net)
    a, b = net.joined_pair()
    net.run_for(wait)
    for datagram in seen[:] * 2:
        net.deliver(*datagram)
    net.run_for(SECOND)
    assert_they_talk(net, a, b)
    assert (len(a.admitted), len(b.admitted), a.outcomes, b.refusals) == (1, 1, [""], [])
    assert not a.contact("b").failures
    assert a.hub.strays


@pytest.mark.parametrize("restarted", "ab")
@pytest.mark.parametrize("held", [HELLO, WELCOME, PROOF, STREAM])
@pytest.mark.parametrize("encrypted", [False, True])
def test_datagrams_from_before_a_restart_do_not_harm_the_new_link(restarted, held, encrypted):
    net = Net(encrypted=encrypted)
    seen = record(net, swallow=[held])
    net.start("b")
    net.start("a").dial("b")
    net.run_for(50 * MILLISECOND)
    record(net)
    net.start(restarted)
    a, b = net.stations["a"], net.stations["b"]
    a.dial("b")
    net.run_until(lambda: a.links("b"))
    link = a.links("b")[0]
    for datagram in seen:
        net.deliver(*datagram)
    net.run_for(SECOND)
    assert_they_talk(net, a, b)
    assert not link.failure
    assert not b.refusals


def test_listener_that_restarts_in_mid_handshake_is_noticed_at_the_next_repeat():
    net = Net()
    record(net, swallow=[PROOF])
    a, _ = net.start("a"), net.start("b")
    a.dial("b")
    net.run_for(MILLISECOND)
    record(net)
    net.start("b")
    net.run_until(lambda: a.outcomes, within=30 * MILLISECOND)
    assert "restarted" in a.outcomes[0]


def test_restarted_peer_is_noticed_within_a_round_trip():
    net = Net()
    a, _ = net.joined_pair()
    net.run_for(10 * MILLISECOND)
    b = net.start("b")
    a.send("b", [b"anyone there?"])
    net.run_for(2 * net.weather.delay + 1)
    assert a.contact("b").failures == ["the peer has closed it, or restarted"]
    assert b.hub.strays == 1


def test_wrong_key_is_named_at_both_ends():
    net = Net()
    a, b = net.start("a"), net.start("b", key=b"another")
    a.dial("b")
    net.run_for(MILLISECOND)
    assert "keys differ" in a.outcomes[0]
    assert "keys differ" in b.refusals[0]
    assert not a.admitted + b.admitted


def test_wrong_node_is_named():
    net = Net()
    a = net.start("a")
    net.stations["b"] = c = net.start("c")
    a.dial("b")
    net.run_for(MILLISECOND)
    assert 'belongs to node "c"' in a.outcomes[0]
    assert not c.hub.answers.pending


def test_silence_ends_a_call():
    net = Net()
    a = net.start("a")
    a.dial("b")
    net.run_until(lambda: a.outcomes, within=TIMEOUT + SECOND)
    assert a.outcomes == ["no answer for 3 s"]


def test_failed_address_resolution_ends_a_call_with_its_cause():
    net = Net()
    seen = record(net, swallow=[HELLO])
    a = net.start("a", inline_limit=1472)
    a.dial("b")
    a.hub.bounced(borrow(seen[0][2]), 0, 16, "no route to host")
    net.run_for(1)
    assert a.outcomes == ["no route to host"]


def test_call_that_is_no_longer_needed_sends_no_proof():
    net = Net()
    a, b = net.start("a"), net.start("b")
    a.dial("b", needed=lambda: False)
    net.run_for(SECOND)
    assert (a.outcomes, b.admitted) == ([""], [])


def test_unproved_handshakes_are_capped_and_expire_and_shut_nobody_out():
    net = Net()
    a, b, mute = net.start("a"), net.start("b"), net.start("mute")
    for _ in range(2 * MAX_PENDING_HANDSHAKES):
        mute.dial("b").cancel()
    net.run_for(MILLISECOND)
    assert len(b.hub.answers.pending) == MAX_PENDING_HANDSHAKES
    a.dial("b")
    net.run_until(lambda: a.links("b"), within=2 * GRACE)
    net.run_for(TIMEOUT)
    assert not b.hub.answers.pending


def test_reflected_datagrams_and_wrong_tokens_are_strays():
    net = Net()
    a, b = net.joined_pair()
    seen = record(net, swallow=[CLOSE])
    assert_they_talk(net, a, b)
    data = next(data for source, _, data in seen if data.endswith(b"ping"))
    net.deliver("b", "a", data)
    net.deliver("a", "b", data[:12] + b"junk" + data[16:])
    assert (a.hub.strays, b.hub.strays) == (1, 1)
    assert a.links("b")
    assert b.links("a")


def test_flood_of_strays_draws_few_answers():
    net = Net()
    b = net.start("b")
    seen = record(net)
    for token in range(1000):
        net.deliver("x", "b", b"NF\1".ljust(8, b"\0") + token.to_bytes(48, "little"))
    net.run_for(1)
    assert b.hub.strays == 1000
    assert 0 < len(seen) < 100
