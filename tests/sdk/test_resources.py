"""An endpoint gives back what it no longer needs, and says so clearly when the process has too little."""

import contextlib
import gc
import subprocess
import sys
import time

import psutil
import pytest

from fabric_core.limits import MIB
from harness.daemons import PATIENCE, until
from harness.links import stopped
from harness.programs import Program
from nodefabric import PeerLost, sync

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


# It fills its address space with the messages that it receives, frees them on MemoryError, and goes on.
HOARDER = """
    import asyncio, re, resource

    async def main():
        blocking = os.environ["API"] == "blocking"
        ep = nodefabric.sync.open("hoarder") if blocking else await nodefabric.open("hoarder")
        ep.probe() if blocking else await ep.probe()
        count = 20_000
        kept, numbers, freed, n, errors = [None] * count, list(range(count + 1)), 0, 0, 0
        used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 18), -1))
        say("limited")
        while n < count:
            try:
                kept[n] = ep.recv(timeout=30) if blocking else await ep.recv()
            except MemoryError:
                while freed < n:
                    kept[freed], freed = None, numbers[freed + 1]
                errors += 1
                continue
            if kept[n].size != n % 200:
                break
            n = numbers[n + 1]
        kept = None
        say(n, errors > 0)

    asyncio.run(main())
"""


@pytest.mark.parametrize("api", ["blocking", "asyncio"])
@pytest.mark.parametrize("burst", [20_000, 300, 30])  # between bursts, the receiver may fall asleep
def test_a_receive_that_runs_out_of_memory_loses_no_message(cluster, api, burst):
    (node,) = cluster.start("a")
    with (
        Program(node, HOARDER, API=api, MALLOC_ARENA_MAX="1") as hoarder,
        sync.open(socket=node.socket) as ep,
    ):
        ep.send("hoarder", b"", timeout=PATIENCE)
        assert hoarder.says() == "limited"  # a backlog would raise its limit, perhaps enough for all the rest
        with contextlib.suppress(PeerLost):
            for n in range(1, 20_000):
                ep.send("hoarder", bytes(n % 200), timeout=PATIENCE)
                if n % burst == 0:
                    time.sleep(0.001)  # a pause in the traffic, which nothing depends on
        assert hoarder.says() == "20000 True"


# It takes all the memory that is left, and then receives what it has queued. The messages with tag 1 stay in
# the queue, so that the others leave no large gap in the heap.
EXHAUSTED = """
    import ctypes, resource

    ep = nodefabric.sync.open("exhausted")
    ep.recv(tag=2)
    say("queued")
    input()
    buffer, malloc, right = bytearray(8), ctypes.CDLL(None).malloc, True
    malloc.restype = ctypes.c_void_p
    resource.setrlimit(resource.RLIMIT_AS, (0, -1))
    while malloc(16 << 10):
        pass
    for n in range(20_000):
        right &= n % 16 == 0 or ep.recv_into(buffer, tag=0).size == n % 7
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    for n in range(0, 20_000, 16):
        ep.recv(tag=1)
    say(right)
    ep.close()
"""


def test_receipts_need_no_memory_while_the_daemon_is_not_reading(cluster):
    (node,) = cluster.start("a", direct_rings=0)
    with Program(node, EXHAUSTED, MALLOC_ARENA_MAX="1") as receiver, sync.open(socket=node.socket) as ep:
        for n in range(20_000):  # equal sizes would share a receipt
            ep.send("exhausted", bytes(n % 7), tag=int(n % 16 == 0), timeout=PATIENCE)
        ep.send("exhausted", b"", tag=2)
        assert receiver.says() == "queued"
        with stopped(node):
            receiver.go_on()
            assert receiver.says() == "True"
        assert receiver.wait(PATIENCE) == 0
        ep.flush(timeout=PATIENCE)  # it raises if a receipt is missing, as that message counts as discarded


SERVER = """
    import ctypes

    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2)]

    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = Heap
    ep = nodefabric.sync.open("server")
    while True:
        message = ep.recv(tag=0)
        ep.send(message.source, b"%d" % measure().used)
"""


def visit(node, name, rounds):
    with sync.open(name, socket=node.socket) as client:
        for _ in range(rounds):
            client.send("server", b"")
            answer = client.recv(timeout=PATIENCE)
    return int(answer.data)


def test_a_server_does_not_grow_with_the_lives_of_one_name(cluster):
    (node,) = cluster.start("a")
    # glibc counts the freed blocks in each thread's cache as used.
    with Program(node, SERVER, GLIBC_TUNABLES="glibc.malloc.tcache_count=0"):
        sizes = [visit(node, "client", 20) for _ in range(150)]
    assert sizes[-1] - sizes[50] < 5000


def test_an_endpoint_forgets_the_oldest_absent_addresses_that_nothing_holds(cluster):
    (node,) = cluster.start("a")
    with sync.open("server", socket=node.socket, connect_timeout=0) as ep:
        with sync.open("early", socket=node.socket) as early:
            early.send("server", b"unread")
        with sync.open("held", socket=node.socket) as held:
            held.send("server", b"", 1)
            request = ep.irecv(tag=1)
            request.wait()

        def blocks_after(names):
            for name in names:
                assert ep.probe(f"absent{name}", wait=False) is None
            return sys.getallocatedblocks()

        before = blocks_after(range(5000))
        assert blocks_after(range(5000, 25000)) - before < 2000
        assert (request.wait().source, ep.recv("early").data) == ("a/held", b"unread")
