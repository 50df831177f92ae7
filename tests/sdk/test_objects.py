"""`send_object` and `recv_object`: one message each, with every promise that a message has."""

import asyncio
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nodefabric
from nodefabric._endpoint import objects

MIB = 1 << 20
BIG = np.arange(3 * MIB, dtype=np.int64)
ARRAYS = [
    np.arange(12.0).reshape(3, 4),
    np.asfortranarray(np.arange(300_000, dtype=">i4").reshape(500, 600)),
    np.arange(100_001, dtype=np.uint8),
    np.arange(50_000.0)[::3],
    np.arange(5000).astype("datetime64[s]"),
    np.ones(3000, [("a", "u1"), ("b", "f8")]),
    np.array([{"a": 1}, None]),
    np.empty((0, 3), np.complex64),
]
RAISED = []


def fail_once():
    if RAISED:
        raise RAISED.pop()
    return "whole"


class Fragile:
    def __reduce__(self):
        return fail_once, ()


async def carried(pair, obj):
    sender, receiver = pair
    return (await asyncio.gather(sender.send_object(receiver.address, obj), receiver.recv_object()))[1]


async def test_arrays_keep_dtype_shape_and_values_and_can_be_written(pair):
    for sent in [*ARRAYS, BIG]:
        got = await carried(pair, sent)
        assert (got.dtype, got.shape, got.flags.writeable, got.flags.aligned) == (
            sent.dtype,
            sent.shape,
            True,
            True,
        )
        assert np.array_equal(got, sent)
    assert await carried(pair, None) is None


async def test_many_arrays_of_odd_sizes_are_one_message(pair):
    sender, receiver = pair
    for _ in range(20):  # so that a pair on one node has its direct ring
        await carried(pair, 0)
    sent = [np.full(1025 + 997 * size, size, np.uint8) for size in range(100)]
    sending = asyncio.create_task(sender.send_object(receiver.address, sent, 3))
    assert (await receiver.probe()).size > sum(map(len, sent))
    await sender.send(receiver.address, b"next", 3)
    got = await receiver.recv_object(sender.address, 3)
    assert all(np.array_equal(*both) for both in zip(got, sent, strict=True))
    assert (await receiver.recv()).data == b"next"
    await sending


async def test_array_data_is_not_copied_to_be_sent(pair):
    sender, receiver = pair
    room = bytearray(BIG.nbytes + 1000)
    tracemalloc.start()
    try:
        await asyncio.gather(sender.send_object(receiver.address, {"x": BIG}), receiver.recv_into(room))
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_wildcard_receives_on_threads_get_whole_objects_from_senders_on_threads(blocking_pair):
    sender, receiver = blocking_pair
    with ThreadPoolExecutor(6) as pool:
        sends = [
            pool.submit(sender.send_object, receiver.address, (n, np.full(50_000, n)), n) for n in range(3)
        ]
        got = [receive.result() for receive in [pool.submit(receiver.recv_object) for _ in sends]]
    assert sorted((n, set(array)) for n, array in got) == [(n, {n}) for n in range(3)]


def test_an_object_whose_send_times_out_is_not_delivered(blocking_pair):
    sender, receiver = blocking_pair
    with pytest.raises(TimeoutError):
        sender.send_object(receiver.address, BIG, timeout=0.01)
    sender.send_object(receiver.address, "after")
    assert receiver.recv_object() == "after"
    with pytest.raises(TimeoutError):
        receiver.recv_object(timeout=0.01)


@pytest.mark.parametrize("cancelled", ["send", "receive"])
async def test_cancel_in_mid_transfer_leaves_the_object_whole_or_absent_and_in_order(pair, cancelled):
    sender, receiver = pair
    arrays = [BIG.copy(), BIG[::-1].copy()]
    tasks = {"send": asyncio.create_task(sender.send_object(receiver.address, arrays))}
    await receiver.probe()
    tasks["receive"] = asyncio.create_task(receiver.recv_object())
    await asyncio.sleep(0.004)
    tasks[cancelled].cancel()
    await asyncio.wait([tasks[cancelled]])
    if cancelled == "send":
        arrays[1][:] = 0
    await sender.send_object(receiver.address, "after")
    await asyncio.wait([tasks["receive"]])
    first = await (receiver.recv_object() if tasks["receive"].cancelled() else tasks["receive"])
    if (cancelled, first) != ("send", "after"):
        assert np.array_equal(first[0], BIG) and np.array_equal(first[1], BIG[::-1])
        assert await receiver.recv_object() == "after"
    await asyncio.wait(tasks.values())


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, MemoryError])
def test_a_receive_that_is_interrupted_while_it_unpickles_loses_nothing(blocking_pair, interruption):
    sender, receiver = blocking_pair
    sender.send_object(receiver.address, Fragile())
    sender.send_object(receiver.address, "second")
    RAISED.append(interruption)
    with pytest.raises(interruption):
        receiver.recv_object()
    assert (receiver.recv_object(), receiver.recv_object()) == ("whole", "second")


def test_a_message_that_is_no_object_is_named_and_handed_over(blocking_pair):
    sender, receiver = blocking_pair
    whole = b"".join(objects.dump("text"))
    for data in b"", pickle.dumps(1), whole[:-1], whole + b"x", objects.HEAD.pack(objects.MAGIC, 1 << 60):
        sender.send(receiver.address, data, 5)
        with pytest.raises(nodefabric.BadObject, match=r"with tag 5 was not sent by send_object") as caught:
            receiver.recv_object()
        assert caught.value.message.data == data
    RAISED.append(ModuleNotFoundError("No module named 'theirs'"))
    sender.send_object(receiver.address, Fragile())
    with pytest.raises(nodefabric.BadObject, match="cannot be unpickled here: ModuleNotFoundError") as caught:
        receiver.recv_object()
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


def test_an_object_that_cannot_be_pickled_sends_nothing(blocking_pair):
    sender, receiver = blocking_pair
    with pytest.raises(TypeError, match="cannot pickle"):
        sender.send_object(receiver.address, [BIG, (n for n in ())])
    sender.send_object(receiver.address, 1)
    assert receiver.recv_object() == 1
