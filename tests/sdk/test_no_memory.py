"""Whichever of Python's allocations fail within a receive, its message is returned or stays queued."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.daemons import PATIENCE

pytest.importorskip("_testcapi")
CALLS = ["recv", "recv_into", "recv_object"]


def check(*arguments):
    command = [sys.executable, "-X", "faulthandler", Path(__file__).with_name("starved.py"), *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=PATIENCE).returncode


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


def test_a_task_is_woken_though_an_allocation_fails_in_its_waker():
    assert check("waking") == 0
