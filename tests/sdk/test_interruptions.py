"""An exception at any moment, a daemon that is stopped, and threads and forks: none loses a message."""

import asyncio
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import nodefabric
from harness.daemons import eventually, until
from harness.links import stopped
from harness.programs import Program

MIB = 1 << 20


@pytest.mark.slow
def test_a_signal_in_any_call_loses_nothing_and_kills_no_thread(shared_nodes):
    code = """
        import threading
        threading.excepthook = lambda _: say("a thread died")
        armed = []
        def interrupt(*_):
            if armed and armed.pop():
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        interrupted = 0
        with nodefabric.sync.open() as sink:
            for number in range(300):  # each is a first contact
                with nodefabric.sync.open() as source:
                    source.send(sink.address, b"x", number)
                    source.flush()
                    try:
                        armed.append(True)
                        signal.setitimer(signal.ITIMER_REAL, (1 + number % 50) * 2e-6)
                        sink.probe(source.address if number % 2 else None)
                        sink.recv(tag=999)
                    except KeyboardInterrupt:
                        interrupted += 1
                    assert sink.recv(timeout=30).tag == number
        say(interrupted)
    """
    with Program(shared_nodes[0], code) as program:
        assert program.says() == "300"


@pytest.mark.slow
@pytest.mark.parametrize("size", [50_000, 40 * MIB])
def test_a_receiver_without_memory_raises_and_later_gets_every_message(shared_nodes, size):
    a, b = shared_nodes
    count = 1 if size > MIB else 20
    code = f"""
        import resource, psutil
        ep = nodefabric.sync.open("starved{size}")
        hoard, before = [], resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (2 << 20), before[1]))
        try:
            while True:
                hoard.append(bytearray(40_000))
        except MemoryError:
            hoard.pop()
        say("ready")
        try:
            ep.recv(tag={count if count > 1 else 0})
        except MemoryError:
            resource.setrlimit(resource.RLIMIT_DATA, before)
            say([ep.recv().tag for _ in range({count})] == list(range({count})))
    """
    with Program(b, code) as receiver, nodefabric.sync.open(socket=a.socket) as sender:
        assert receiver.says() == "ready"
        sends = [sender.isend(f"b/starved{size}", bytes(size), tag) for tag in range(count)]
        assert receiver.says() == "True"
        sender.wait_all(sends)


def test_transfers_advance_while_the_program_holds_the_gil(shared_nodes):
    a, b = shared_nodes
    code = """
        import ctypes
        ep = nodefabric.sync.open()
        sending = ep.isend("b/patient", bytes(20 << 20))
        ctypes.PyDLL(None).sleep(600)
    """
    with nodefabric.sync.open("patient", socket=b.socket) as receiver, Program(a, code):
        assert receiver.recv(timeout=60).size == 20 * MIB


@pytest.mark.slow
def test_cancelled_sends_never_let_later_messages_overtake(blocking_pair):
    sender, receiver = blocking_pair
    chance = random.Random(1)
    for _ in range(150):
        rooms = [bytearray(100_000) for _ in range(8)]
        receives = [receiver.irecv_into(room) for room in rooms]
        kept = []
        for tag in range(1000):
            send = sender.isend(receiver.address, bytes(100_000), tag)
            follower = sender.isend(receiver.address, b"", tag + 1000)
            kept += [tag + 1000] if chance.random() < 0.8 and send.cancel() else [tag, tag + 1000]
            if len(kept) >= len(receives):
                break
        tags = [envelope.tag for envelope in receiver.wait_all(receives)]
        assert tags + [receiver.recv().tag for _ in kept[len(tags) :]] == kept
        follower.wait()


@pytest.mark.parametrize("shared", [False, True])
def test_a_send_that_times_out_in_mid_transfer_leaves_no_byte_in_the_buffer(blocking_pair, shared):
    sender, receiver = blocking_pair
    data = b"x" * (60 * MIB)
    room = receiver.alloc(len(data)) if shared else memoryview(bytearray(len(data)))
    for timeout in 0.016, 0.008, 0.004, 0.002, 0:
        room[:] = bytes(len(room))
        receive = receiver.irecv_into(room)
        try:
            sender.send(receiver.address, data, 1, timeout=timeout)
        except TimeoutError:
            sender.send(receiver.address, b"", 2)
            assert receive.wait().tag == 2 and room.tobytes() == bytes(len(room))
        else:
            assert timeout and receive.wait().tag == 1


async def test_a_send_whose_task_is_cancelled_in_mid_transfer_arrives_whole(pair):
    sender, receiver = pair
    data, room = bytearray(b"x" * (60 * MIB)), bytearray(60 * MIB)
    receive = receiver.irecv_into(room)
    task = asyncio.create_task(sender.send(receiver.address, data))
    while not room[0]:
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    data[:] = bytes(len(data))
    await receive
    assert room.count(b"x") == len(room)


