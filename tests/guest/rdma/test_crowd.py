"""Many daemons on real UD: connection requests that cross, go missing, come late and outlive a daemon."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path

import psutil
import pytest

import nodefabric.sync
from fabric_core.datagram.constants import STREAM_HEADER
from fabric_core.wire.header import HEADER
from harness.rdma import Site, rails, shell, until, verbs_rails

pytestmark = pytest.mark.usefixtures("guest_only")

# Imports the daemon and stops until SIGCONT, to replace another whose packets are still about.
UNDERSTUDY = """
import os, runpy, signal, sys
import fabricd.main, fabricd.rails.tcp, fabricd.rails.verbs.ud
fabricd.rails.verbs.library.load()
os.kill(os.getpid(), signal.SIGSTOP)
del sys.argv[1:4]
runpy.run_module("fabricd", run_name="__main__")
"""


@contextlib.contextmanager
def netem(rule, *interfaces):
    shell("; ".join(f"tc qdisc add dev {name} root netem {rule}" for name in interfaces))
    try:
        yield
    finally:
        shell("; ".join(f"tc qdisc del dev {name} root" for name in interfaces))


@contextlib.contextmanager
def one_way():
    shell(
        "nft 'add table inet half; add chain inet half c { type filter hook input priority 0; };"
        " add rule inet half c iifname a0 udp dport 4791 drop'"
    )
    try:
        yield
    finally:
        shell("nft delete table inet half")


def content(sender, receiver, size):
    return ((sender.address + receiver.address).encode() * size)[:size]


def ud_links(daemon):
    return [link for peer in daemon.status()["peers"] for link in peer["links"] if link["kind"] == "ud"]


def is_resolving(thread):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "find_l2_eth" in (thread / "stack").read_text()


def answers_while_a_thread_resolves(daemon):
    assert not is_resolving(Path(f"/proc/{daemon.pid}/task/{daemon.pid}"))
    resolving = [thread for thread in Path(f"/proc/{daemon.pid}/task").iterdir() if is_resolving(thread)]
    return resolving and daemon.status() and any(map(is_resolving, resolving))


@pytest.mark.parametrize("count", [3, pytest.param(5, marks=pytest.mark.long)])
def test_all_connect_at_once_through_loss_failed_resolution_and_a_restart(tmp_path, count):
    names = [f"n{number}" for number in range(count)]
    with Site(tmp_path) as site, contextlib.ExitStack() as stack:
        daemons = [site.add(name, verbs_rails(n % 2, ["ud"], 1), names) for n, name in enumerate(names)]
        first, victim = daemons[0], daemons[1]
        successor = site.add(
            victim.name, verbs_rails(1, ["ud"], 1), names, [sys.executable, "-c", UNDERSTUDY]
        )
        daemons[1] = successor.start(wait=False)

        # Hellos cross the rail one way and every answer is lost, so handshakes stay half done.
        with one_way():
            with netem("loss 100%", "a0", "b0"):
                shell("ip neighbour flush dev a0; ip neighbour flush dev b0")
                site.start(first, victim, *daemons[2:])
                until(lambda: any("cannot resolve" in link.get("reason", "") for link in ud_links(first)))
                until(lambda: answers_while_a_thread_resolves(first))
            until(lambda: psutil.Process(successor.pid).status() == psutil.STATUS_STOPPED)
            until(lambda: rails(victim)["ud0"]["handshakes"])
            victim.kill()
            successor.process.send_signal(signal.SIGCONT)
            stack.enter_context(netem("loss 10% duplicate 5% delay 20ms 20ms", "a0", "b0"))
        until(lambda: victim.log().count("is ready") == 2)
        for daemon in daemons:
            until(
                lambda d=daemon: [link["state"] for link in ud_links(d)] == ["up"] * (count - 1),
                daemon.status,
            )

        fits = rails(first)["ud0"]["inline"] - STREAM_HEADER - HEADER
        sizes = [0, fits - 1, fits, fits + 1, 5000]
        ends = [stack.enter_context(nodefabric.sync.open(socket=str(daemon.socket))) for daemon in daemons]
        before = [ud_links(daemon) for daemon in daemons]
        for tag, size in enumerate(sizes):
            pairs = itertools.permutations(ends, 2)
            for send in [
                one.isend(other.address, content(one, other, size), tag=tag) for one, other in pairs
            ]:
                send.wait()
        for one, other in itertools.permutations(ends, 2):
            for tag, size in enumerate(sizes):
                assert other.probe(source=one.address).tag == tag
                assert other.recv(source=one.address).data == content(one, other, size)
        assert all(end.probe(wait=False) is None for end in ends)
        grown = [
            now["tx_bytes"] - then["tx_bytes"]
            for daemon, earlier in zip(daemons, before, strict=True)
            for then, now in zip(earlier, ud_links(daemon), strict=True)
        ]
        assert min(grown) > 0 and sum(grown) > 0.5 * len(grown) * sum(sizes)
