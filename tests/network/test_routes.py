"""Each NIC has a routed subnet of its own, as in a cloud. A link keeps to it, or `status` says why not."""

import json

import pytest

from harness.ctl import fabricctl
from harness.daemons import until
from harness.namespaces import links_of, problems_of, start_all
from harness.streams import CheckedStream, exchange

pytestmark = [pytest.mark.netns, pytest.mark.slow]

NICS = [(host, nic) for host in "ab" for nic in (0, 1)]
# Commands for `ip`, given the gateways of a host's two NICs, and the second one's address.
ROUTES = {
    "metrics": ["route add default via {0} metric 100", "route add default via {1} metric 101"],
    "prefixes": ["route add {all} via {0} metric 100", "route add {all} via {1} metric 101"],
    "multipath": ["route add default nexthop via {0} nexthop via {1}"],
    "rules": [
        "route add default via {0}",
        "route add default via {1} table 7",
        "rule add from {own} table 7",
    ],
    "first only": ["route add default via {0}"],
}


class Cloud:
    """The hosts "a" and "b", with eth0 and eth1 on one router. If `strict`, it drops forged sources."""

    def __init__(self, testbed, routes, ipv6=False, strict=True):
        self.testbed, self.ipv6 = testbed, ipv6
        self.router = testbed.host("router")
        self.router.sysctl("net.ipv6.conf.all.forwarding" if ipv6 else "net.ipv4.ip_forward", 1)
        self.router.sysctl("net.ipv4.conf.all.rp_filter", int(strict))
        suffix = "/64 nodad" if ipv6 else "/24"
        for name in (*"ab", "router"):
            testbed.host(name).sysctl("net.ipv6.conf.default.accept_dad", 0)
        for name, nic in NICS:
            host, port = testbed.host(name), f"{name}{nic}"
            self.router.ip(
                f"link add {port} type veth peer name eth{nic} netns {host.pid}",
                f"address add {self.address(name, nic, 254)}{suffix} dev {port}",
                f"link set {port} up",
            )
            host.ip(f"address add {self.address(name, nic)}{suffix} dev eth{nic}", f"link set eth{nic} up")
            host.run(*f"tc qdisc add dev eth{nic} root tbf rate 200mbit burst 64k latency 20ms".split())
        for name in "ab":
            gateways = self.address(name, 0, 254), self.address(name, 1, 254)
            fields = {"own": self.address(name, 1), "all": "fd00::/16" if ipv6 else "198.18.0.0/16"}
            testbed.host(name).ip(*(line.format(*gateways, **fields) for line in ROUTES[routes]))

    def address(self, name, nic, host=1):
        network = 10 * "ab".index(name) + nic
        return f"fd00:{network}::{host}" if self.ipv6 else f"198.18.{network}.{host}"

    def start(self, kind="found", links=1):
        more = {"links": links} if kind == "tcp" else {}
        rails = [{"name": f"eth{n}", "interface": f"eth{n}", "kind": kind, **more} for n in (0, 1)]
        peers = {name: [self.address(name, 0)] for name in "ab"}
        return start_all(*(self.testbed.daemon(name, rails * (kind != "found"), peers) for name in "ab"))

    def least_share(self):
        """Of a host's traffic in one direction, on one NIC, as the router has counted it."""
        ports = {
            port["ifname"]: port["stats64"] for port in json.loads(self.router.run("ip", "-j", "-s", "l"))
        }
        counts = [
            [ports[f"{name}{n}"][way]["bytes"] for n in (0, 1)] for name in "ab" for way in ("rx", "tx")
        ]
        return min(min(pair) / sum(pair) for pair in counts)

    def cut(self, *ports):
        """Silently, with the carrier up."""
        names = ", ".join(ports)
        rules = (
            f"type filter hook forward priority 0; iifname {{ {names} }} drop; oifname {{ {names} }} drop;"
        )
        self.router.run("nft", "-f", "-", input=f"table inet cut {{\nchain cut {{ {rules} }}\n}}\n")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("routes", "kind", "ipv6"),
    [
        ("metrics", "found", False),
        ("metrics", "udp", False),
        long("metrics", "found", True),
        long("metrics", "udp", True),
        *(
            long(routes, kind, False)
            for routes in ("prefixes", "multipath", "rules")
            for kind in ("found", "udp")
        ),
        *(long("prefixes", kind, True) for kind in ("found", "udp")),
    ],
)
def test_both_nics_carry_both_directions_and_the_second_outlives_the_first(testbed, routes, kind, ipv6):
    cloud = Cloud(testbed, routes, ipv6)
    a, b = cloud.start(kind)
    until(lambda: len(links_of(a, state="up")) == len(links_of(b, state="up")) == 2)
    exchange(a, b, count=8, sizes=[1 << 20])
    assert cloud.least_share() > 0.05
    assert problems_of(a) == problems_of(b) == ""
    cloud.cut("a0", "b0")
    exchange(a, b, count=4, sizes=[300_000])


