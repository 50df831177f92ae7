"""Two public failures of connecting over datagrams (UCX 10423 and 1462), on real UDP daemons."""

import contextlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import nodefabric.sync
from fabric_core.datagram.constants import PROOF
from harness.daemons import until
from harness.replay import recording

pytestmark = [pytest.mark.slow, pytest.mark.netns]

SIZES = (0, 1, 63, 64, 65, 500, 3000, 20_000)


def daemons_on(testbed, rail, spare_rails=0, **keys):
    """Daemons that list each other, not yet started. Spare rails have no NIC, and only lengthen a hello."""
    rails = [{"name": "r0", "kind": "udp", "interface": "r0"}]
    rails += [{"name": f"spare-{n:040}", "kind": "udp", "interface": f"none{n}"} for n in range(spare_rails)]
    peers = {name: [address] for name, address in rail.addresses.items()}
    return [testbed.daemon(name, rails, peers, **keys) for name in rail.hosts]


def start_together(daemons):
    with ThreadPoolExecutor(len(daemons)) as threads:
        list(threads.map(lambda daemon: daemon.start(), daemons))


def assert_probe_finds_every_message(daemons):
    with contextlib.ExitStack() as stack:
        endpoints = [stack.enter_context(nodefabric.sync.open(socket=str(d.socket))) for d in daemons]
        pairs = list(itertools.permutations(endpoints, 2))

        def payload(source, target, size):
            return ((source.address + target.address).encode() * size)[:size]

        for (source, target), size in itertools.product(pairs, SIZES):
            source.isend(target.address, payload(source, target, size), tag=size)
        for (source, target), size in itertools.product(pairs, SIZES):
            envelope = target.probe(source=source.address, timeout=30)
            assert (envelope.tag, envelope.size) == (size, size)
            assert target.recv(source=source.address, timeout=30).data == payload(source, target, size)
        assert all(endpoint.probe(wait=False) is None for endpoint in endpoints)


def test_every_pair_connects_at_once_and_no_buffer_is_reused_before_it_is_read(testbed):
    # The kernel is the late reader: it sees a hello's datagrams only when the last has been written.
    rail = testbed.add_rail(*"abcdef")
    rail.black_hole()
    daemons = daemons_on(testbed, rail, spare_rails=12)
    start_together(daemons)
    rail.lose(10)
    assert_probe_finds_every_message(daemons)


def test_hellos_lost_repeated_and_delayed_past_a_restart_harm_nobody(testbed):
    rail = testbed.add_rail(*"abcde")
    daemons = daemons_on(testbed, rail)
    first, victim = daemons[0], daemons[-1]
    rail.lose(20)
    rail.filter(f"meta l4proto udp @th,80,8 {PROOF} counter drop", "e")
    testbed.host("a").sysctl("net.ipv4.neigh.r0.retrans_time_ms", 50)
    testbed.host("b").ip("link set r0 arp off")

    def proofs_held_back():
        return int(re.search(r"packets (\d+)", testbed.host("e").run("nft", "list", "ruleset"))[1])

    with recording(testbed.host("e"), "r0") as replay:
        start_together(daemons)
        until(lambda: "no route to host" in first.log())
        testbed.host("b").ip("link set r0 arp on")
        until(proofs_held_back)
        victim.kill()
        rail.lose(20)
        victim.start()
        assert_probe_finds_every_message(daemons)
        strays = victim.status()["rails"][0]["stray_datagrams"]
        assert replay()
    assert_probe_finds_every_message(daemons)
    assert victim.status()["rails"][0]["stray_datagrams"] > strays
    assert not any("Traceback" in daemon.log() or "keys differ" in daemon.log() for daemon in daemons)
