"""The only path silently drops large packets. Data gets through, or `status` names the MTU."""

import pytest

from harness.daemons import until
from harness.namespaces import links_of, problems_of, start_all
from harness.streams import CheckedStream, exchange

pytestmark = [pytest.mark.netns, pytest.mark.slow]

LARGE = [1 << 20]
long = pytest.mark.long


def narrow_rail(testbed, nic_mtu, path_mtu, receivers="ab", ipv6=False):
    rail = testbed.add_rail("a", "b", ipv6=ipv6)
    rail.single_packets()
    rail.set_mtu(nic_mtu)
    rail.filter(f"meta length gt {path_mtu} drop", *receivers)
    return rail


@pytest.mark.parametrize(
    ("nic_mtu", "path_mtu", "receivers", "ipv6", "chosen"),
    [
        pytest.param(9000, 1500, "ab", False, 1500, marks=long),
        pytest.param(1500, 1420, "a", False, 1400, marks=long),
        pytest.param(1500, 1420, "b", False, 1400, marks=long),
        pytest.param(1500, 1499, "ab", False, 1450, marks=long),
        pytest.param(9000, 1500, "ab", True, 1500, marks=long),
        pytest.param(65520, 9000, "ab", False, 8900, marks=long),
    ],
)
def test_tcp_keeps_to_the_packets_that_get_through(testbed, nic_mtu, path_mtu, receivers, ipv6, chosen):
    rail = narrow_rail(testbed, nic_mtu, path_mtu, receivers, ipv6)
    a, b = start_all(testbed.daemon("a", peers={"b": [rail.addresses["b"]]}), testbed.daemon("b"))
    exchange(a, b, 2, LARGE)
    assert [link["path_mtu"] for daemon in (a, b) for link in links_of(daemon) if "path_mtu" in link] == [
        chosen
    ]
    assert f"keep to MTU {chosen}" in " ".join(a.status()["notices"] + b.status()["notices"])
    assert problems_of(a) == problems_of(b) == ""


@pytest.mark.parametrize("culprit", [pytest.param("a", marks=long), pytest.param("b", marks=long), "switch"])
def test_tcp_keeps_to_smaller_packets_where_large_ones_are_dropped_as_they_leave(testbed, culprit):
    """Then the sender's kernel knows, and sends nothing that would show the other end a gap."""
    rail = testbed.add_rail("a", "b", switched=True)
    rail.single_packets()
    rail.set_mtu(9000)
    if culprit != "switch":  # whose ports have MTU 1500
        testbed.host("switch").ip("link set r0p0 mtu 9000", "link set r0p1 mtu 9000")
        chain = "chain out { type filter hook output priority 0; meta length gt 1500 drop; }"
        testbed.host(culprit).run("nft", "-f", "-", input=f"table inet narrow {{\n{chain}\n}}\n")
    a, b = start_all(testbed.daemon("a", peers={"b": ["198.18.0.2"]}), testbed.daemon("b"))
    exchange(a, b, 2, LARGE)
    assert "keep to MTU 1500" in " ".join(a.status()["notices"] + b.status()["notices"])


@long
def test_udp_keeps_to_the_packets_that_get_through(testbed):
    narrow_rail(testbed, 9000, 1500)
    exchange(*testbed.start("a", "b", kind="udp"), 4, LARGE)


@long
@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_a_path_that_narrows_under_a_stream_loses_no_message(testbed, kind):
    rail = narrow_rail(testbed, 9000, 9000)
    with CheckedStream(*testbed.start("a", "b", kind=kind)) as stream:
        stream.advance(20)
        rail.filter("meta length gt 1300 drop")
        stream.advance(100)


@long
def test_a_path_too_narrow_for_any_link_is_named(testbed):
    narrow_rail(testbed, 1500, 400)
    a, _ = start_all(testbed.daemon("a", peers={"b": ["198.18.0.2"]}), testbed.daemon("b"))
    until(lambda: "loses those of 576 bytes or more. Raise the MTU" in a.peer("b").get("reason", ""))
    assert problems_of(a) == "peer b is down"


@long
def test_a_path_that_lets_only_the_probe_through_is_named(testbed):
    rail = narrow_rail(testbed, 1500, 1500)
    rail.filter("meta length gt 1200 @ih,0,32 != 0x4e464142 drop")  # all but the start of a handshake message
    a, b = testbed.start("a", "b", peer_timeout=2)
    with CheckedStream(a, b, LARGE, count=1):
        until(lambda: "MTU" in problems_of(a))
        rail.heal()
    until(lambda: problems_of(a) == "")
