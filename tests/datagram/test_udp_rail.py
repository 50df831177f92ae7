"""UDP rails between real daemons, on networks that lose, shrink and vanish."""

import socket

import pytest

from harness.daemons import until
from harness.namespaces import links_of
from harness.streams import CheckedStream

pytestmark = pytest.mark.slow
netns = pytest.mark.netns


def rail_of(daemon):
    return daemon.status()["rails"][0]


def datagram_size(daemon):
    (path,) = rail_of(daemon)["paths"]
    return path["datagram_size"]


def flow_until(stream, condition):
    until(lambda: stream.advance(10) or condition())


def never_failed(*daemons):
    return all(link["losses"] == 0 for daemon in daemons for link in links_of(daemon))


@netns
@pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])
def test_node_with_only_udp_rails_needs_no_tcp(testbed, ipv6):
    testbed.add_rail("a", "b", ipv6=ipv6).filter("meta l4proto tcp drop")
    a, b = testbed.start("a", "b", kind="udp")
    with CheckedStream(a, b, count=200), CheckedStream(b, a, count=200):
        pass
    assert testbed.host("a").run("ss", "--tcp", "--all", "--no-header") == ""
    assert datagram_size(a) == (1452 if ipv6 else 1472)


@netns
def test_stream_is_whole_when_one_datagram_in_five_is_lost(testbed):
    testbed.add_rail("a", "b").lose(20)
    a, b = testbed.start("a", "b", kind="udp")
    with CheckedStream(a, b, count=60), CheckedStream(b, a, count=60):
        pass
    assert rail_of(a)["paths"][0]["resent"] > 100


@netns
def test_unequal_mtus_settle_on_the_smaller(testbed):
    rail = testbed.add_rail("a", "b")
    rail.single_packets()
    rail.set_mtu(9000, "a")
    a, b = testbed.start("a", "b", kind="udp")
    with CheckedStream(a, b) as stream, CheckedStream(b, a, count=50):
        flow_until(stream, lambda: datagram_size(a) >= 1472)
    assert datagram_size(a) <= 1472 + 4  # a veth lets the size of a VLAN tag through
    assert never_failed(a, b)


@netns
@pytest.mark.parametrize("shrink", ["black hole", "own NIC"])
def test_path_that_shrinks_in_mid_stream_costs_no_link(testbed, shrink):
    rail = testbed.add_rail("a", "b")
    rail.single_packets()
    rail.set_mtu(9000)
    a, b = testbed.start("a", "b", kind="udp")
    with CheckedStream(a, b) as stream:
        flow_until(stream, lambda: datagram_size(a) == 8972)
        if shrink == "black hole":
            rail.filter("meta length > 1100 drop")
        else:
            rail.set_mtu(1100, "a")
        flow_until(stream, lambda: 1000 < datagram_size(a) <= 1100 - 28)
    assert never_failed(a, b)


@netns
@pytest.mark.parametrize("kinds", [["udp", "udp"], ["tcp", "udp"]], ids="+".join)
def test_stream_loses_nothing_while_each_rail_is_cut_and_then_all(testbed, kinds):
    a, b = testbed.start("a", "b", rails=2, kind=kinds, mbit=400, peer_timeout=3)
    with CheckedStream(a, b) as stream:
        flow_until(stream, lambda: all(link["tx_bytes"] > 1 << 20 for link in links_of(a)))
        for rail, cut in zip(testbed.rails, ("down", "black_hole"), strict=True):
            getattr(rail, cut)("b")
            flow_until(stream, lambda rail=rail: links_of(a, rail=rail.name, state="down"))
            rail.heal()
            flow_until(stream, lambda: len(links_of(a, state="up")) == 2)
        for rail in testbed.rails:
            rail.down("a")
        until(lambda: not links_of(a, state="up"))
        for rail in testbed.rails:
            rail.heal()
        stream.advance(50)


@netns
def test_small_socket_buffers_are_reported_and_a_full_one_loses_nothing(testbed, folder):
    testbed.add_rail("a", "b", mbit=200)
    a, b = testbed.start("a", "b", kind="udp")
    # The kernel's cap on buffers is the whole machine's, so this daemon asks for less instead.
    (folder / "sitecustomize.py").write_text(
        "from fabricd.rails import udp_socket\nudp_socket.BUFFER = 8192\n"
    )
    a.stop()
    a.env["PYTHONPATH"] = str(folder)
    a.start()
    with CheckedStream(a, b, count=50):
        pass
    counters = testbed.host("a").run("nstat", "--ignore", "--noupdate", "--zeros", "UdpSndbufErrors")
    assert int(counters.split()[2]) > 0
    assert any("net.core.rmem_max" in notice for notice in a.status()["notices"])


@netns
def test_two_nics_in_one_subnet_each_carry_their_own_rail(testbed):
    for name in "ab":
        testbed.host(name).sysctl("net.ipv4.conf.all.arp_ignore", 1)
        testbed.host(name).sysctl("net.ipv4.conf.all.arp_announce", 2)
    for n in (1, 2):
        testbed.add_rail("a", "b", mbit=400, addresses=[f"198.18.0.{n}/24", f"198.18.0.1{n}/24"])
    a, b = testbed.start("a", "b", rails=2, kind="udp")
    with CheckedStream(a, b, count=150):
        pass
    assert all(rail.sent_bytes("a") > 1 << 20 for rail in testbed.rails)


def test_killed_peer_is_noticed_by_its_closed_port_and_let_straight_back_in(cluster):
    a, b = cluster.start("a", "b", rails=1, kind="udp", peer_timeout=60)
    b.kill()
    until(lambda: any("refused" in link.get("reason", "") for link in links_of(a)))
    b.start()
    with CheckedStream(a, b, count=20):
        pass


def test_junk_on_the_port_is_counted_and_disturbs_nothing(cluster):
    a, b = cluster.start("a", "b", rails=1, kind="udp")
    host, _, port = rail_of(b)["address"].rpartition(":")
    before = rail_of(b)["stray_datagrams"]
    junk = [
        b"x",
        b"GET / HTTP/1.1\r\n\r\n",
        bytes(60_000),
        *(b"NF%c" % kind + bytes(61) for kind in range(10)),
    ]
    with CheckedStream(a, b, count=100), socket.socket(type=socket.SOCK_DGRAM) as scanner:
        for data in [b"", *junk]:
            scanner.sendto(data, (host, int(port)))
    until(lambda: rail_of(b)["stray_datagrams"] >= before + len(junk))
    assert never_failed(a, b)
