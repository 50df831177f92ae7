"""status, ping and bench, against real daemons."""

import json
import subprocess

import psutil
import pytest

import nodefabric.sync
from harness.ctl import FABRICCTL, fabricctl, python
from harness.daemons import until

pytestmark = pytest.mark.slow


def test_status_shows_links_and_endpoints_and_then_a_lost_peer(cluster):
    a, b = cluster.start("a", "b", rails=2)
    with nodefabric.sync.open("sink", socket=a.socket):
        shown = fabricctl("status", env={"FABRIC_SOCKET": str(a.socket)})
    assert shown.returncode == 0
    assert all(word in shown.stdout for word in ("node a: healthy", "r0", "r1", "sink"))
    b.kill()
    until(lambda: a.status()["peers"][0]["state"] == "down")
    shown = fabricctl("status", "--socket", a.socket, "--json")
    assert (shown.returncode, json.loads(shown.stdout)["peers"][0]["state"]) == (1, "down")


def test_watch_shows_the_rate_of_a_busy_link(cluster):
    a, b = cluster.start("a", "b", rails=1)
    command = [*FABRICCTL, "status", "--watch", "--json", "--interval", "0.05", "--socket", a.socket]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as watch,
        nodefabric.sync.open(socket=a.socket) as ep,
    ):
        try:
            rates = (json.loads(line)["peers"][0]["links"][0]["tx_bytes_per_s"] for line in watch.stdout)
            assert next(rates) == 0
            with nodefabric.sync.open(socket=b.socket) as sink:
                ep.isend(sink.address, bytes(10**7))
                sink.recv()
            assert any(rate > 10**6 for rate in rates)
        finally:
            watch.kill()


def test_ping_times_every_link(cluster):
    a, _ = cluster.start("a", "b", rails=2, links=2)
    done = fabricctl("ping", "b", "-c", 3, "--json", "--socket", a.socket)
    links = json.loads(done.stdout)["links"]
    assert done.returncode == 0
    assert [(link["rail"], link["index"], link["sent"], link["lost"]) for link in links] == [
        (rail, index, 3, 0) for rail in ("r0", "r1") for index in (0, 1)
    ]
    assert all(0 < link["min_us"] <= link["rtt_us"] <= link["max_us"] for link in links)


@pytest.mark.netns
def test_ping_names_the_link_that_does_not_answer(testbed):
    a, _ = testbed.start("a", "b", rails=2)
    testbed.rails[1].black_hole()
    done = fabricctl("ping", "b", "-c", 1, "--timeout", 1, "--socket", a.socket)
    rows = {row.split()[0]: row for row in done.stdout.splitlines()}
    assert done.returncode == 1
    assert "1/1" in rows["r0"]
    assert "1/1" not in rows["r1"]


def test_ping_says_why_a_node_cannot_be_reached(cluster):
    (a,) = cluster.start("a")
    done = fabricctl("ping", "nowhere", "--timeout", 0.5, "--socket", a.socket)
    assert done.returncode == 1
    assert 'cannot reach node "nowhere"' in done.stderr


@pytest.mark.parametrize("node", ["b", "a"])
def test_bench_needs_nothing_started_and_leaves_nothing(cluster, node):
    a, b = cluster.start("a", "b")
    done = fabricctl("bench", node, "--seconds", 0.02, "--json", "--socket", a.socket)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert all(
        figures[key] > 0 for key in ("latency_us", "messages_per_s", "bytes_per_s", "alloc_bytes_per_s")
    )
    carried = sum(link["rx_bytes"] for link in b.status()["peers"][0]["links"])
    assert (carried > 32 << 20) == (node == "b")
    until(lambda: not psutil.Process(a.pid).children() and not psutil.Process(b.pid).children())


@pytest.mark.netns
def test_bench_serves_a_user_who_is_not_the_daemons(cluster, folder):
    a, _ = cluster.start("a", "b")
    folder.chmod(0o755)
    # That user may be unable to read this Python, so everything is imported first.
    source = """
import os, fabricctl.commands.bench as bench, nodefabric._daemon.control
os.setuid(54321)
bench.command()
"""
    arguments = ["b", "--seconds", "0.01", "--socket", a.socket]
    done = subprocess.run([*python(source), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bandwidth" in done.stdout
