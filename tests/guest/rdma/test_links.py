"""What must hold on any RDMA device. docs/internals/testing.md says how to run this file on a real card."""

import contextlib
import random
import subprocess

import psutil
import pytest

import nodefabric.sync
from fabric_core.datagram.constants import STREAM_HEADER
from fabric_core.limits import KIB, MIB
from fabric_core.rc.constants import SEND_SIZE, WORD, WORTH_LENDING
from fabric_core.wire.header import HEADER
from harness.rdma import PATIENCE, SIDES, await_links, counting, links, rails, share, until
from harness.streams import CheckedStream
from nodefabric._daemon.control import request
from nodefabric._endpoint.heap import MIN_REGION

EAGER_LIMIT = 64 * KIB
RC, UD = ([f"{kind}{number}" for number in range(len(SIDES[0]))] for kind in ("rc", "ud"))


@contextlib.contextmanager
def endpoints(trunk):
    with (
        nodefabric.sync.open(socket=str(trunk.a.socket)) as sender,
        nodefabric.sync.open(socket=str(trunk.b.socket)) as receiver,
    ):
        yield sender, receiver


@contextlib.contextmanager
def only(trunk, kind):
    """Drain every other kind of rail, and yield the names of those left."""
    kinds = {name: rail["kind"] for name, rail in rails(trunk.a).items()}
    others = [name for name in kinds if kinds[name] != kind]

    def drain(on):
        for name in others:
            request("drain", socket=trunk.a.socket, timeout=PATIENCE, rail=name, on=on)
        until(lambda: links(trunk.b, trunk.a)[others[-1]]["drained"] == on)

    drain(True)
    try:
        yield [name for name in kinds if name not in others]
    finally:
        drain(False)


def open_pairs(trunk, sender, receiver):
    def opened():
        sent = sender.isend(receiver.address, bytes(256 * KIB))
        receiver.recv()
        sent.wait()
        now = links(trunk.a, trunk.b)
        return all(now[name]["state"] == "up" for name in RC)

    until(opened, lambda: links(trunk.a, trunk.b))


@pytest.mark.parametrize(
    ("kind", "largest"),
    [
        *((kind, MIB + 1) for kind in ("ud", "rc")),
        *(pytest.param(kind, 16 * MIB, marks=pytest.mark.long) for kind in ("tcp", "udp", "ud", "rc")),
    ],
)
def test_every_kind_of_link_keeps_order_and_content_at_every_edge(trunk, kind, largest):
    a, b = trunk.a, trunk.b
    ud = rails(a)["ud0"]
    edges = [limit - HEADER - extra for limit in (ud["inline"], ud["mtu"]) for extra in (STREAM_HEADER, WORD)]
    edges += [ud["inline"], ud["mtu"], SEND_SIZE - HEADER - WORD, WORTH_LENDING, EAGER_LIMIT]
    sizes = [0, 1, *(max(edge + step, 0) for edge in edges for step in (-1, 0, 1))]
    content = memoryview(random.Random(0).randbytes(MIB + 1) * 17)
    with only(trunk, kind) as names, endpoints(trunk) as (sender, receiver):
        if kind == "rc":
            open_pairs(trunk, sender, receiver)
        await_links(a, b, **dict.fromkeys(names, "up"))
        # Alone, so that each size makes its own packets; then together, so that they must keep their order.
        batches = [*([size] for size in sizes), [*sizes, largest, *sizes]]
        with counting(a, b) as sent, counting(b, a, "rx_bytes") as received:
            for batch in batches:
                messages = [content[start : start + size] for start, size in enumerate(batch)]
                sends = [sender.isend(receiver.address, data, tag=tag) for tag, data in enumerate(messages)]
                for tag, data in enumerate(messages):
                    message = receiver.recv()
                    assert (message.tag, bytes(message.data) == bytes(data)) == (tag, True)
                sender.wait_all(sends)
    for carried in (sent, received):
        assert sum(carried[name] for name in names) > 0.9 * sum(map(sum, batches)), carried


