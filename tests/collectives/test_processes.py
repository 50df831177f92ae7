"""Compiled collectives among processes of one node, which talk through direct rings."""

import os
import signal

import pytest

from harness.ctl import fabricctl
from harness.daemons import until
from harness.jobs import started, succeed

pytestmark = pytest.mark.slow

ENDLESS = """
import itertools, numpy, nodefabric.sync
with nodefabric.sync.join() as ep:
    try:
        for turn in itertools.count():
            numbers = numpy.full(100_000 if turn % 2 else 1, turn + ep.rank)
            ep.allreduce(numbers)
            assert (numbers == 3 * turn + 3).all()
    except nodefabric.PeerLost as error:
        print("lost", ep.addresses.index(error.address))
"""
# This sum's rounding depends on the order of its terms, and the ranks arrive in another order each time.
ROUNDING = """
import hashlib, random, time, numpy
from mpi4py import MPI
comm, digest = MPI.COMM_WORLD, hashlib.sha256()
for count in [5] * 30 + [20_000, 200_000]:
    numbers = numpy.random.default_rng(comm.rank).lognormal(0, 9, count)
    time.sleep(random.random() / 500)
    comm.Allreduce(MPI.IN_PLACE, numbers)
    digest.update(numbers)
print(*comm.allgather(digest.hexdigest()))
"""


def test_a_rank_stopped_in_mid_collective_is_named_and_one_killed_there_is_lost_to_all(cluster):
    (node,) = cluster.start("a")
    with started([node], 3, "-c", ENDLESS) as running:
        until(lambda: node.status()["direct"]["messages"] > 200)
        victim = running[2][0]
        victim.send_signal(signal.SIGSTOP)
        until(lambda: "allreduce #" in (why := explain(node)) and "is stopped" in why)
        victim.kill()
        for process, output in running[:2]:
            assert (process.wait(60), os.pread(output.fileno(), 9999, 0)) == (0, b"lost 2\n")


def explain(node):
    return fabricctl("why", "--socket", node.socket, "--interval", "0.1").stdout


def test_every_rank_gets_the_same_bits_in_every_run(cluster):
    daemons = cluster.start("a")
    digests = [digest for _ in range(2) for digest in succeed(daemons, 5, "-c", ROUNDING).split()]
    assert digests == digests[:1] * 10
