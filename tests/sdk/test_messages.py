"""What arrives, and in which order."""

import asyncio
import random

import numpy as np
import pytest

import nodefabric
from harness.daemons import eventually

KIB, MIB = 1 << 10, 1 << 20
SIZES = [0, 1, 16, 17, 256, 257, 8 * KIB, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, 256 * KIB + 1, 9 * MIB + 3]


def noise(size):
    return random.Random(size).randbytes(size)


def buffer_of(kind, endpoint, size):
    return endpoint.alloc(size) if kind == "alloc" else memoryview(bytearray(size))


@pytest.mark.parametrize("source", ["ordinary", "alloc"])
@pytest.mark.parametrize("target", ["recv", "ordinary", "alloc"])
async def test_every_size_arrives_whole(pair, source, target):
    sender, receiver = pair
    for size in SIZES:
        data = buffer_of(source, sender, size)
        data[:] = noise(size)
        sending = sender.isend(receiver.address, data, tag=size)
        if target == "recv":
            envelope = await receiver.recv()
            arrived = envelope.data
        else:
            room = buffer_of(target, receiver, size + 5)
            room[size:] = b"guard"
            envelope = await receiver.recv_into(room)
            arrived = room[:size]
            assert room[size:] == b"guard"
        await sending
        assert (envelope.source, envelope.tag, envelope.size) == (sender.address, size, size)
        assert bytes(arrived) == noise(size)


async def test_mixed_sizes_match_in_the_order_sent(pair):
    sender, receiver = pair
    sizes = random.Random(1).choices([0, 9, 3000, 60_000, 70_000, 400_000], k=300)
    sends = [sender.isend(receiver.address, noise(size), tag=5) for size in sizes]
    for size in sizes:
        assert bytes((await receiver.recv(sender.address, 5)).data) == noise(size)
    assert await sender.wait_all(sends) == [None] * len(sizes)


async def test_data_is_writable_aligned_and_outlives_the_endpoint(pair):
    sender, receiver = pair
    sends = [sender.isend(receiver.address, noise(size)) for size in (1, 24, 1000, 100_000)]
    messages = [await receiver.recv() for _ in sends]
    await receiver.close()
    for message in messages:
        assert np.frombuffer(message.data, np.uint8).ctypes.data % 16 == 0
        assert message.data == noise(message.size)
        message.data[0] = 1


async def test_the_earliest_receive_that_fits_takes_a_message(pair):
    sender, receiver = pair
    top = 2**63 - 1
    wanted = [(None, top), (sender.address, None), (None, None), (sender.address, 1)]
    receives = [receiver.irecv(source, tag) for source, tag in wanted]
    for number, tag in enumerate([1, 1, 1, top]):
        await sender.send(receiver.address, bytes([number]), tag)
    assert [message.data[0] for message in await receiver.wait_all(receives)] == [3, 0, 1, 2]


async def test_probe_leaves_its_message_queued(pair):
    sender, receiver = pair
    assert await receiver.probe(wait=False) is None
    sending = sender.isend(receiver.address, noise(MIB), tag=3)
    envelope = await receiver.probe()
    assert (envelope.source, envelope.tag, envelope.size) == (sender.address, 3, MIB)
    assert await receiver.probe(tag=4, wait=False) is None
    assert (await receiver.probe(tag=3, wait=False)).size == MIB
    assert (await receiver.recv()).data == noise(MIB)
    await sending


async def test_probe_without_waiting_sees_all_that_was_flushed(pair):
    sender, receiver = pair
    for tag in range(20_000):  # more than a ring holds
        await sender.send(receiver.address, b"x", tag)
    await sender.flush()
    assert (await receiver.probe(tag=19_999, wait=False)).size == 1


@pytest.mark.parametrize("size", [11, MIB])
async def test_a_small_buffer_is_untouched_and_the_send_succeeds(pair, size):
    sender, receiver = pair
    sends = [sender.isend(receiver.address, noise(size)), sender.isend(receiver.address, b"next")]
    room = bytearray(10)
    with pytest.raises(nodefabric.Truncated, match=f"{size} bytes .* buffer of 10") as caught:
        await receiver.recv_into(room)
    assert (caught.value.size, room) == (size, bytes(10))
    assert (await receiver.recv()).data == b"next"
    await sender.wait_all(sends)


