"""The thread that watches lent sockets, beside a busy pump and when its round fails."""

import asyncio
import os
import socket
import statistics
import sys

import pytest

from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabricd.main import share_the_gil
from fabricd.pump import Pump, Source
from fabricd.rails import lent_socket
from fabricd.rails.lent_socket import LentSocket, Watcher
from harness.daemons import PATIENCE


class Flood(Source):
    def poll(self):
        return True


@pytest.fixture
def watcher():
    made = Watcher()
    yield made
    made.stop()


@pytest.fixture
async def busy_pump(watcher):
    """On another core than the watcher's thread, which so cannot preempt it."""
    cores, interval = os.sched_getaffinity(0), sys.getswitchinterval()
    watcher._thread.submit(os.sched_setaffinity, 0, {max(cores)})
    os.sched_setaffinity(0, {min(cores)})
    share_the_gil()
    pump, flood = Pump(Node("a", 1, Settings()), 1000), Flood()
    pump.activate(flood)
    yield
    flood.poll = lambda: False
    pump.stop()
    sys.setswitchinterval(interval)
    os.sched_setaffinity(0, cores)


async def turns_until_closed(watcher):
    lent, turns = LentSocket(socket.socket(), None), 0
    watcher.sockets[lent] = None
    watcher.close(lent, lambda: None)
    while watcher.sockets:
        await asyncio.sleep(0)
        turns += 1
    return turns


async def test_a_pump_that_never_rests_does_not_starve_the_watcher(watcher, busy_pump):
    async with asyncio.timeout(PATIENCE):
        turns = [await turns_until_closed(watcher) for _ in range(9)]
    assert statistics.median(turns) < 40, turns


async def test_a_round_that_fails_ends_the_daemon_before_a_descriptor_is_closed_twice(watcher, monkeypatch):
    def close_and_fail(fds, *_):
        os.close(*fds)
        raise MemoryError

    monkeypatch.setattr(lent_socket, "inspect_sockets", close_and_fail)
    monkeypatch.setattr(lent_socket, "die", (deaths := []).append)
    watcher.close(LentSocket(socket.socket(), None), lambda: None)
    await watcher.catch_up(PATIENCE)
    assert [type(cause) for cause in deaths] == [MemoryError]
