"""Real daemons at the ends of their memory: a user's share, and the process's own."""

import contextlib
import os
import re
import resource
from pathlib import Path

import psutil
import pytest

from fabric_core.limits import MIB
from harness.ctl import fabricctl
from harness.daemons import PATIENCE, until
from nodefabric import DaemonUnavailable, LimitExceeded, sync

pytestmark = pytest.mark.slow

BROKEN = """
from fabric_core.node.directory import Directory
Directory.look_up = lambda *_: 1 / 0
"""


def test_touched_arenas_stay_within_memory_per_user(cluster):
    (node,) = cluster.start("a", memory_per_user="32MiB", arena_size="32MiB")
    data = bytes(8 * MIB)
    with contextlib.ExitStack() as stack:
        with pytest.raises(LimitExceeded, match="memory_per_user"):
            for _ in range(40):
                ep = stack.enter_context(sync.open(socket=node.socket))
                ep.wait_all([ep.irecv(), ep.isend(ep.address, data)], timeout=PATIENCE)
        touched = int(re.search(r"RssShmem:\s+(\d+)", Path(f"/proc/{node.pid}/status").read_text())[1]) << 10
        assert 8 * MIB < touched <= 32 * MIB


@pytest.mark.parametrize(("whose", "spare"), [("sender's", 20 * MIB), ("receiver's", 4 * MIB)])
def test_daemon_that_is_short_of_memory_says_so_and_loses_no_send(cluster, whose, spare):
    """The sends would take 30 MB of their daemon's memory, or the credit of the other's."""
    a, b = cluster.start("a", "b", arena_size="256MiB", peer_timeout=60)
    short = a if whose == "sender's" else b
    with sync.open(socket=a.socket) as x, sync.open("y", socket=b.socket) as y:
        x.send("b/y", b"")
        y.recv(timeout=PATIENCE)
        limit = psutil.Process(short.pid).memory_info().vms + spare
        resource.prlimit(short.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        payloads = [os.urandom(60_000) for _ in range(500)]
        sends = [x.isend("b/y", payload) for payload in payloads]
        until(lambda: short.status()["short_of_memory"])
        report = fabricctl("status", "--socket", short.socket)
        assert sends[0].done() and report.returncode == 1 and "short of memory" in report.stdout
        assert short is b or not sends[-1].done()

        resource.prlimit(short.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        assert all(y.recv(timeout=PATIENCE).data == payload for payload in payloads)
        x.flush(timeout=PATIENCE)
        assert not short.status()["short_of_memory"]


def test_client_with_nothing_pending_is_woken_to_take_what_overflows_its_ring(cluster):
    (node,) = cluster.start("a")
    with sync.open(socket=node.socket) as x, sync.open("y", socket=node.socket) as y:
        for _ in range(100):
            x.send("y", bytes(2000))
        for _ in range(5000):
            x.send("y", bytes(100))
        until(lambda: len(y._core.unexpected()) > 2000)


def test_internal_error_ends_the_daemon_with_its_cause(cluster, folder):
    (folder / "sitecustomize.py").write_text(BROKEN)
    path = os.pathsep.join((str(folder), *filter(None, [os.environ.get("PYTHONPATH")])))
    (node,) = cluster.start("a", env={"PYTHONPATH": path})
    cluster.daemons.remove(node)  # its log is expected to have a traceback
    try:
        with pytest.raises(DaemonUnavailable), sync.open(socket=node.socket) as ep:
            ep.send("other", b"", timeout=PATIENCE)
        assert node.process.wait(PATIENCE) == os.EX_SOFTWARE
        assert "internal error: ZeroDivisionError" in node.log()
    finally:
        node.kill()
