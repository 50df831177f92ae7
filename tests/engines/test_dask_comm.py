"""What Dask requires of a comm, through its own `listen` and `connect`."""

import asyncio
import contextlib
import errno
import gc
import os
import subprocess
import sys

import dask
import numpy
import pytest
from distributed.comm import CommClosedError, connect, listen, resolve_address
from distributed.comm.registry import get_backend
from distributed.protocol import to_serialize

from harness.daemons import eventually
from nodefabric.dask._frames import ALIGNMENT, LARGE, pack, unpack
from nodefabric.dask._shared import shared_endpoint
from nodefabric.dask._stream import READ_AHEAD

LISTENER = """
import asyncio, numpy
from distributed.comm import listen
from distributed.protocol import to_serialize

async def serve(comm):
    await comm.read()
    await comm.write(to_serialize(numpy.arange(1 << 21)))
    await comm.close()
    served.set()

async def main():
    async with listen("fabric://", serve) as listener:
        print(listener.contact_address, flush=True)
        await served.wait()

served = asyncio.Event()
asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def home(shared_nodes):
    """A listener's half of a handshake runs outside any `on`, and must not look for the machine's daemon."""
    with on(shared_nodes[1]):
        yield


@contextlib.contextmanager
def on(node):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FABRIC_SOCKET", node.socket)
        yield


@contextlib.asynccontextmanager
async def listening(node, address="fabric://"):
    accepted = asyncio.Queue()
    with on(node):
        listener = await listen(address, accepted.put)
    try:
        yield listener.contact_address, accepted
    finally:
        listener.stop()


async def dial(node, address, **options):
    with on(node):
        return await connect(address, **options)


async def comms_between(near, far):
    async with listening(far) as (address, accepted):
        return await dial(near, address), await accepted.get()


@pytest.fixture(params=["across nodes", "in one process"])
async def comms(request, shared_nodes):
    a, b = shared_nodes
    pair = await comms_between(a, b if request.param == "across nodes" else a)
    yield pair
    for comm in pair:
        comm.abort()


@pytest.fixture
def far_process(shared_nodes):
    env = os.environ | {"FABRIC_SOCKET": shared_nodes[1].socket}
    with subprocess.Popen(
        [sys.executable, "-c", LISTENER], stdout=subprocess.PIPE, text=True, env=env
    ) as far:
        try:
            yield far, far.stdout.readline().strip()
        finally:
            far.kill()


def leftovers(node):
    with on(node):
        core = shared_endpoint().core
    requests = [each for each in core.pending() if each.label != "watch for new Dask comms"]
    return requests + core.unexpected()


@pytest.mark.parametrize("sizes", [[], [0], [0, 0, 5, 0], [LARGE - 1, LARGE, 0, 3, 4 * LARGE, 1]])
def test_frames_come_back_whole_writable_and_aligned(sizes):
    sent = [os.urandom(size) for size in sizes]
    head, bodies = pack(sent)
    frames, rooms = unpack(memoryview(bytearray(head)))
    for room, body in zip(rooms, bodies, strict=True):
        room[:] = body
    assert [bytes(frame) for frame in frames] == sent
    assert not any(frame.readonly for frame in frames)
    assert all(numpy.frombuffer(frame, "u1").ctypes.data % ALIGNMENT == 0 for frame in frames if len(frame))


async def test_messages_of_many_frames_arrive_in_order_and_writable(comms):
    near, far = comms
    arrays = [numpy.arange(count) for count in (0, 3, 1 << 20, 0, 5000, 1 << 14)]
    arrays.append(numpy.arange(1 << 16).reshape(256, 256).T)
    arrays.append(numpy.arange(1 << 16)[::2])
    for number in range(3):  # with nobody reading yet
        await near.write({"n": number, "arrays": list(map(to_serialize, arrays)), "none": to_serialize(b"")})
        await near.write(number)
    for number in range(3):
        message = await far.read()
        assert (message["n"], message["none"], await far.read()) == (number, b"", number)
        for got, sent in zip(message["arrays"], arrays, strict=True):
            assert numpy.array_equal(got, sent) and got.flags.writeable


async def test_shards_of_an_array_are_joined_without_a_copy(shared_nodes):
    with dask.config.set({"distributed.comm.shard": "100kB"}):
        near, far = await comms_between(*shared_nodes)
    array = numpy.arange(100_001)
    await near.write(to_serialize(array))
    frames = await far._stream.read()
    shards = frames[-9:]
    assert len({id(shard.obj) for shard in shards}) == 1 and shards[0].obj.nbytes == array.nbytes
    await near.write(to_serialize(array))
    assert numpy.array_equal(await far.read(), array)


async def test_what_was_written_before_a_close_is_read_before_the_error(comms):
    near, far = comms
    await near.write(to_serialize(numpy.ones(1 << 20)))
    await near.close()
    assert (await far.read()).sum() == 1 << 20
    for comm in comms:
        with pytest.raises(CommClosedError):
            await comm.read()
        with pytest.raises(CommClosedError):
            await comm.write("late")
        assert comm.closed()


async def test_abort_ends_a_read_at_each_end(comms):
    reads = [asyncio.create_task(comm.read()) for comm in comms]
    await asyncio.sleep(0)
    comms[0].abort()
    for read in reads:
        with pytest.raises(CommClosedError):
            await read


async def test_a_cancelled_read_closes_the_comm(comms):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(comms[0].read(), 0.01)
    assert comms[0].closed()
    await eventually(comms[1].closed)


async def test_a_forgotten_comm_closes(shared_nodes):
    near, far = await comms_between(*shared_nodes)
    del near
    gc.collect()
    await eventually(far.closed)


async def test_unread_messages_wait_at_their_sender(comms):
    near, far = comms
    block = numpy.zeros(READ_AHEAD // 4, "u1")
    for number in range(10):
        await near.write([number, to_serialize(block)])
    await eventually(lambda: far._stream._paused)
    assert len(far._stream._inbox) == 4
    assert [(await far.read())[0] for _ in range(10)] == list(range(10))


async def test_many_comms_share_one_endpoint_and_leave_nothing_in_it(two_nodes):
    a, b = two_nodes
    async with listening(b) as (address, accepted), listening(b):
        nears = [await dial(a, address) for _ in range(50)]
        fars = [await accepted.get() for _ in nears]
        assert [len(node.status()["endpoints"]) for node in two_nodes] == [1, 1]
    for number, near in enumerate(nears):
        await near.write(number)
    assert [await far.read() for far in fars] == list(range(50))
    for near, far in zip(nears, fars, strict=True):
        await near.write(to_serialize(numpy.zeros(1 << 16)))  # never read
        far.abort()
    await eventually(lambda: not leftovers(a) and not leftovers(b))
    assert all(near.closed() for near in nears)


async def test_several_event_loops_share_the_endpoint(shared_nodes):
    async def echo(comm):
        with contextlib.suppress(CommClosedError):
            while True:
                await comm.write(await comm.read())

    async def talk(address):
        comm = await connect(address)
        for number in range(50):
            await comm.write(number)
            assert await comm.read() == number
        await comm.close()

    with on(shared_nodes[0]):
        async with listen("fabric://", echo) as listener:
            talks = [asyncio.to_thread(asyncio.run, talk(listener.contact_address)) for _ in range(3)]
            await asyncio.gather(*talks)


@pytest.mark.slow
async def test_a_large_message_outlives_a_sender_that_closed_and_left(shared_nodes, far_process):
    far, address = far_process
    comm = await dial(shared_nodes[0], address)
    await comm.write("go")
    await eventually(lambda: far.poll() == 0)
    assert numpy.array_equal(await comm.read(), numpy.arange(1 << 21))


@pytest.mark.slow
async def test_a_killed_peer_ends_a_read_and_closes_an_idle_comm(shared_nodes, far_process):
    far, address = far_process
    busy, idle = [await dial(shared_nodes[0], address) for _ in range(2)]
    read = asyncio.create_task(busy.read())
    far.kill()
    with pytest.raises(CommClosedError, match="b/dask-"):
        await read
    await eventually(idle.closed)
    with pytest.raises(CommClosedError):
        await idle.write("anyone?")


async def test_a_dead_daemon_closes_comms_and_a_new_one_is_used(cluster):
    (node,) = cluster.start("a")
    near, _ = await comms_between(node, node)
    node.kill()
    with pytest.raises(CommClosedError, match="daemon"):
        await near.read()
    with pytest.raises(OSError, match="no daemon answers"):
        await dial(node, "fabric://a:8786")
    node.start()
    near, far = await comms_between(node, node)
    await near.write("again")
    assert await far.read() == "again"


async def test_a_chosen_port_is_exclusive_and_free_again_after_stop(shared_nodes):
    a, b = shared_nodes
    for _ in range(2):
        call = asyncio.create_task(dial(a, "fabric://b:8786"))  # before anything listens
        await asyncio.sleep(0)
        async with listening(b, "fabric://:8786") as (address, accepted):
            assert address == "fabric://b:8786"
            near, far = await call, await accepted.get()
            with on(b), pytest.raises(OSError, match="fabric://b:8786 is already in use") as caught:
                await listen("fabric://0.0.0.0:8786", print)
            assert caught.value.errno == errno.EADDRINUSE
        await near.write("still here")
        assert await far.read() == "still here"


async def test_a_stopped_listener_refuses(shared_nodes):
    async with listening(shared_nodes[1]) as (address, _):
        pass
    with pytest.raises(OSError, match="Timed out trying to connect"):
        await dial(shared_nodes[0], address, timeout=0.2)
    with on(shared_nodes[0]), pytest.raises(CommClosedError, match="nothing listens there"):
        await get_backend("fabric").get_connector().connect(address.removeprefix("fabric://"))


async def test_calls_that_are_given_up_leave_nothing_behind(two_nodes):
    a, b = two_nodes
    with pytest.raises(OSError, match="Timed out trying to connect"):
        await dial(a, "fabric://b:1234", timeout=0.05)
    async with listening(b) as (address, _):
        with on(a):
            connector = get_backend("fabric").get_connector()
            (await connector.connect(address.removeprefix("fabric://"))).abort()
            call = asyncio.create_task(connector.connect(address.removeprefix("fabric://")))
            await asyncio.sleep(0)  # its greeting is on the way
            call.cancel()
        await eventually(lambda: not leftovers(a) and not leftovers(b))


def test_a_host_stands_for_its_node(shared_nodes):
    with on(shared_nodes[0]):
        assert resolve_address("fabric://localhost:8786") == "fabric://a:8786"
        assert resolve_address("fabric://B.example:8786") == "fabric://b:8786"


@pytest.mark.parametrize("address", ["b", "b:x", "b/sink", "b:-1"])
async def test_a_bad_address_is_explained(address):
    with pytest.raises(ValueError, match=r"NODE:PORT|has no port"):
        await connect(f"fabric://{address}")


async def test_required_encryption_is_refused():
    with pytest.raises(RuntimeError, match="requires encryption"):
        await connect("fabric://a:8786", require_encryption=True)
    with pytest.raises(RuntimeError, match="requires encryption"):
        listen("fabric://", print, require_encryption=True)