def test_a_quiet_peer_stays_on_ud_and_a_busy_one_moves_to_rc_until_it_is_idle(trunk):
    a, b = trunk.a, trunk.b
    await_links(a, b, **dict.fromkeys(RC, "idle"), **dict.fromkeys(UD, "up"))
    with endpoints(trunk) as (sender, receiver):
        with counting(a, b) as quiet:
            for _ in range(20):
                sender.send(receiver.address, bytes(8 * KIB))
                receiver.recv()
        assert share(quiet, "ud") > 0.7 and share(quiet, "rc") == 0, quiet
    with CheckedStream(a, b, sizes=[1000], window=64) as stream:
        await_links(a, b, **dict.fromkeys(RC, "up"))
        with counting(a, b) as busy:
            stream.advance(1000)
        assert share(busy, "rc") > 0.7, busy
    for one, other in (a, b), (b, a):
        await_links(one, other, **dict.fromkeys(RC, "idle"))
        assert one.peer(other.name)["state"] == "up"


def test_alloc_memory_is_read_in_place_and_deregistered_with_its_endpoint(trunk):
    def total(daemon, key):
        return sum(rail[key] for rail in rails(daemon).values() if rail["kind"] == "rc")

    content = random.Random(0).randbytes(3 * MIB)
    with endpoints(trunk) as (sender, receiver):
        source, target = sender.alloc(len(content)), receiver.alloc(len(content))
        source[:] = content
        open_pairs(trunk, sender, receiver)
        read = total(trunk.b, "read_bytes")
        for _ in range(3):
            target[:] = bytes(len(content))
            received = receiver.irecv_into(target)
            sender.send(receiver.address, source)
            received.wait()
            assert bytes(target) == content
        assert total(trunk.b, "read_bytes") - read > 2.25 * len(content)
        assert min(total(trunk.a, "registered_bytes"), total(trunk.b, "registered_bytes")) >= MIN_REGION
        del source, target
    until(lambda: total(trunk.a, "registrations") == total(trunk.b, "registrations") == 0)


def held(daemon):
    """The kernel's count of what a daemon holds. A file that it only reads, as in sysfs, does not count."""
    process = psutil.Process(daemon.pid)
    fds = process.num_fds()
    listings = {
        kind: subprocess.check_output(["rdma", "resource", "show", kind], text=True) for kind in ("qp", "mr")
    }
    counts = {kind: listing.count(f" pid {daemon.pid} ") for kind, listing in listings.items()}
    return counts | {"fds": min(fds, process.num_fds())}


@pytest.mark.parametrize(
    ("messages", "lives"), [(2000, 20), pytest.param(100_000, 200, marks=pytest.mark.long)]
)
def test_queue_pairs_registrations_and_memory_stay_flat(trunk, messages, lives):
    daemons = trunk.a, trunk.b

    def work(messages, lives):
        with endpoints(trunk) as (sender, receiver):
            for _ in range(messages // 500):
                sends = [sender.isend(receiver.address, b"12345678") for _ in range(500)]
                for _ in sends:
                    receiver.recv()
                sender.wait_all(sends)
        for _ in range(lives // 2):
            with endpoints(trunk) as (sender, receiver):
                received = receiver.irecv_into(receiver.alloc(2 * EAGER_LIMIT))
                sender.send(receiver.address, sender.alloc(2 * EAGER_LIMIT))
                received.wait()

    def rest():
        for one, other in daemons, daemons[::-1]:
            await_links(one, other, **dict.fromkeys(RC, "idle"))
        until(lambda: all(held(daemon)["qp"] == len(UD) for daemon in daemons))
        return [held(daemon) for daemon in daemons], [
            psutil.Process(d.pid).memory_info().rss for d in daemons
        ]

    work(max(messages // 20, 1000), 10)
    before, memory_before = rest()
    made = sum(rails(trunk.a)[name]["registrations_made"] for name in RC)
    with counting(*daemons) as carried:
        work(messages, lives)
    after, memory_after = rest()
    assert (
        share(carried, "rc") > 0.5
        and sum(rails(trunk.a)[name]["registrations_made"] for name in RC) > made + lives / 4
    )
    assert after == before and all(counts["mr"] for counts in before)
    growth = [now - then for then, now in zip(memory_before, memory_after, strict=True)]
    assert max(growth) < 2 * MIB


def test_an_idle_daemon_sleeps(trunk):
    await_links(trunk.a, trunk.b, **dict.fromkeys(RC, "idle"))
    process = psutil.Process(trunk.a.pid)
    sleeps = process.num_ctx_switches().voluntary
    assert process.cpu_percent(interval=2) < 25
    assert process.num_ctx_switches().voluntary - sleeps < 400
