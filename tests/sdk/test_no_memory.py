"""Whichever of Python's allocations fail within a receive, its message is returned or stays queued."""

import asyncio
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from harness.daemons import PATIENCE

pytest.importorskip("_testcapi")
CALLS = ["recv", "recv_into", "recv_object"]


def check(*arguments):
    """It has 600 trials, which took 22 s with eight such programs to a core."""
    command = [sys.executable, "-X", "faulthandler", Path(__file__).with_name("starved.py"), *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=4 * PATIENCE).returncode


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CALLS, "irecv", "irecv_into"])
def test_a_blocking_receive_loses_no_message(shared_nodes, name):
    a, b = shared_nodes
    assert check("blocking", name, a.socket, b.socket) == 0


@pytest.mark.slow
@pytest.mark.parametrize("far", [1, 0], ids=["two nodes", "one node"])
@pytest.mark.parametrize("name", CALLS)
def test_an_awaited_receive_loses_no_message(shared_nodes, name, far):
    assert check("awaited", name, shared_nodes[0].socket, shared_nodes[far].socket) == 0


async def test_the_loop_gets_the_doorbell_though_it_had_no_memory_for_it_at_first(pair):
    sender, receiver = pair
    loop = asyncio.get_running_loop()
    failing_once = {"side_effect": [MemoryError, mock.DEFAULT], "wraps": loop.add_reader}
    with mock.patch.object(loop, "add_reader", **failing_once) as add_reader:
        with pytest.raises(MemoryError):
            await receiver.recv()
        receiving = asyncio.ensure_future(receiver.recv())
        await asyncio.sleep(0)
    assert add_reader.call_count == 2
    await sender.send(receiver.address, b"wake")
    assert (await receiving).data == b"wake"


def test_a_task_is_woken_though_an_allocation_fails_in_its_waker():
    assert check("waking") == 0