async def test_wait_all_raises_the_first_error_only_when_all_have_settled(pair):
    sender, receiver = pair
    receives = [receiver.irecv_into(bytearray(1), tag=0), receiver.irecv(tag=1)]
    waiting = asyncio.create_task(receiver.wait_all(receives))
    await sender.send(receiver.address, b"too long", 0)
    await eventually(receives[0].done)
    assert not waiting.done()
    await sender.send(receiver.address, b"", 1)
    with pytest.raises(nodefabric.Truncated):
        await waiting


async def test_wait_any_returns_a_finished_request(pair):
    sender, receiver = pair
    receives = [receiver.irecv(tag=tag) for tag in range(3)]
    await sender.send(receiver.address, b"two", 2)
    assert await receiver.wait_any(receives) is receives[2]


async def test_messages_loses_nothing_at_break_and_ends_on_close(pair):
    sender, receiver = pair
    for tag in range(10):
        await sender.send(receiver.address, b"", tag)
    async for message in receiver.messages():
        if message.tag == 3:
            break
    tags = []

    async def collect():
        async for message in receiver.messages():
            tags.append(message.tag)

    collecting = asyncio.create_task(collect())
    await eventually(lambda: len(tags) == 6)
    await receiver.close()
    await collecting
    assert tags == [4, 5, 6, 7, 8, 9]


async def test_an_endpoint_can_send_to_itself_by_its_bare_name(shared_nodes):
    async with nodefabric.open("mirror", socket=shared_nodes[0].socket) as ep:
        sending = ep.isend("mirror", np.arange(300_000.0).reshape(3, -1))
        into = np.empty(300_000)
        assert (await ep.recv_into(into, "a/mirror")).source == ep.address == "a/mirror"
        assert (into == np.arange(300_000.0)).all()
        await sending


async def test_a_task_that_always_finds_work_does_not_starve_the_loop(shared_nodes):
    async with nodefabric.open(socket=shared_nodes[0].socket) as ep:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                while True:
                    await ep.send(ep.address, b"")
                    await ep.recv()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda ep: ep.isend("a/x", b"", -1), ValueError, "a tag is from 0"),
        (lambda ep: ep.isend("a/x", b"", 2**63), ValueError, "a tag is from 0"),
        (lambda ep: ep.isend("a/x", b"", 1.5), TypeError, "a tag is an integer"),
        (lambda ep: ep.isend("a/x", b"", None), TypeError, "a tag is an integer"),
        (lambda ep: ep.irecv(tag=-1), ValueError, "a tag is from 0"),
        (lambda ep: ep.isend("a/x", "text"), TypeError, "bytes-like"),
        (lambda ep: ep.isend("a/x", np.zeros((4, 4))[:, 1]), ValueError, "not C-contiguous"),
        (lambda ep: ep.isend("a/x", np.array([object()])), TypeError, "Python objects"),
        (lambda ep: ep.isend("a/b/c", b""), ValueError, "bad node name"),
        (lambda ep: ep.isend("a/", b""), ValueError, "bad endpoint name"),
        (lambda ep: ep.isend("x" * 129, b""), ValueError, "129 characters"),
        (lambda ep: ep.isend(3, b""), TypeError, "an address is a str"),
        (lambda ep: ep.irecv_into(b"fixed"), TypeError, "read-only"),
        (lambda ep: ep.irecv_into(None), TypeError, "writable buffer"),
        (lambda ep: ep.alloc(-1), ValueError, "cannot allocate"),
        (lambda ep: ep.alloc(1 << 39), nodefabric.LimitExceeded, "memory_per_user"),
    ],
)
def test_a_wrong_argument_is_named(blocking_pair, call, error, text):
    with pytest.raises(error, match=text):
        call(blocking_pair[0])
