"""Messages match in the order sent, whichever way each goes, while links are lent and taken back."""

import asyncio
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nodefabric
from harness.daemons import PATIENCE, eventually, until
from harness.jobs import environment
from harness.links import advance_on_links, bytes_received, lent, link, sent_on_links, sever, stopped
from harness.streams import CheckedStream
from nodefabric._endpoint.base import core_of
from nodefabric._libnf.core import ANY

KIB = 1 << 10
# Where a send changes from one way of copying, packing or cutting up to the next.
EDGES = (1, 2 * KIB - 64, 2 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 512 * KIB, 2048 * KIB)
SIZES = [edge + step for edge in EDGES for step in (-1, 0, 1)]
NOISE = memoryview(random.Random(0).randbytes(max(SIZES) + KIB))

pytestmark = pytest.mark.slow


def content(tag, size):
    return NOISE[tag % KIB :][:size]


def test_every_size_and_kind_of_buffer_flows_while_both_daemons_are_stopped(nodes, pair):
    one, other = pair
    source, target = one.alloc(max(SIZES)), other.alloc(max(SIZES))
    with stopped(*nodes):
        for tag, size in enumerate(SIZES):
            source[:size] = content(tag, size)
            for data in content(tag, size), source[:size]:
                for buffer in None, memoryview(bytearray(size)), target:
                    target[:size] = bytes(size)
                    receiving = other.irecv() if buffer is None else other.irecv_into(buffer)
                    one.isend(other.address, data, tag).wait(PATIENCE)
                    message = receiving.wait(PATIENCE)
                    assert (message.source, message.tag, message.size) == (one.address, tag, size)
                    assert bytes(message.data if buffer is None else buffer[:size]) == bytes(data)


def test_objects_go_by_the_links_with_their_arrays(nodes, pair):
    one, other = pair
    before = bytes_received(nodes[1])
    objects = [{"step": n, "fields": [np.arange(n), np.ones((n, 3), "f4")]} for n in (0, 100, 9000, 200_001)]
    with ThreadPoolExecutor(1) as pool:
        for sent in objects:
            sending = pool.submit(one.send_object, other.address, sent)
            np.testing.assert_equal(other.recv_object(timeout=PATIENCE), sent)
            sending.result()
    assert bytes_received(nodes[1]) - before > 200_001 * 20


def test_a_stream_keeps_its_order_while_its_links_are_severed_and_lent_again(nodes):
    a, b = nodes
    rails = len(a.status()["rails"])
    with CheckedStream(a, b, SIZES[:-3]) as stream:
        for daemon in a, b, a, b:
            advance_on_links(stream, a, rails)
            assert sever(daemon)
        advance_on_links(stream, a, rails)


def test_wildcards_probes_and_claims_see_the_order_sent_as_the_route_changes(nodes, pair):
    one, other = pair
    core, chance = core_of(other), random.Random(0)

    def claim():
        claimed = core.probe(None, ANY, claim=True)
        assert core.wait(claimed, PATIENCE)
        receiving = core.receive_claimed(claimed)
        assert core.wait(receiving, PATIENCE)
        return receiving

    for severed in nodes * 2:
        link(nodes, one, other)
        sizes = chance.choices([0, 8, 8, 8, 3 * KIB, 64 * KIB, 64 * KIB + 1, 300 * KIB], k=60)
        sends = [one.isend(other.address, content(tag, size), tag) for tag, size in enumerate(sizes)]
        at = chance.randrange(40)
        for tag, size in enumerate(sizes):
            if tag == at:
                assert sever(severed)
            if tag % 3 == 0:
                assert other.probe(timeout=PATIENCE).tag == tag
            message = (
                claim() if tag % 5 == 0 else other.recv(one.address if tag % 2 else None, None, PATIENCE)
            )
            assert (message.tag, bytes(message.data)) == (tag, bytes(content(tag, size)))
        one.wait_all(sends, PATIENCE)


def test_timed_sends_take_the_daemon_and_keep_their_place_among_those_on_the_links(nodes, pair):
    one, other = pair
    sizes = [8, 100 * KIB, 8, 8, 100 * KIB] * 20
    receives = [other.irecv() for _ in sizes]
    before = sent_on_links(nodes[0])
    for tag, size in enumerate(sizes):
        one.send(other.address, content(tag, size), tag, timeout=PATIENCE if tag % 5 == 1 else None)
    assert [(m.tag, m.size) for m in other.wait_all(receives, PATIENCE)] == list(enumerate(sizes))
    assert sent_on_links(nodes[0]) - before == sizes.count(8)


