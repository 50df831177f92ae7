"""Promise 6 and the buffering rules: what returns without a receive, and what that may cost."""

import gc
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import nodefabric
from fabric_core.limits import MAX_REQUESTS
from fabric_core.ring.layout import MESSAGE_COST, TINY
from harness.daemons import until
from harness.programs import Program
from nodefabric import sync
from nodefabric._endpoint.base import core_of

KIB, MIB = 1 << 10, 1 << 20


def flood(sender, to, size):
    """Send until a send has to wait. Returns that send, and how many returned before it."""
    data, count = bytes(size), 0
    while True:
        request = sender.isend(to, data, count)
        if not request.done():
            core_of(sender).synchronise()
            until(lambda r=request: r.done() or r._request.inspect()["held_back"])
            if not request.done():
                return request, count
        count += 1


@pytest.mark.parametrize("size", [64, 64 * KIB])
def test_a_mebibyte_is_buffered_and_the_next_send_returns_as_soon_as_there_is_room(blocking_pair, size):
    sender, receiver = blocking_pair
    waiting, count = flood(sender, receiver.address, size)
    assert MIB <= count * size <= 8 * MIB
    assert [receiver.recv().tag for _ in range(count)] == list(range(count))
    waiting.wait()
    assert receiver.recv().tag == count


@pytest.mark.slow
def test_tiny_messages_are_buffered_until_they_cost_as_much_as_the_arena(cluster):
    a, b = cluster.start("a", "b", arena_size="12MiB", direct_links=0)
    with sync.open(socket=a.socket) as sender, sync.open(socket=b.socket) as receiver:
        sender.send(receiver.address, b"")
        receiver.recv()
        waiting, count = flood(sender, receiver.address, TINY)
        assert count == pytest.approx(12 * MIB // MESSAGE_COST, abs=1)  # the first may yet be in the budget
        assert [receiver.recv().tag for _ in range(count + 1)] == list(range(count + 1))
        waiting.wait()


def test_a_message_behind_a_full_budget_can_still_be_matched(blocking_pair):
    sender, receiver = blocking_pair
    waiting, count = flood(sender, receiver.address, 50 * KIB)
    assert receiver.recv(tag=count).size == 50 * KIB
    waiting.wait()


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 56, 300 * KIB])
def test_the_eager_limit_decides_which_sends_wait(cluster, limit):
    a, b = cluster.start("a", "b", eager_limit=limit, arena_size="1MiB")
    with sync.open(socket=a.socket) as sender, sync.open(socket=b.socket) as receiver:
        data = os.urandom(20 * MIB)  # far more than the arena
        sender.send(receiver.address, data[:limit])
        over = [sender.isend(receiver.address, data[: limit + 1]), sender.isend(receiver.address, data, 1)]
        receiver.probe(tag=1)
        assert not over[0].done()
        assert [bytes(receiver.recv().data) for _ in range(3)] == [data[:limit], data[: limit + 1], data]


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 60_000])
def test_a_flood_is_held_back_within_its_arena_and_delays_nobody_else(two_nodes, size):
    a, b = two_nodes

    def memory():
        return sum(psutil.Process(daemon.pid).memory_info().rss for daemon in two_nodes)

    with Program(b, 'ep = nodefabric.sync.open("deaf"); say("open"); hang()') as deaf:
        deaf.says()
        deaf.send_signal(signal.SIGSTOP)
        before = memory()
        with sync.open(socket=a.socket) as flooder:
            waiting, _ = flood(flooder, "b/deaf", size)
            with sync.open(socket=a.socket) as one, sync.open(socket=b.socket) as other:
                for _ in range(50):
                    one.send(other.address, bytes(60_000))
                    assert other.recv().size == 60_000
            assert memory() - before < (64 + 4) * MIB
            assert waiting.cancel()


@pytest.mark.slow
@pytest.mark.xdist_group("late")
def test_a_million_requests_are_held_and_the_last_is_matched_first(two_nodes):
    a, b = two_nodes
    with sync.open(socket=a.socket) as sender, sync.open(socket=b.socket) as receiver:
        gc.disable()
        try:
            receives = [receiver.irecv(tag=tag) for tag in range(MAX_REQUESTS)]
            with pytest.raises(nodefabric.LimitExceeded, match="1048576 pending requests"):
                receiver.irecv()
            sender.send(receiver.address, b"last", MAX_REQUESTS - 1)
            assert receives[-1].wait().data == b"last"
            for tag in range(1_000_000):
                receiver.isend(sender.address, b"x", tag).wait()
            assert sender.recv(tag=999_999).data == b"x"
            assert sender.recv().tag == 0
        finally:
            gc.enable()


@pytest.mark.slow
@pytest.mark.xdist_group("late")
def test_a_message_over_two_gibibytes_arrives(shared_nodes):
    a, b = shared_nodes
    size = 2**31 + 4099
    with sync.open(socket=a.socket) as sender, sync.open(socket=b.socket) as receiver:
        data = np.zeros(size, np.uint8)
        data[::1_000_003] = data[-1] = 7
        sending = sender.isend(receiver.address, data)
        arrived = np.frombuffer(receiver.recv().data, np.uint8)
        sending.wait()
        assert arrived.size == size and np.count_nonzero(arrived) == np.count_nonzero(data)
        assert (arrived[::1_000_003] == 7).all() and arrived[-1] == 7


def test_transfers_advance_while_both_programs_compute(shared_nodes):
    a, b = shared_nodes
    code = """
        ep = nodefabric.sync.open()
        ep.isend("b/busy", b"z" * (20 << 20))  # dropped at once
        while True:
            pass
    """
    with sync.open("busy", socket=b.socket) as receiver, Program(a, code):
        room = bytearray(20 * MIB)
        receiver.irecv_into(room)
        until(lambda: room[-1] and room.count(b"z") == len(room))


def test_a_receive_posted_behind_a_full_ring_advances_while_its_program_computes(blocking_pair):
    sender, receiver = blocking_pair
    sends = [sender.isend(receiver.address, data, tag) for tag, data in enumerate([bytes(100_000)] * 3000)]
    with pytest.raises(TimeoutError):
        sends[-1].wait(0.05)  # long enough for the daemon to stop watching over the receiver
    receiver.irecv(tag=2999)
    sends[-1].wait(30)


def test_threads_share_an_endpoint(blocking_pair):
    one, other = blocking_pair
    results = {}

    def ask(tag):
        for turn in range(100):
            data = bytes([tag, turn]) * (1 if turn % 10 else 100_000)
            one.send(other.address, data, tag)
            results[tag] = results.get(tag, 0) + (one.recv(tag=tag).data == data)

    def answer(tag):
        for _ in range(100):
            other.send(one.address, other.recv(tag=tag).data, tag)

    threads = [threading.Thread(target=work, args=(tag,)) for tag in range(4) for work in (ask, answer)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), 100)


def test_alloc_memory_is_reused_and_given_back_once_nothing_refers_to_it(shared_nodes):
    a, _ = shared_nodes

    def mapped():
        maps = psutil.Process(a.pid).memory_maps(grouped=False)
        return sum(entry.size for entry in maps if "nodefabric-alloc" in entry.path)

    until(lambda: not mapped())
    with sync.open(socket=a.socket) as ep:
        kept = ep.alloc(100)[10:13]
        kept[:] = b"abc"
        for _ in range(200):
            ep.alloc(MIB)[:200] = bytes(200)
        assert (mapped(), kept) == (16 * MIB, b"abc")
        ep.alloc(500 * MIB)
        until(lambda: mapped() == 16 * MIB)
    until(lambda: not mapped())
    assert kept == b"abc"
