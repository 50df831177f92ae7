"""The pump with a real node and link, in states that a daemon passes through too briefly to be caught in."""

import asyncio
import os
import socket
import time
from pathlib import Path

import pytest

from fabric_core.native.system import clock
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.wire.header import HEADER
from fabricd.pump import Pump, Source
from fabricd.rails.tcp_link import TcpLink
from harness.daemons import PATIENCE, eventually


async def test_a_link_may_end_while_the_pump_reads_it_blindly():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as peer,
    ):
        node = Node("a", 1, Settings())
        pump = Pump(node, 0)
        link = TcpLink(server.accept()[0], pump)
        node.peer("b").join(link, 2, 0)
        link.start()
        peer.sendall(bytes(1))
        while pump.last_link is None:
            link.serve(True, False)
    pump.holding = True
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


async def test_an_alarm_that_rings_in_the_middle_of_an_idle_pass_is_not_lost(resting):
    _, pump = resting
    deadline, ticked = clock() + 50_000, asyncio.Event()

    class Preempted(Source):
        def poll(self):
            time.sleep(max(deadline + 1000 - clock(), 0) / 1e6)
            return False

        def tick(self, now):
            ticked.set()

    pump.call_at(source := Preempted(), deadline)
    while pump._scheduled:
        await asyncio.sleep(0)
    pump.activate(source)
    await asyncio.wait_for(ticked.wait(), PATIENCE)


class Talker(Source):
    """A link that notes, at each read, whether epoll watches it."""

    def __init__(self, pump):
        super().__init__()
        self.pump = pump
        self.ours, self.theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.received = b""
        self.watched = []
        self.on_unwatched = lambda: None
        pump.watch(self.ours.fileno(), self)

    def ready(self, readable, writable):
        self.try_read()

    def try_read(self):
        self.watched.append(self.is_watched())
        if not self.watched[-1]:
            self.on_unwatched()
        try:
            self.received += self.ours.recv(1)
        except BlockingIOError:
            return False
        self.pump.heard(self.ours.fileno(), self)
        return True

    def is_watched(self):
        lines = Path(f"/proc/self/fdinfo/{self.pump._poller.fd}").read_text().splitlines()
        return ["tfd:", str(self.ours.fileno())] in [line.split()[:2] for line in lines]

    async def talk_until_unwatched(self):
        sent = b""
        while all(self.watched):
            sent += b"ab"
            self.theirs.send(b"ab")
            self.pump.holding = True
            self.pump._resume()
        await eventually(lambda: self.received == sent)


async def test_a_link_that_has_left_epoll_is_still_read_and_wakes_the_pump_later(resting):
    talker = Talker(resting[1])
    await talker.talk_until_unwatched()
    assert talker.is_watched()
    talker.theirs.send(b"!")
    await eventually(lambda: talker.received.endswith(b"!"))


async def test_another_link_is_heard_while_the_last_one_has_left_epoll(resting):
    talker, other = Talker(resting[1]), Talker(resting[1])
    talker.on_unwatched = lambda: other.theirs.send(b"!")
    await talker.talk_until_unwatched()
    await eventually(lambda: other.received)
    assert talker.is_watched() and all(other.watched)


class OtherSessionClient(Source):
    """A client of another session on the pump's core. It counts the pump's looks at its ring."""

    def __init__(self, awake):
        super().__init__()
        self.awake, self.polls, self.rested_after = awake, 0, None

    def needs_core(self, core):
        return self.awake

    def poll(self):
        self.polls += 1
        return self.polls == 1

    def rest(self):
        self.rested_after = self.polls
        return True


def polls_before_resting(core, awake):
    pump = Pump(Node("a", 1, Settings()), 1000)
    try:
        pump.activate(client := OtherSessionClient(awake))
        pump.note_core(client, core + 1)
        pump._resume()
        return client.rested_after
    finally:
        pump.stop()


@pytest.mark.parametrize("awake", [True, False])
async def test_the_pump_spins_only_while_the_client_on_its_core_sleeps(awake):
    """A pump that spins never rests after one poll. Nor does one that is preempted for its whole turn."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert any(polls_before_resting(min(cores), awake) == 1 for _ in range(10)) == awake
    finally:
        os.sched_setaffinity(0, cores)