def test_a_wildcard_keeps_the_order_of_a_linked_sender_a_neighbour_and_a_quiet_one(nodes, pair, opener):
    linked, ep = pair
    senders = linked, opener(nodes[1]), opener(nodes[0])
    sizes, before = [8, 70 * KIB, 9 * KIB, 8, 8], sent_on_links(nodes[0])
    for tag, size in enumerate(sizes):
        for sender in senders:
            sender.isend(ep.address, content(tag, size), tag)
    messages = ep.wait_all([ep.irecv() for _ in range(3 * len(sizes))], PATIENCE)
    for sender in senders:
        assert [(m.tag, m.size) for m in messages if m.source == sender.address] == list(enumerate(sizes))
    assert sent_on_links(nodes[0]) - before == 4


def test_threads_that_share_both_endpoints_each_keep_their_order(nodes, pair):
    sizes = random.Random(0).choices([8, 8, 8, 3 * KIB, 200 * KIB], k=150)

    def talk(ep, peer, tag, leads):
        for number, size in enumerate(sizes):
            if leads:
                ep.send(peer.address, content(number + tag, size), tag)
            assert bytes(ep.recv(None, tag, PATIENCE).data) == bytes(content(number + tag, size))
            if not leads:
                ep.send(peer.address, content(number + tag, size), tag)
            if leads and (tag, number) == (0, 100):
                assert sever(nodes[0])

    one, other = pair
    before = sent_on_links(nodes[0])
    with ThreadPoolExecutor(6) as pool:
        talks = [pool.submit(talk, one, other, tag, True) for tag in range(3)]
        talks += [pool.submit(talk, other, one, tag, False) for tag in range(3)]
        for each in talks:
            each.result()
    assert sent_on_links(nodes[0]) - before > 50


async def test_sleeping_tasks_are_woken_by_the_links_alone_and_survive_their_loss(nodes):
    a, b = nodes
    async with nodefabric.open(socket=a.socket) as one, nodefabric.open(socket=b.socket) as other:

        async def exchange(sizes):
            for tag, size in enumerate(sizes):
                for sender, receiver in (one, other), (other, one):
                    waiting = asyncio.create_task(receiver.recv())
                    await asyncio.sleep(0.001)
                    await sender.send(receiver.address, content(tag, size), tag)
                    assert bytes((await waiting).data) == bytes(content(tag, size))

        async with asyncio.timeout(2 * PATIENCE):
            for _ in range(2):
                before = [sent_on_links(daemon) for daemon in nodes]
                while any(sent_on_links(daemon) < n + 8 for daemon, n in zip(nodes, before, strict=True)):
                    await exchange([8] * 4)
                with stopped(a, b):
                    await exchange(SIZES)
                assert sever(a)
                await eventually(lambda: not lent(a) and not lent(b))


def test_collectives_are_right_on_links_and_across_their_loss(nodes, monkeypatch):
    job, joining = f"job-{os.urandom(4).hex()}", []

    def work(ep):
        for count in 1, 3, 5000, 100_000:
            summed, copied = np.full(count, ep.rank), np.full(count, ep.rank)
            ep.allreduce(summed)
            ep.broadcast(copied, 1)
            assert (summed == 6).all() and (copied == 1).all()
            blocks = ep.alltoall([bytes([4 * ep.rank + to]) * count for to in range(4)])
            assert [bytes(block) for block in blocks] == [bytes([4 * n + ep.rank]) * count for n in range(4)]

    with ThreadPoolExecutor(4) as pool:
        for rank in range(4):
            for name, value in environment(nodes, job, rank, 4, cyclic=True).items():
                monkeypatch.setenv(name, value)
            joining.append(pool.submit(nodefabric.sync.join))
            until(lambda rank=rank: nodes[rank % 2].endpoint(f"{job}.{rank}"))
        ranks = [each.result() for each in joining]
        for severs in False, True, True:
            for even in ranks[::2]:
                for odd in ranks[1::2]:
                    link(nodes, even, odd)
            before, working = bytes_received(nodes[0]), pool.map(work, ranks)
            assert not severs or sever(nodes[1])
            list(working)
            assert severs or bytes_received(nodes[0]) - before > 1_000_000
    for ep in ranks:
        ep.close()
