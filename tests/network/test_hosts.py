"""Nodes find their rails and each other on hosts that are set up awkwardly."""

import pytest

import nodefabric
import nodefabric.sync
from harness.daemons import until
from harness.namespaces import links_of, problems_of
from harness.streams import CheckedStream, exchange

pytestmark = [pytest.mark.netns, pytest.mark.slow]


def start_finding(testbed, seed, links, **keys):
    """Two daemons with no [[rail]]. Only "a" knows an address of the other."""
    b, a = testbed.daemon("b", **keys), testbed.daemon("a", peers={"b": [seed]}, **keys)
    b.start()
    a.start()
    until(lambda: len(links_of(a, state="up")) == len(links_of(b, state="up")) == links)
    return a, b


def states(daemon):
    status = daemon.status()
    return {part["state"] for part in status["rails"] + status["peers"] + links_of(daemon)}


def add_bridge(host, name, address):
    host.ip(
        f"link add {name} type veth peer name {name}-in",
        f"address add {address} dev {name}",
        f"link set {name} up",
        f"link set {name}-in up",
    )


@pytest.fixture(autouse=True)
def no_name_server(testbed):
    for host in "ab":
        testbed.name_hosts(host, "")


def test_one_address_is_enough_to_join_every_nic_and_docker0_does_no_harm(testbed):
    for host in "ab":
        add_bridge(testbed.host(host), "docker0", "198.19.0.1/16")
    testbed.add_rail("a", "b")
    testbed.add_rail("a", "b")
    a, b = start_finding(testbed, "198.18.1.2", links=2)
    assert {link["rail"] for link in links_of(a)} == {"r0", "r1"}
    assert states(a) == states(b) == {"up"}
    exchange(a, b)


def test_private_networks_that_do_not_reach_each_other_are_no_fault(testbed):
    add_bridge(testbed.host("a"), "virbr0", "198.19.1.1/24")
    add_bridge(testbed.host("b"), "virbr0", "198.19.2.1/24")
    testbed.add_rail("a", "b")
    a, _ = start_finding(testbed, "198.18.0.2", links=1)
    until(lambda: a.status()["peers"][0]["unreachable"])
    assert states(a) == {"up"}


def test_a_name_is_looked_up_on_first_use_though_each_host_calls_itself_127_0_1_1(testbed):
    testbed.add_rail("a", "b")
    testbed.name_hosts("a", "127.0.1.1 a\n198.18.0.2 b\n")
    testbed.name_hosts("b", "127.0.1.1 b\n")
    a, b = testbed.daemon("a"), testbed.daemon("b")
    a.start()
    b.start()
    assert a.status()["peers"] == []
    with CheckedStream(a, b, count=20):
        pass


@pytest.mark.parametrize(("hosts", "words"), [("127.0.1.1 b\n", "Fix /etc/hosts"), ("", "does not resolve")])
def test_a_name_that_leads_nowhere_is_explained_to_the_program(testbed, hosts, words):
    testbed.add_rail("a", "b")
    testbed.name_hosts("a", hosts)
    a = testbed.daemon("a")
    a.start()
    with nodefabric.sync.open(socket=a.socket, connect_timeout=0.5) as endpoint:  # noqa: SIM117
        with pytest.raises(nodefabric.PeerLost, match=words):
            endpoint.recv(source="b/sink", timeout=10)


@pytest.mark.parametrize("arp_ignore", [0, 1])
def test_two_nics_in_one_subnet_both_carry_traffic_and_either_may_fail(testbed, arp_ignore):
    rails = [testbed.add_rail("a", "b", addresses=[f"198.18.0.{n}1/24", f"198.18.0.{n}2/24"]) for n in (1, 2)]
    for host in "ab":
        testbed.host(host).sysctl("net.ipv4.conf.all.arp_ignore", arp_ignore)
    for rail in rails:
        rail.shape(200)
    a, b = start_finding(testbed, "198.18.0.12", links=2)
    assert any("arp_ignore" in notice for notice in a.status()["notices"]) == (not arp_ignore)
    exchange(a, b, count=100)
    assert min(rail.sent_bytes(host) for rail in rails for host in "ab") > 1 << 20
    with CheckedStream(a, b) as stream:
        rails[0].black_hole()
        stream.advance(50)


@pytest.mark.parametrize("kind", [None, pytest.param("udp", marks=pytest.mark.long)])
def test_two_nics_on_one_switch_join_whichever_of_them_answers_arp_and_say_so(testbed, kind):
    for n in (1, 2):
        testbed.add_rail("a", "b", addresses=[f"198.18.0.{n}1/24", f"198.18.0.{n}2/24"], switched=True)
    testbed.host("switch").ip("link set r1p0 master r0", "link set r1p1 master r0")
    for host, other, octet in (("a", "b", 2), ("b", "a", 1)):
        first_nic = testbed.host(other).run("ip", "-brief", "link", "show", "r0").split()[2]
        lines = [
            f"neigh replace 198.18.0.{n}{octet} lladdr {first_nic} dev r{k}" for n in (1, 2) for k in (0, 1)
        ]
        testbed.host(host).ip(*lines)
    rails = [{"name": name, "interface": name, "kind": kind} for name in ("r0", "r1")] if kind else []
    a, b = start_finding(testbed, "198.18.0.22", links=2, rails=rails)
    exchange(a, b)
    assert "two of its NICs to one. Set net.ipv4.conf.all.arp_ignore=1" in problems_of(a)


