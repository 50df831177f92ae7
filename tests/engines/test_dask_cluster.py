"""Real Dask clusters on fabric://."""

import os
import subprocess
import sys

import pytest

from benchmarks.kit import engines
from harness.daemons import until

pytestmark = pytest.mark.slow

# In a process of its own, as a nanny changes its parent's environment.
LOCAL_CLUSTER = """
import os, signal, sys, time
from distributed import Client, LocalCluster

options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
with LocalCluster(protocol="fabric://", **options) as cluster, Client(cluster) as client:
    block = client.submit(bytes, 5_000_000)
    assert len(block.result()) == 5_000_000
    (first,) = client.nthreads()
    cluster.scale(2)
    client.wait_for_workers(2)
    (late,) = set(client.nthreads()) - {first}
    assert late.startswith("fabric://a:")
    assert client.submit(len, block, workers=[late]).result() == 5_000_000
    os.kill(client.run(os.getpid)[first], signal.SIGKILL)
    while len(set(client.nthreads()) - {first}) < 2:
        time.sleep(0.05)
    assert first not in client.nthreads()
    assert client.gather(client.map(abs, range(-20, 0))) == list(range(20, 0, -1))
    print("THE END", file=sys.stderr, flush=True)
"""


def test_a_local_cluster_takes_late_workers_and_replaces_a_killed_one(shared_nodes):
    env = os.environ | {"FABRIC_SOCKET": shared_nodes[0].socket}
    done = subprocess.run([sys.executable, "-c", LOCAL_CLUSTER], env=env, capture_output=True, text=True)
    working, _, closing = done.stderr.partition("THE END")
    assert done.returncode == 0 and "Traceback" not in working, done.stderr
    # On any protocol, Dask logs a heartbeat that meets a scheduler which is closing.
    assert "Traceback" not in closing or "CommClosedError" in closing, closing


WORKER = """
import asyncio, os, sys
from distributed import Scheduler, Worker

async def main(scheduler_socket, worker_socket, address):
    os.environ["FABRIC_SOCKET"] = scheduler_socket
    async with Scheduler(protocol="fabric", host=address, port=8786, dashboard_address="127.0.0.1:0") as boss:
        os.environ["FABRIC_SOCKET"] = worker_socket
        async with Worker(f"fabric://{address}:8786", dashboard_address="127.0.0.1:0", death_timeout=20):
            print(boss.address, *boss.workers)

asyncio.run(main(*sys.argv[1:]))
"""


def test_a_worker_finds_its_scheduler_by_the_address_of_a_node_on_the_same_machine(cluster):
    a, b = cluster.start("a", "b")
    command = [sys.executable, "-c", WORKER, a.socket, b.socket, cluster.address(0)[0]]
    assert subprocess.check_output(command, text=True).startswith("fabric://a:8786 fabric://b:")


@pytest.mark.netns
def test_a_shuffle_matches_tcp_though_a_rail_is_cut(testbed):
    engines.start_nodes(testbed, rails=2, mbit=200)
    with engines.dask(testbed, "tcp") as cluster:
        expected = cluster.run("shuffle", rows=1_000_000).digest
    # The rail that is cut is the one on which the scheduler's address lies.
    cut, spare = testbed.rails
    with engines.dask(testbed, "fabric", nannies=True) as cluster:
        before = cut.sent_bytes("a")
        cluster.order("shuffle", rows=1_000_000)
        until(lambda: cut.sent_bytes("a") > before + 1_000_000, timeout=100)
        cut.black_hole()
        before = spare.sent_bytes("a")
        assert cluster.result().digest == expected
        assert spare.sent_bytes("a") > before + 5_000_000, "the cut came too late to show anything"
        assert not any(word in cluster.log() for word in ("ERROR", "Traceback", "Remove worker")), (
            cluster.log()
        )
