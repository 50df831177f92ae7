"""Past a cap or short of descriptors a pair uses the daemon, and links that are over leave nothing behind."""

import gc
import os
from pathlib import Path

import psutil
import pytest

import nodefabric.sync
from harness.daemons import PATIENCE, until
from harness.links import borrowed, descriptors, lent, link, ping_pong, sent_on_links, sever
from harness.programs import Program

pytestmark = pytest.mark.slow


def talk(hub, others, count=40):
    for other in others:
        ping_pong(hub, other, count)


def logs_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("nodefabric-logs")


@pytest.mark.parametrize(("cap", "rails", "pairs"), [(0, 1, 0), (1, 2, 1), (8, 1, 8), (8, 2, 4)])
def test_an_endpoint_has_at_most_direct_links_and_its_other_pairs_use_the_daemon(
    cluster, opener, cap, rails, pairs
):
    a, b = daemons = cluster.start("a", "b", rails=rails, direct_links=cap)
    hub, others = opener(a), [opener(b) for _ in range(pairs + 2)]
    for other in others[:pairs]:
        link(daemons, hub, other)
    before = sent_on_links(a)
    talk(hub, others[pairs:], 200)
    with borrowed(a) as sockets:
        assert lent(a) == lent(b) == len(sockets) == cap and sent_on_links(a) == before
    if pairs:
        others[0].close()
        link(daemons, hub, others[-1])


def test_a_node_that_lends_no_links_is_lent_none_by_its_peer(cluster, opener):
    a, b, c = daemons = cluster.make("a", "b", "c")
    b.configure("direct_links = 0\n" + b.config_text)
    cluster.join(daemons)
    first, middle, last = map(opener, daemons)
    talk(middle, [first, last], 200)
    link((a, c), first, last)
    assert [lent(daemon) for daemon in daemons] == [1, 0, 1] and sent_on_links(b) == 0


@pytest.mark.parametrize("free", [0, 1, 10])
def test_a_client_that_is_short_of_descriptors_uses_the_daemon_until_it_has_some(nodes, opener, free):
    a, b = nodes
    code = f"""
    import resource
    ep = nodefabric.sync.open()
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    held = [os.dup(0)]
    while held[-1] < 99 - {free}:
        held.append(os.dup(0))
    say(ep.address)
    while True:
        message = ep.recv()
        while message.size and held:
            os.close(held.pop())
        ep.send(message.source, b"")
    """
    ep = opener(a)
    with Program(b, code) as program:
        address, before, held = program.says(), sent_on_links(a), descriptors(program.pid)

        def round_trips(data):
            for _ in range(200):
                ep.send(address, data)
                ep.recv(timeout=PATIENCE)
            return sent_on_links(a) > before

        assert not round_trips(b"")
        until(lambda: lent(a) == lent(b) == 0 and descriptors(program.pid) == held)
        until(lambda: round_trips(b"close them"))


def test_a_daemon_that_is_short_of_descriptors_lends_fewer_links_and_still_opens_endpoints(cluster, opener):
    a, b = daemons = cluster.make("a", "b")
    a.prefix = ["prlimit", "--nofile=320"]
    cluster.join(daemons)
    hubs, others = [opener(a) for _ in range(5)], [opener(b) for _ in range(5)]
    link(daemons, hubs[0], others[0])
    for hub in hubs * 2:
        talk(hub, others)
    assert 0 < lent(a) < 25
    ping_pong(opener(a), others[0], 40)


def test_pairs_that_come_and_go_leave_no_descriptor_mapping_or_charge_in_any_process(cluster, opener):
    # The memory bears few pairs, so a charge that stayed would soon stop the lending.
    a, b = daemons = cluster.start(
        "a", "b", encryption="required", memory_per_user="16MiB", arena_size="1MiB"
    )
    hub = opener(a)

    def come_and_go(count):
        for number in range(count):
            with nodefabric.sync.open(socket=b.socket) as other:
                link(daemons, hub, other)
                if number % 3 == 1:
                    assert sever(a)
                if number % 2:
                    other.send(hub.address, b"left behind")
            hub.lost(other.address, PATIENCE)
            if number % 2:
                hub.recv(timeout=PATIENCE)

    gc.collect()
    others = logs_of(os.getpid())  # of closed endpoints that earlier tests still refer to

    def held():
        gc.collect()
        pids = os.getpid(), a.pid, b.pid
        return [count for pid in pids for count in (len(descriptors(pid)), logs_of(pid))]

    def settled():
        return (
            not b.status()["endpoints"]
            and not lent(a)
            and not logs_of(b.pid)
            and logs_of(os.getpid()) <= others
        )

    come_and_go(1)
    until(settled)
    before = held()
    come_and_go(30)
    until(lambda: settled() and all(now <= then for now, then in zip(held(), before, strict=True)))
    logs = next(fd for fd, name in descriptors(a.pid).items() if "nodefabric-logs" in name)
    assert os.stat(f"/proc/{a.pid}/fd/{logs}").st_blocks * 512 < 64 << 10
    hub.close()
    until(lambda: not logs_of(a.pid))


def test_idle_links_wake_neither_daemon_nor_client_more_than_a_few_times_a_second(cluster, opener):
    a, b = daemons = cluster.start("a", "b")
    one, other = opener(a), opener(b)
    link(daemons, one, other)

    def wake_ups(pid):
        threads = psutil.Process(pid).threads()
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    def is_quiet_for_a_second():
        before = [wake_ups(pid) for pid in (a.pid, b.pid, os.getpid())]
        with pytest.raises(TimeoutError):
            one.recv(timeout=1)
        after = [wake_ups(pid) for pid in (a.pid, b.pid, os.getpid())]
        return max(map(int.__sub__, after, before)) < 30  # a watched link is looked at 50 times

    until(is_quiet_for_a_second)
    assert lent(a) == lent(b) == 1
