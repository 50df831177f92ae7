"""Receives in which Python's allocations fail. Run it with a check's name and its arguments.

It needs a process of its own, since the failures hit every thread, and would kill one of pytest's.
"""

import _testcapi as testcapi
import asyncio
import contextlib
import itertools
import sys
import types

import nodefabric
from nodefabric._endpoint.loop import Waker
from nodefabric._endpoint.objects import dump

SIZES = [8, 1000, 100_000]
CALLS = {
    "recv": lambda ep, room: ep.recv(tag=1000),
    "recv_into": lambda ep, room: ep.recv_into(room, tag=1000),
    "recv_object": lambda ep, room: ep.recv_object(tag=1000),
}
STARTS = {
    "irecv": lambda ep, room: ep.irecv(tag=1000),
    "irecv_into": lambda ep, room: ep.irecv_into(room, tag=1000),
}


def starved(failing, call, *arguments):
    """The call's result, or None if it raised because its allocations in the range `failing` failed."""
    result = None
    testcapi.set_nomemory(failing.start, failing.stop)
    try:
        result = call(*arguments)
    except MemoryError:
        pass
    finally:
        testcapi.remove_mem_hooks()
    return result


@types.coroutine
def starving(failing, call, *arguments):
    """As `starved`, for an awaitable. Its steps are starved, and the loop between them is not."""
    outcome = [None]

    async def run():
        outcome[0] = await call(*arguments)
        testcapi.remove_mem_hooks()

    steps = run()
    while True:
        testcapi.set_nomemory(failing.start, failing.stop)
        try:
            future = steps.send(None)
        except (StopIteration, MemoryError, SystemError):  # CPython may lose the error as it leaves a frame
            return outcome[0]
        except TypeError as error:  # as Cython reports a failure to begin an `await`
            testcapi.remove_mem_hooks()
            assert isinstance(error.__cause__, MemoryError)
            return None
        finally:
            testcapi.remove_mem_hooks()
        yield future


def trials():
    """A shortage that lasts also leaves the error without a traceback."""
    shortages = [range(first, first + length) for first in range(25) for length in (1, 2, 4, 12)]
    return itertools.product(SIZES, shortages, (False, True))


def blocking(name, near, far):
    sender, receiver = nodefabric.sync.open(socket=near), nodefabric.sync.open(socket=far)
    room, failures = bytearray(2 * max(SIZES)), 0
    for size, failing, queued in trials():
        sent = sender.isend(receiver.address, b"".join(dump(bytes(size))), tag=1000)
        if queued:
            receiver.probe(tag=1000)
        result = starved(failing, (CALLS | STARTS)[name], receiver, room)
        if result is None:
            failures += 1
            assert receiver.recv_object(tag=1000, timeout=5) == bytes(size)
        elif name in STARTS and starved(failing, result.wait) is None:
            assert result.wait(5).size > size
        sent.wait(5)
        assert receiver.probe(wait=False) is None
    assert failures or name == "recv_into"  # whose objects come from a free list


async def awaited(name, near, far):
    sender, receiver = await nodefabric.open(socket=near), await nodefabric.open(socket=far)
    # The first sleep adds the doorbell to the loop, whose own tables a failure could leave half changed.
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(receiver.recv(), 0.01)
    room, failures = bytearray(2 * max(SIZES)), 0
    for size, failing, queued in trials():
        sent = sender.isend(receiver.address, b"".join(dump(bytes(size))), tag=1000)
        if queued:
            await receiver.probe(tag=1000)
        if await starving(failing, CALLS[name], receiver, room) is None:
            failures += 1
            assert await asyncio.wait_for(receiver.recv_object(tag=1000), 5) == bytes(size)
        await sent
        assert await receiver.probe(wait=False) is None
    assert failures


async def waking():
    for number in range(3):
        waker = Waker(asyncio.get_running_loop())
        starved(range(number, number + 1), waker, None)
        assert waker.future.done()


if __name__ == "__main__":
    check, *arguments = sys.argv[1:]
    if coroutine := {"blocking": blocking, "awaited": awaited, "waking": waking}[check](*arguments):
        asyncio.run(coroutine)