async def test_requests_go_wherever_asyncio_takes_a_future(pair):
    sender, receiver = pair
    first, second, third = (receiver.irecv(tag=tag) for tag in (1, 2, 3))
    assert await asyncio.wait([first, second], timeout=0.01) == (set(), {first, second})
    await sender.send(receiver.address, b"two", 2)
    assert await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED) == ({second}, {first})
    assert (second.result().data, second.exception(), second.cancelled()) == (b"two", None, False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(first, 0.01)
    await asyncio.wait([sender.isend(receiver.address, b"", tag) for tag in (3, 1)])
    assert [message.tag for message in await asyncio.gather(first, third)] == [1, 3]
    short = receiver.irecv_into(bytearray(1), tag=4)
    sender.isend(receiver.address, b"long", 4)
    await asyncio.wait([short, receiver.irecv(tag=5)], return_when=asyncio.FIRST_EXCEPTION)
    assert isinstance(short.exception(), nodefabric.Truncated)


@pytest.mark.slow
async def test_no_call_holds_the_event_loop_until_a_stopped_daemon_goes_on(cluster):
    """Only this task continues the daemon, so a call that waited for it without yielding would hang."""
    (node,) = cluster.start("a")
    ep = await nodefabric.open(socket=node.socket)
    source, room = ep.alloc(MIB), ep.alloc(MIB)
    unanswered = ep.isend(ep.address, source, 1)
    await ep.probe(tag=1)
    os.kill(node.pid, signal.SIGSTOP)
    try:
        calls = ep.recv_into(room, tag=1), ep.send(ep.address, source, 2), ep.flush(), ep.lost("a/other")
        tasks = [asyncio.ensure_future(call) for call in calls]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks[2:])
        assert not unanswered.cancel()
        assert len(ep.alloc(100 * MIB)) == 100 * MIB
        assert await ep.probe(tag=7, wait=False) is None
        tasks.append(asyncio.ensure_future(ep.close()))
        await asyncio.sleep(0)
        assert not tasks[0].done() and not tasks[1].done()  # the daemon may yet touch their buffers
    finally:
        os.kill(node.pid, signal.SIGCONT)
    await asyncio.wait(tasks)
    await eventually(lambda: not node.status()["endpoints"])


@pytest.mark.slow
async def test_an_exception_leaves_the_block_though_the_daemon_is_stopped(cluster):
    (node,) = cluster.start("a")
    ep = await nodefabric.open(socket=node.socket)
    with stopped(node), pytest.raises(KeyError):
        async with ep:
            ep.isend("absent", bytes(MIB))
            raise KeyError
    with pytest.raises(nodefabric.FabricError, match="is closed"):
        await ep.recv()
    await eventually(lambda: not node.status()["endpoints"])


def test_many_threads_can_close_at_once(shared_nodes):
    node = shared_nodes[0]
    with nodefabric.sync.open(socket=node.socket) as receiver, ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            ep, together = nodefabric.sync.open(socket=node.socket), threading.Barrier(4)
            ep.isend(receiver.address, bytes(MIB))
            closes = [
                pool.submit(lambda ep=ep, together=together: (together.wait(), ep.close())) for _ in range(4)
            ]
            assert receiver.recv().size == MIB
            for close in closes:
                close.result()
    assert "closed the endpoint" not in node.log()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_close_that_times_out_ends_another_that_waits_and_leaves_no_thread(blocking_pair):
    sender, receiver = blocking_pair
    sending = sender.isend(receiver.address, bytes(MIB))
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(sender.close)
        with pytest.raises(TimeoutError, match=r"send of 1048576 bytes .* was aborted"):
            sender.close(0.02)
        patient.result()
    with pytest.raises(nodefabric.FabricError, match="is closed"):
        sending.wait()
    assert not [thread for thread in threading.enumerate() if sender.address in thread.name]


def test_a_fork_during_open_does_not_keep_the_endpoint_alive(cluster):
    (node,) = cluster.start("a")
    code = """
        import threading, psutil
        opening = threading.Thread(target=nodefabric.sync.open, args=["forked"])
        opening.start()
        while not any(each.family.name == "AF_UNIX" for each in psutil.Process().net_connections("unix")):
            pass
        if not os.fork():
            say("forked")
            sys.stdin.read()
            os._exit(0)
        opening.join()
        hang()
    """
    os.kill(node.pid, signal.SIGSTOP)
    with Program(node, code) as parent:
        try:
            assert parent.says() == "forked"
        finally:
            os.kill(node.pid, signal.SIGCONT)
        until(lambda: node.endpoint("forked"))
        parent.kill()
        until(lambda: not node.endpoint("forked"))


async def test_failed_cancelled_and_closed_requests_end_a_wait_and_a_gather_as_futures_do(pair):
    sender, receiver = pair
    good, short, dropped = (
        receiver.irecv(tag=1),
        receiver.irecv_into(bytearray(1), tag=2),
        receiver.irecv(tag=3),
    )
    sends = [sender.isend(receiver.address, b"long", tag) for tag in (1, 2)]
    asyncio.get_running_loop().call_soon(dropped.cancel)
    task = asyncio.create_task(asyncio.sleep(0))
    assert not (await asyncio.wait([good, short, dropped, task, *sends]))[1]
    results = await asyncio.gather(good, good, short, dropped, return_exceptions=True)
    assert [type(each) for each in results[:3]] == [nodefabric.Message] * 2 + [nodefabric.Truncated]
    assert isinstance(results[3], asyncio.CancelledError) and dropped.cancelled()
    assert [await each for each in asyncio.as_completed(sends)] == [None, None]
    last = receiver.irecv()
    await asyncio.gather(asyncio.wait([last]), receiver.close())
    assert await asyncio.wait([last, good]) == ({last, good}, set()) and last.cancelled()
