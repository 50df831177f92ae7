"""Real daemons lose nothing while their rails are cut."""

import re
import time

import pytest

import nodefabric
import nodefabric.sync
from harness.daemons import until
from harness.namespaces import links_of
from harness.streams import CheckedStream
from nodefabric._daemon.control import request

pytestmark = [pytest.mark.netns, pytest.mark.slow]

MIB = 1 << 20
CUTS = {
    "down": lambda rail: rail.down("b"),
    "black hole": lambda rail: rail.black_hole(),
    "no way there": lambda rail: rail.black_hole("b"),
    "no way back": lambda rail: rail.black_hole("a"),
    "reset": lambda rail: rail.reset(),
}


def shares(daemon, stream, volume=2 * MIB):
    """The part of the stream's next bytes that each rail carries."""
    before = {link["rail"]: link["tx_bytes"] for link in links_of(daemon)}
    sent = {}
    while sum(sent.values()) < volume:
        stream.advance(20)
        sent = {link["rail"]: link["tx_bytes"] - before[link["rail"]] for link in links_of(daemon)}
    return {rail: count / sum(sent.values()) for rail, count in sent.items()}


@pytest.mark.parametrize("cut", CUTS)
def test_cutting_each_link_in_turn_loses_nothing(testbed, cut):
    a, b = testbed.start("a", "b", rails=3, mbit=100, peer_timeout=3)
    with CheckedStream(a, b, window=8) as there, CheckedStream(b, a, window=4, seed=1) as back:
        for rail in testbed.rails:
            there.advance(20)
            CUTS[cut](rail)
            until(lambda: links_of(a, rail=rail.name, state="down"))  # noqa: B023
            assert links_of(a, rail=rail.name)[0]["reason"]
            assert a.status()["peers"][0]["state"] == "degraded"
            there.advance(20)
            back.advance(20)
            rail.heal()
            until(lambda: len(links_of(a, state="up") + links_of(b, state="up")) == 6)
        until(lambda: min(shares(a, there).values()) > 0.1)
    assert "is lost" not in a.log() + b.log()


@pytest.mark.parametrize("cut", ["down", "black hole"])
def test_an_outage_of_every_link_just_short_of_the_timeout_loses_nothing(testbed, cut):
    a, b = testbed.start("a", "b", rails=2, mbit=100, peer_timeout=10)
    with CheckedStream(a, b) as stream:
        stream.advance(20)
        began = time.monotonic()
        for rail in testbed.rails:
            CUTS[cut](rail)
        until(lambda: a.status()["peers"][0]["state"] == "down")
        time.sleep(max(began + 0.9 * 10 - time.monotonic(), 0))
        for rail in testbed.rails:
            rail.heal()
        stream.advance(50)


def test_a_longer_outage_fails_what_waits_with_the_cause_and_the_peer_is_let_back_in(testbed):
    a, b = testbed.start("a", "b", peer_timeout=1)
    with nodefabric.sync.open(socket=a.socket) as here, nodefabric.sync.open(socket=b.socket) as there:
        here.send(there.address, b"")
        there.recv(timeout=10)
        testbed.rails[0].down("a")
        with pytest.raises(nodefabric.PeerLost, match="interface r0 is down"):
            here.recv(source=there.address, timeout=10)
    testbed.rails[0].heal()
    with CheckedStream(a, b, count=50):
        pass


def test_traffic_falls_back_to_a_standby_rail_and_returns(testbed):
    a, b = testbed.start("a", "b", rails=2, priority=[1, 2], mbit=300, peer_timeout=4)
    with CheckedStream(a, b) as stream:
        until(lambda: shares(a, stream)["r0"] > 0.999)
        testbed.rails[0].black_hole()
        until(lambda: links_of(a, rail="r0", state="down"))
        assert shares(a, stream)["r1"] == 1
        testbed.rails[0].heal()
        until(lambda: shares(a, stream)["r0"] > 0.999)


def test_shares_follow_a_rail_whose_speed_changes(testbed):
    a, b = testbed.start("a", "b", rails=2, mbit=[50, 5])
    with CheckedStream(a, b, sizes=[100_000]) as stream:
        until(lambda: shares(a, stream, MIB)["r0"] > 0.8)
        testbed.rails[0].shape(5)
        testbed.rails[1].shape(50)
        until(lambda: shares(a, stream, MIB)["r1"] > 0.8)


def test_a_lossy_rail_corrupts_nothing(testbed):
    a, b = testbed.start("a", "b", rails=2, mbit=200)
    rail = testbed.rails[0]
    rail.single_packets()
    rail.filter("numgen random mod 10 == 0 counter drop")  # a tenth of the packets, in both directions

    def bytes_dropped_at_b():
        counted = re.search(r"counter packets \d+ bytes (\d+)", rail.hosts["b"].run("nft", "list", "ruleset"))
        return int(counted[1])

    with CheckedStream(a, b) as stream:
        stream.advance(300)
        until(lambda: bytes_dropped_at_b() > 5000)  # more than lost heartbeats could add up to


def test_both_ends_leave_a_drained_rail_until_it_is_resumed(testbed):
    a, b = testbed.start("a", "b", rails=2, mbit=200)
    with CheckedStream(a, b) as there, CheckedStream(b, a) as back:
        request("drain", socket=a.socket, rail="r0", on=True)
        until(lambda: links_of(b, rail="r0", drained=True))
        until(lambda: shares(a, there)["r0"] < 0.001 and shares(b, back)["r0"] < 0.001)
        request("drain", socket=a.socket, rail="r0", on=False)
        until(lambda: shares(a, there)["r0"] > 0.2 and shares(b, back)["r0"] > 0.2)


def test_a_cut_and_its_repair_are_each_logged_once(testbed):
    a, _ = testbed.start("a", "b", rails=2, peer_timeout=4)
    before = len(a.log())
    testbed.rails[1].black_hole()
    until(lambda: links_of(a, rail="r1", state="down"))
    testbed.rails[1].heal()
    until(lambda: links_of(a, rail="r1", state="up"))
    news = a.log()[before:]
    assert news.count("link to b on rail r1 is down: no answer") == 1
    assert "link to b on rail r1 is up" in news
    assert "rail r0" not in news
