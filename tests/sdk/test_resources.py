"""An endpoint gives back what it no longer needs, and says so clearly when the process has too little."""

import gc
import subprocess
import sys

import psutil

from fabric_core.limits import MIB
from harness.daemons import PATIENCE, until
from nodefabric import sync

SHORT_OF_DESCRIPTORS = """
import os, resource, sys
from nodefabric import LimitExceeded, sync

def held():
    return len(os.listdir("/proc/self/fd"))

def attempts(call):
    before = held()
    for spare in range(20):
        resource.setrlimit(resource.RLIMIT_NOFILE, (before - 1 + spare, 100))
        try:
            return call()
        except LimitExceeded as error:
            assert "ulimit -n" in str(error), error
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        assert held() == before
    raise AssertionError("it never succeeded")

with attempts(lambda: sync.open(socket=sys.argv[1])) as ep:
    ep.send(ep.address, attempts(lambda: ep.alloc(100_000))[:5])
    assert ep.recv().size == 5
"""


def test_running_out_of_descriptors_at_any_step_is_a_limit_and_leaks_none(shared_nodes):
    command = [sys.executable, "-c", SHORT_OF_DESCRIPTORS, shared_nodes[0].socket]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE)


def test_a_closed_endpoint_holds_no_descriptor_until_a_collection(shared_nodes):
    gc.collect()
    before = psutil.Process().num_fds()
    gc.disable()
    try:
        with sync.open(socket=shared_nodes[0].socket) as ep:
            ep.send(ep.address, ep.alloc(8))
            assert ep.recv().size == 8
        del ep
        assert psutil.Process().num_fds() <= before
    finally:
        gc.enable()


def test_many_small_blocks_are_given_back_without_another_alloc(shared_nodes):
    a, _ = shared_nodes

    def mapped():
        maps = psutil.Process(a.pid).memory_maps(grouped=False)
        return sum(entry.size for entry in maps if "nodefabric-alloc" in entry.path)

    with sync.open(socket=a.socket) as ep:
        blocks = [ep.alloc(8 * MIB) for _ in range(64)]
        assert mapped() >= 512 * MIB
        del blocks
        until(lambda: mapped() <= 64 * MIB, 5)