def test_routed_nics_are_joined(testbed):
    testbed.add_rail("a", "router")
    testbed.add_rail("b", "router")
    testbed.host("router").sysctl("net.ipv4.ip_forward", 1)
    testbed.host("a").ip("route add 198.18.1.0/24 via 198.18.0.2")
    testbed.host("b").ip("route add 198.18.0.0/24 via 198.18.1.2")
    exchange(*start_finding(testbed, "198.18.1.1", links=1))


def test_a_peer_behind_nat_is_known_by_its_key_and_not_by_its_address(testbed):
    testbed.add_rail("a", "router")
    testbed.add_rail("b", "router")
    testbed.host("router").sysctl("net.ipv4.ip_forward", 1)
    rules = """table ip nat {
        chain in { type nat hook prerouting priority -100; tcp dport 9000 dnat to 198.18.1.1:7470; }
        chain out { type nat hook postrouting priority 100; masquerade; }
    }\n"""
    testbed.host("router").run("nft", "-f", "-", input=rules)
    exchange(*start_finding(testbed, "198.18.0.2:9000", links=1))


def test_ipv6_alone_is_enough(testbed):
    testbed.add_rail("a", "b", ipv6=True)
    testbed.add_rail("a", "b", ipv6=True)
    exchange(*start_finding(testbed, "[fd00::2]:7470", links=2))


def test_unequal_mtus_carry_everything(testbed):
    rail = testbed.add_rail("a", "b")
    rail.single_packets()
    rail.set_mtu(9000, "a")
    rail.set_mtu(1400, "b")
    exchange(*testbed.start("a", "b"))


def test_a_rail_that_drops_only_large_packets_is_worked_around(testbed):
    a, b = testbed.start("a", "b", rails=2, peer_timeout=2)
    testbed.rails[0].single_packets()
    testbed.rails[0].filter("meta length gt 1200 drop")
    exchange(a, b, count=200)


def test_a_rail_whose_nic_is_missing_is_down_until_it_appears(testbed):
    testbed.add_rail("a", "b")
    rails = [{"name": "r0", "interface": "r0"}, {"name": "r1", "subnet": "198.18.1.0/24"}]
    a, b = (testbed.daemon(name, rails, {"b": ["198.18.0.2"]}) for name in "ab")
    a.start()
    b.start()
    until(lambda: links_of(a, rail="r0", state="up"))
    assert a.status()["rails"][1]["reason"] == "no interface has an address in 198.18.1.0/24"
    assert a.status()["peers"][0]["state"] == "degraded"
    testbed.add_rail("a", "b")
    until(lambda: states(a) == states(b) == {"up"})


def test_found_rails_follow_nics_that_come_change_and_go(testbed):
    testbed.add_rail("a", "b")
    a, b = start_finding(testbed, "198.18.0.2", links=1)
    with CheckedStream(a, b, sizes=[8, 100_000], window=1) as stream:
        testbed.add_rail("a", "b")
        until(lambda: links_of(a, rail="r1", state="up"))
        testbed.host("b").ip("address del 198.18.1.2/24 dev r1", "address add 198.18.1.9/24 dev r1")
        until(lambda: links_of(a, address="198.18.1.9:7470", state="up"))
        testbed.host("a").ip("link del r0")
        until(lambda: len(links_of(a)) == 1 and states(a) == states(b) == {"up"})
        stream.advance(20)


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"name": "other"}, "no rail joins this node, which has r0"),
        ({"subnet": "fd00::/64"}, "IPv4 at one end"),
    ],
)
def test_rails_that_cannot_be_joined_are_explained(testbed, theirs, words):
    testbed.add_rail("a", "b")
    testbed.host("b").ip("address add fd00::2/64 dev r0 nodad")
    ours = {"name": "r0", "subnet": "198.18.0.0/24"}
    b = testbed.daemon("b", [ours | theirs, ours | {"name": "spare", "port": 7471}])
    a = testbed.daemon("a", [ours], {"b": ["198.18.0.2:7471"]})
    b.start()
    a.start()
    until(lambda: words in a.status()["peers"][0]["reason"])


def test_without_a_key_file_nothing_leaves_loopback(testbed):
    testbed.add_rail("a", "b")
    a = testbed.daemon("a", peers={"b": ["198.18.0.2"]}, key_file=None)
    a.start()
    until(lambda: "no key_file" in a.status()["peers"][0]["reason"])
    assert [rail["address"] for rail in a.status()["rails"]] == ["127.0.0.1:7470"]


def test_a_daemon_with_no_config_starts_beside_another_and_they_share_the_users_key(testbed):
    testbed.hosts["second"] = testbed.host("a")
    first = testbed.daemon("a", key_file=None)
    second = testbed.daemon("second", peers={"a": ["127.0.0.1"]}, key_file=None)
    first.start()
    second.start()
    exchange(second, first)
