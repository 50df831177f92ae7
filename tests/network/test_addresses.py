"""Hosts with more addresses than NICs, with addresses that change, and with ones that others cannot see."""

import ipaddress
import signal

import pytest

from fabric_core.config import parse_config
from fabric_core.limits import MAX_INNER_RAILS
from fabricd.rails.discovery import find_rails
from fabricd.rails.nics import Nic
from harness.daemons import until
from harness.namespaces import links_of, problems_of, start_all
from harness.streams import CheckedStream, exchange
from nodefabric._daemon.control import request

SMALL = [8, 100_000]
long = pytest.mark.long


def addresses_of(daemon):
    return [rail["address"] for rail in daemon.status()["rails"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "second"),
    [
        (None, "198.18.0.50/24"),
        pytest.param(None, "198.18.0.50/24 label r0:1", marks=long),
        pytest.param(None, "198.18.0.50/32", marks=long),
        pytest.param("tcp", "198.18.0.50/24", marks=long),
        pytest.param("udp", "198.18.0.50/24", marks=long),
    ],
)
def test_a_peer_may_name_a_nics_second_address_and_it_is_still_one_nic(testbed, kind, second):
    testbed.add_rail("a", "b")
    testbed.host("b").ip(f"address add {second} dev r0")
    rails = [{"name": "r0", "interface": "r0", "kind": kind}] if kind else []
    a, b = start_all(testbed.daemon("a", rails, {"b": ["198.18.0.50"]}), testbed.daemon("b", rails))
    exchange(a, b, 4, SMALL)
    assert len(links_of(a)) == len(links_of(b)) == 1 and problems_of(a) == problems_of(b) == ""
    request("restart", socket=b.socket, timeout=120, force=True)
    exchange(a, b, 4, SMALL)


@long
@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_a_floating_address_is_answered_once_it_comes_and_is_not_missed_once_it_goes(testbed, kind):
    testbed.add_rail("a", "b")
    rails = [{"name": "r0", "interface": "r0", "kind": kind}]
    a, b = start_all(testbed.daemon("a", rails, {"b": ["198.18.0.50"]}), testbed.daemon("b", rails))
    testbed.host("b").ip("address add 198.18.0.50/24 dev r0")
    with CheckedStream(a, b, SMALL, window=1) as stream:
        stream.advance(10)
        testbed.host("b").ip("address del 198.18.0.50/24 dev r0")
        stream.advance(50)


@pytest.mark.slow
@pytest.mark.parametrize("configured", [False, pytest.param(True, marks=long)])
def test_ipv6_addresses_come_and_go_under_a_stream(testbed, configured):
    testbed.add_rail("a", "b", ipv6=True)
    rails = [{"name": "r0", "interface": "r0"}] * configured
    a, b = start_all(testbed.daemon("a", rails, {"b": ["fd00::2"]}), testbed.daemon("b", rails))
    hosts = testbed.host("a"), testbed.host("b")
    with CheckedStream(a, b, SMALL, window=1) as stream:
        stream.advance(1)
        # Privacy addresses, and a newer address that the kernel lists first, move no rail.
        hosts[1].sysctl("net.ipv6.conf.r0.use_tempaddr", 2)
        hosts[1].sysctl("net.ipv6.conf.r0.accept_dad", 0)
        hosts[1].ip("address add fd00::99/64 dev r0 nodad mngtmpaddr")
        until(lambda: len(b.status()["rails"][0]["aliases"]) == 2)
        hosts[1].ip("address del fd00::99/64 dev r0")
        until(lambda: b.status()["rails"][0]["aliases"] == [])
        assert addresses_of(b) == ["[fd00::2]:7470"] and [link["losses"] for link in links_of(a)] == [0]

        for k, host in enumerate(hosts, 1):  # the whole network gets a new prefix
            host.ip(
                f"address add fd00:7::{k}/64 dev r0 nodad",
                f"address change fd00::{k}/64 dev r0 preferred_lft 0",
            )
        until(lambda: links_of(a, address="[fd00:7::2]:7470", state="up"))
        for k, host in enumerate(hosts, 1):
            host.ip(f"address del fd00::{k}/64 dev r0")
        stream.advance(20)
    until(lambda: problems_of(a) == problems_of(b) == "")


@pytest.mark.slow
def test_a_peer_that_is_met_at_an_address_which_it_is_leaving_is_linked_at_its_new_one(testbed):
    testbed.add_rail("a", "b", ipv6=True)
    for k, name in enumerate("ab", 1):
        testbed.host(name).ip(
            f"address add fd00:7::{k}/64 dev r0 nodad", f"address change fd00::{k}/64 dev r0 preferred_lft 0"
        )
    a, _ = start_all(testbed.daemon("a", [], {"b": ["fd00::2"]}), testbed.daemon("b", []))
    links = until(lambda: links_of(a, state="up"))
    assert [link["address"] for link in links] == ["[fd00:7::2]:7470"]