@pytest.mark.long
@pytest.mark.parametrize("ipv6", [False, True])
def test_links_that_arrive_together_all_keep_to_their_nic(testbed, ipv6):
    cloud = Cloud(testbed, "prefixes", ipv6, strict=False)
    rails = [{"name": f"eth{n}", "interface": f"eth{n}", "links": 8} for n in (0, 1)]
    b = testbed.daemon("b", rails).start()
    a = testbed.daemon("a", rails, {"b": [cloud.address("b", 0)]}).start()
    until(lambda: len(links_of(a, state="up")) == len(links_of(b, state="up")) == 16)
    assert problems_of(a) == problems_of(b) == ""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["found", "udp"])
def test_a_link_made_while_the_preferred_nic_was_away_stays_on_its_own_when_that_returns(testbed, kind):
    cloud = Cloud(testbed, "prefixes", strict=False)
    for name in "ab":
        testbed.host(name).ip("route del 198.18.0.0/16 metric 100")
    a, b = cloud.start(kind)
    until(lambda: links_of(a, rail="eth1", state="up"))
    with CheckedStream(a, b, sizes=[100_000]) as stream:
        for name in "ab":
            testbed.host(name).ip(f"route add 198.18.0.0/16 via {cloud.address(name, 0, 254)} metric 100")
        until(lambda: len(links_of(a, state="up")) == 2 and problems_of(a) == problems_of(b) == "")
        cloud.cut("a0", "b0")
        stream.advance(50)


@pytest.mark.long
def test_nodes_that_each_lose_another_nic_join_the_two_that_are_left(testbed):
    cloud = Cloud(testbed, "metrics")
    a, b = cloud.start()
    until(lambda: len(links_of(a, state="up")) == 2)
    with CheckedStream(a, b, sizes=[100_000]) as stream:
        stream.advance(5)
        cloud.cut("a0", "b1")
        stream.advance(100)
    assert links_of(a, rail="eth1", peer_rail="eth0", state="up")


@pytest.mark.parametrize("kind", ["found", long("udp")])
def test_a_strict_rp_filter_is_named_and_the_advice_mends_it(testbed, kind):
    cloud = Cloud(testbed, "metrics")
    for name in "ab":
        testbed.host(name).sysctl("net.ipv4.conf.all.rp_filter", 1)
    a, b = cloud.start(kind)
    until(lambda: "rp_filter drops what arrives on eth1" in problems_of(a))
    status = fabricctl("status", "--socket", a.socket)
    assert status.returncode == 1 and "net.ipv4.conf.eth1.rp_filter=2" in status.stdout
    for name in "ab":
        testbed.host(name).sysctl("net.ipv4.conf.eth1.rp_filter", 2)
    until(lambda: len(links_of(a, state="up")) == 2 and problems_of(a) == problems_of(b) == "")


@pytest.mark.parametrize("kind", ["found", long("udp")])
def test_a_link_that_leaves_by_another_nic_is_named_and_the_advice_mends_it(testbed, kind):
    cloud = Cloud(testbed, "first only", strict=False)
    a, b = cloud.start(kind)
    until(lambda: "links on eth1 leave by eth0" in problems_of(a) and problems_of(b))
    assert "ip route add" in problems_of(a)
    for name in "ab":
        testbed.host(name).ip(f"route add default via {cloud.address(name, 1, 254)} dev eth1 metric 2000")
    until(lambda: len(links_of(a, state="up")) == 2 and problems_of(a) == problems_of(b) == "")
    cloud.cut("a0", "b0")
    exchange(a, b, count=4, sizes=[300_000])


@pytest.mark.long
def test_a_nic_with_no_route_and_no_link_is_named(testbed):
    a, b = Cloud(testbed, "first only").start()
    until(lambda: "eth1 carries no link, for want of a route" in " ".join(a.status()["notices"]))
    exchange(a, b)
