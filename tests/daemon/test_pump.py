"""The pump with a real node and link, in states that a daemon passes through too briefly to be caught in."""

import asyncio
import socket

import pytest

from fabric_core.native.system import clock
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.wire.header import HEADER
from fabricd.pump import Pump, Source
from fabricd.rails.tcp_link import TcpLink


async def test_a_link_may_end_while_the_pump_reads_it_blindly():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        node = Node("a", 1, Settings())
        pump = Pump(node, 0)
        link = TcpLink(server.accept()[0], pump)
        node.peer("b").join(link, 2, 0)
        link.start()
        link.serve(True, False)
    assert pump.last_link is not None
    pump._holding = True
    pump._resume()
    pump.stop()
    assert link.failure == "closed by the peer"


@pytest.fixture
async def resting():
    """A node and its pump, which has no pass planned."""
    node = Node("a", 1, Settings())
    pump = Pump(node, 0)
    while pump._scheduled:
        await asyncio.sleep(0)
    yield node, pump
    pump.stop()


async def test_the_time_is_fresh_outside_a_pass(resting):
    node, _ = resting
    while (before := clock()) <= node.progress.time:
        pass
    assert node.progress.now() >= before


async def test_a_frame_queued_outside_a_pass_is_written(resting):
    node, pump = resting
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as peer:
            peer.setblocking(False)
            link = TcpLink(server.accept()[0], pump)
            node.peer("b").join(link, 2, 0)
            assert len(await asyncio.get_running_loop().sock_recv(peer, HEADER)) == HEADER
        link.fail("the test is over")


async def test_a_deadline_set_outside_a_pass_is_met(resting):
    node, pump = resting
    ticked = asyncio.Event()

    class Timer(Source):
        def tick(self, now):
            ticked.set()

    pump.call_at(Timer(), clock() + 1000)
    await ticked.wait()
    deadline = clock() + 1000
    node.progress.wake_by(deadline)
    while node.progress.due == deadline:
        await asyncio.sleep(0.001)
    assert node.progress.time >= deadline