def add_containers(testbed, name, count, octet):
    """Bridges and veths, made before the NIC so that the kernel lists them first."""
    lines, inside = [], testbed.host(f"{name}-containers")
    for n in range(count):
        lines += [f"link add veth{n} type veth peer name eth{n} netns {inside.pid}", f"link set veth{n} up"]
        if n % 2:
            lines += [
                f"link add br-{n} type bridge",
                f"link set veth{n} master br-{n}",
                f"link set br-{n} up",
            ]
        lines.append(f"address add 198.19.{octet + n}.1/24 dev {'br-' if n % 2 else 'veth'}{n}")
    testbed.host(name).ip(*lines)
    inside.ip(*(f"link set eth{n} up" for n in range(count)))


@pytest.mark.slow
@pytest.mark.parametrize("octet", [100, pytest.param(0, marks=long)], ids=["distinct", "alike"])
def test_dozens_of_container_interfaces_neither_hide_the_nic_nor_raise_an_alarm(testbed, octet):
    add_containers(testbed, "a", 48, 0)
    add_containers(testbed, "b", 48, octet)
    rail = testbed.add_rail("a", "b")
    for host in rail.hosts.values():
        host.ip("link set r0 down", "link set r0 name eth0", "link set eth0 up")
    a, b = start_all(testbed.daemon("a", peers={"b": ["198.18.0.2"]}), testbed.daemon("b"))
    with CheckedStream(a, b, SMALL, window=1) as stream:
        stream.advance(5)
        assert len(addresses_of(b)) == 1 + MAX_INNER_RAILS
        testbed.host("b-containers").ip(*(f"link set eth{n} down" for n in range(48)))
        until(lambda: addresses_of(b) == ["198.18.0.2:7470"])
        stream.advance(5)
    assert [(link["rail"], link["losses"]) for link in links_of(a)] == [("eth0", 0)]
    assert problems_of(a) == problems_of(b) == ""


@pytest.mark.slow
def test_nics_are_still_followed_after_more_changes_than_the_kernel_could_queue(testbed):
    testbed.add_rail("a", "b")
    a = testbed.daemon("a").start()
    a.process.send_signal(signal.SIGSTOP)
    testbed.host("a").ip(*(f"link set lo mtu {2000 + n}" for n in range(2000)))
    a.process.send_signal(signal.SIGCONT)
    for number in (1, 2):
        testbed.add_rail("a", "b")
        until(lambda number=number: f"198.18.{number}.1:7470" in addresses_of(a))


def test_service_addresses_on_a_dummy_interface_leave_room_for_other_rails():
    def nic(name, address, kind=""):
        return Nic(name, ipaddress.ip_interface(address), 1500, "", number=1 << 30, kind=kind)

    nics = (*(nic("vips", f"198.19.0.{n}/32", "dummy") for n in range(100)), nic("ib0", "198.18.0.1/24"))
    rails = find_rails(parse_config('key_file = "key"'), nics, {})
    assert (rails[0].name, len(rails)) == ("ib0", 1 + MAX_INNER_RAILS)


def put_behind_nat(testbed, name, port):
    """The host becomes a container at 198.19.0.2, to which its machine forwards `port`."""
    machine, inside = testbed.host(f"{name}-machine"), testbed.host(name)
    machine.ip(
        f"link add docker0 type veth peer name eth0 netns {inside.pid}",
        "address add 198.19.0.1/16 dev docker0",
        "link set docker0 up",
    )
    inside.ip("address add 198.19.0.2/16 dev eth0", "link set eth0 up", "route add default via 198.19.0.1")
    machine.sysctl("net.ipv4.ip_forward", 1)
    forward = f"iifname r0 meta l4proto {{ tcp, udp }} th dport {port} dnat to 198.19.0.2:7470"
    rules = f"""table ip nat {{
        chain in {{ type nat hook prerouting priority -100; {forward}; }}
        chain out {{ type nat hook postrouting priority 100; oifname r0 masquerade; }}
    }}\n"""
    machine.run("nft", "-f", "-", input=rules)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "listers"),
    [(None, "ab"), *(pytest.param(*case, marks=long) for case in [(None, "a"), (None, "b"), ("udp", "ab")])],
)
def test_two_containers_with_one_private_address_join_through_forwarded_ports(testbed, kind, listers):
    testbed.add_rail("a-machine", "b-machine")
    put_behind_nat(testbed, "a", 9001)
    put_behind_nat(testbed, "b", 9002)
    peers = {"a": ["198.18.0.1:9001"], "b": ["198.18.0.2:9002"]}
    rails = [{"name": "eth0", "interface": "eth0", "kind": kind}] if kind else []
    a, b = start_all(*(testbed.daemon(name, rails, peers if name in listers else {}) for name in "ab"))
    until(lambda: links_of(a, state="up") and links_of(b, state="up"))
    with CheckedStream(a, b, SMALL, window=1) as stream:
        for daemon in (a, b):
            request("restart", socket=daemon.socket, timeout=120, force=True)
            stream.advance(5)
    until(lambda: problems_of(a) == problems_of(b) == "")


@long
def test_two_such_containers_learn_of_each_other_from_a_seed(testbed):
    testbed.add_rail("head", "a-machine", "b-machine")
    for name in "ab":
        put_behind_nat(testbed, name, 7470)
        testbed.name_hosts(name, "")
    head, a, b = start_all(
        *(testbed.daemon(name, peers={"head": ["198.18.0.1"]}) for name in ("head", *"ab"))
    )
    exchange(a, b, 4, SMALL)
    until(lambda: problems_of(head) == problems_of(a) == problems_of(b) == "")
