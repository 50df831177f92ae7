"""Promise 4: time-outs and cancels lose nothing, and leave buffers alone."""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import nodefabric
from harness.daemons import until
from harness.programs import Program

MIB = 1 << 20
BIG = random.Random(0).randbytes(40 * MIB)


def stop(program):
    program.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, program.pid, os.WSTOPPED)


def test_a_receive_that_times_out_takes_nothing(blocking_pair):
    sender, receiver = blocking_pair
    with pytest.raises(TimeoutError, match="receive from any source with tag 4"):
        receiver.recv(tag=4, timeout=0.01)
    sender.send(receiver.address, b"late", 4)
    assert receiver.recv().data == b"late"


def test_a_request_that_times_out_stays_posted(blocking_pair):
    sender, receiver = blocking_pair
    request = receiver.irecv()
    with pytest.raises(TimeoutError):
        request.wait(0.01)
    sender.send(receiver.address, b"first")
    sender.send(receiver.address, b"second")
    assert (receiver.recv().data, request.wait().data) == (b"second", b"first")


def test_cancel_succeeds_only_before_the_match(blocking_pair):
    sender, receiver = blocking_pair
    early, late = receiver.irecv(), receiver.irecv()
    assert early.cancel() and early.done()
    with pytest.raises(nodefabric.Cancelled):
        early.wait()
    sender.send(receiver.address, b"kept")
    sender.flush()
    assert not late.cancel()
    assert late.wait().data == b"kept"


@pytest.mark.parametrize("shared", [False, True])
def test_a_send_that_times_out_or_is_cancelled_is_not_delivered(blocking_pair, shared):
    sender, receiver = blocking_pair
    data = sender.alloc(MIB) if shared else bytes(MIB)
    with pytest.raises(TimeoutError, match="send of 1048576 bytes"):
        sender.send(receiver.address, data, 1, timeout=0.02)
    assert sender.isend(receiver.address, data, 2).cancel()
    sender.send(receiver.address, b"after", 3)
    assert receiver.recv().tag == 3


@pytest.mark.parametrize("target", ["recv", "ordinary", "alloc"])
def test_a_receive_given_up_in_mid_transfer_keeps_its_place_and_spares_its_buffer(blocking_pair, target):
    sender, receiver = blocking_pair
    room = receiver.alloc(len(BIG)) if target == "alloc" else memoryview(bytearray(len(BIG)))
    with pytest.raises(TimeoutError):
        for _ in range(20):  # a thread that is kept off the CPU can wake to a finished transfer
            room[:] = bytes(len(BIG))
            sends = [sender.isend(receiver.address, BIG), sender.isend(receiver.address, b"second")]
            receiver.probe()
            receiver.recv(timeout=0.002) if target == "recv" else receiver.recv_into(room, timeout=0.002)
            receiver.recv()
    sample = bytes(room[::65536])  # quick, as the rest of the message is on its way
    assert bytes(receiver.recv().data) == BIG
    assert receiver.recv().data == b"second"
    if target != "recv":
        assert bytes(room[::65536]) == sample
    sender.wait_all(sends)


@pytest.mark.parametrize("target", ["ordinary", "alloc"])
def test_what_comes_after_a_receive_has_timed_out_stays_out_of_its_buffer(shared_nodes, target):
    a, b = shared_nodes
    code = f"""
        ep = nodefabric.sync.open()
        sending = ep.isend("b/hasty-{target}", b"x" * {len(BIG)})
        sending.wait()
    """
    with nodefabric.sync.open(f"hasty-{target}", socket=b.socket) as receiver, Program(a, code) as sender:
        room = receiver.alloc(len(BIG)) if target == "alloc" else bytearray(len(BIG))
        receiver.probe()
        stop(sender)
        with pytest.raises(TimeoutError):
            receiver.recv_into(room, timeout=0.05)
        sender.send_signal(signal.SIGCONT)
        assert bytes(receiver.recv().data).count(b"x") == len(BIG)
        assert bytes(room).count(0) == len(BIG)


def test_short_time_outs_still_get_a_long_message_in_the_end(blocking_pair):
    sender, receiver = blocking_pair
    sending = sender.isend(receiver.address, BIG)
    receiver.probe()

    def attempt():
        with contextlib.suppress(TimeoutError):
            return receiver.recv(timeout=0.001)

    assert bytes(until(attempt).data) == BIG
    sending.wait()


def test_a_receive_whose_send_is_aborted_takes_the_next_message(shared_nodes):
    a, b = shared_nodes
    code = """
        ep = nodefabric.sync.open()
        say(ep.address)
        ep.probe()
        first = ep.irecv()
        say("cancelled" if first.cancel() else "matched")
        os.kill(os.getpid(), signal.SIGSTOP)
        say(first.wait().tag)
    """
    for timeout in (0.3, 3, 30):  # until one is long enough for the receiver to match and stop
        with Program(b, code) as receiver, nodefabric.sync.open(socket=a.socket) as sender:
            address = receiver.says()
            with pytest.raises(TimeoutError):
                sender.send(address, BIG * 4, 1, timeout)
            if (
                psutil.Process(receiver.pid).status() == psutil.STATUS_STOPPED
                and receiver.says() == "matched"
            ):
                sender.send(address, b"", 2)
                receiver.send_signal(signal.SIGCONT)
                assert receiver.says() == "2"
                return
    pytest.fail("the receiver never matched the message")


async def test_cancelled_tasks_lose_and_reorder_nothing(pair):
    sender, receiver = pair
    chance = random.Random(2)
    sizes = chance.choices([4, 5000, 200_000], k=300)
    sends = [sender.isend(receiver.address, bytes([tag % 256]) * size, tag) for tag, size in enumerate(sizes)]
    room = receiver.alloc(200_000)
    tag = cancelled = 0
    while tag < len(sizes):
        task = asyncio.create_task(receiver.recv() if tag % 2 else receiver.recv_into(room))
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        cancelled += task.cancelled()
        if not task.cancelled():
            result = task.result()
            data = result.data if tag % 2 else room[: result.size]
            assert (result.tag, bytes(data)) == (tag, bytes([tag % 256]) * sizes[tag])
            tag += 1
    assert cancelled
    await sender.wait_all(sends)


async def test_a_task_cancelled_just_after_its_message_came_gives_it_back(pair):
    sender, receiver = pair
    await sender.send(receiver.address, b"", 9)
    await receiver.recv()
    task = asyncio.create_task(receiver.recv_into(bytearray(3)))
    await asyncio.sleep(0)
    watcher = receiver.irecv(tag=1)
    sender.isend(receiver.address, b"one")
    sender.isend(receiver.address, b"two")
    sender.isend(receiver.address, b"", 1)
    until(watcher.done)  # holds the loop, so the task cannot see its result
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert [(await receiver.recv()).data for _ in range(2)] == [b"one", b"two"]


def test_ctrl_c_interrupts_a_wait_and_the_endpoint_goes_on(shared_nodes):
    a, b = shared_nodes
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ep = nodefabric.sync.open("interrupted")
        try:
            ep.recv()
        except KeyboardInterrupt:
            say("interrupted")
        say(ep.recv().tag)
    """
    with Program(b, code) as receiver, nodefabric.sync.open(socket=a.socket) as sender:
        until(lambda: (b.endpoint("interrupted") or {}).get("posted"))
        receiver.send_signal(signal.SIGINT)
        assert receiver.says() == "interrupted"
        sender.send("b/interrupted", b"", 6)
        assert receiver.says() == "6"


def test_a_signal_handler_can_close_the_endpoint_that_it_interrupts(shared_nodes):
    code = """
        ep = nodefabric.sync.open("terminated")
        signal.signal(signal.SIGTERM, lambda *_: ep.close())
        say(list(ep.messages()))
    """
    with Program(shared_nodes[0], code) as server:
        until(lambda: (shared_nodes[0].endpoint("terminated") or {}).get("posted"))
        server.terminate()
        assert server.says() == "[]"


def test_close_wakes_a_thread_that_waits(blocking_pair, shared_nodes):
    _, receiver = blocking_pair
    ended = []
    thread = threading.Thread(target=lambda: ended.append(list(receiver.messages())))
    thread.start()
    until(lambda: shared_nodes[1].endpoint(receiver.address[2:])["posted"])
    receiver.close()
    thread.join()
    assert ended == [[]]
    with pytest.raises(nodefabric.FabricError, match="is closed"):
        receiver.recv()


@pytest.mark.slow
def test_a_send_that_races_a_close_is_delivered_or_raises(blocking_pair, shared_nodes, request):
    _, receiver = blocking_pair
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)

    def until_closed(call):
        for count in itertools.count():
            try:
                call(count)
            except nodefabric.FabricError:
                return count

    for _ in range(40):
        with nodefabric.sync.open(socket=shared_nodes[0].socket) as ep, ThreadPoolExecutor() as pool:
            sent = pool.submit(until_closed, lambda count, ep=ep: ep.send(receiver.address, b"", count))
            # Naming an address runs Python inside the engine, so that the sender must wait to get in.
            pool.submit(until_closed, lambda count, ep=ep: ep.irecv(f"absent{count}").cancel())
            receiver.probe(ep.address)
            ep.close()
        tags = []
        with pytest.raises(nodefabric.PeerLost):
            while True:
                tags.append(receiver.recv(ep.address).tag)
        assert tags == list(range(sent.result()))


@pytest.mark.parametrize("size", [100, 20_000, MIB])
async def test_a_cancelled_receive_leaves_a_message_that_was_too_large_for_it(pair, size):
    sender, receiver = pair
    for _ in range(20):  # enough for a direct ring or link
        task = asyncio.create_task(receiver.recv_into(bytearray(8)))
        await asyncio.sleep(0)
        sends = [sender.isend(receiver.address, BIG[:size]), sender.isend(receiver.address, b"next", 1)]
        until(lambda: not receiver._core.poll() and not receiver._core.pending())
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [(await receiver.recv()).data for _ in sends] == [BIG[:size], b"next"]
        await sender.wait_all(sends)
