"""Ranks that other launchers start find each other, though no host has its node's name."""

import importlib.util
import subprocess
import sys

import pytest

from harness.ctl import ROOT, environment

pytestmark = [pytest.mark.netns, pytest.mark.slow]

HELLO = ROOT / "examples/hello.py"
PIPES = {"stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def nodes(testbed, tmp_path):
    """Nodes a and b, as host1 and host2. They also share a network that the fabric does not use."""
    daemons = testbed.start("a", "b")
    testbed.add_rail("a", "b")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n198.18.0.1 host1\n198.18.0.2 host2\n")
    for name in "ab":
        testbed.host(name).mount(tmp_path / "hosts", "/etc/hosts")
    return daemons


@pytest.fixture
def start(testbed, nodes):
    """Starts a command on host1 or host2, and ends it with the test."""
    started = []

    def start(number, *command, **env):
        name = "ab"[number - 1]
        rename = ("unshare", "--uts", "sh", "-c", f'hostname host{number}; exec "$@"', "-")
        env = environment(FABRIC_SOCKET=str(nodes[number - 1].socket), **env)
        command = [*testbed.host(name).prefix, *rename, *map(str, command)]
        started.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, **PIPES))
        return started[-1]

    yield start
    for process in reversed(started):
        with process:
            process.terminate()


def homes(*processes):
    """The node of each rank, by what the next rank heard."""
    lines = [line for process in processes for line in process.communicate(timeout=90)[0].splitlines()]
    assert [process.returncode for process in processes] == [0] * len(processes)
    heard = {int(line.split()[4]): line.split()[-1].partition("/")[0] for line in lines}
    return "".join(heard[rank] for rank in sorted(heard))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_torchrun_with_a_master_address_off_the_fabric(start):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2")
    agents = [
        start(number, *torchrun, f"--node-rank={number - 1}", "--master-addr=198.18.1.1", HELLO)
        for number in (1, 2)
    ]
    assert homes(*agents) == "aabb"


def test_mpirun_on_one_host(start):
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 3)
    assert homes(start(2, *mpirun, sys.executable, HELLO)) == "bbb"


def test_mpirun_on_two_hosts(start, testbed, nodes, tmp_path):
    agent = tmp_path / "agent"
    enter = " ".join(testbed.host("b").prefix)
    agent.write_text(
        f"#!/bin/sh\nshift\nexport FABRIC_SOCKET={nodes[1].socket}\n"
        f'exec {enter} unshare --uts sh -c "hostname host2; $*"\n'
    )
    agent.chmod(0o755)
    mpirun = ("mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent)
    assert homes(start(1, *mpirun, "--host", "host1:1,host2:2", sys.executable, HELLO)) == "abb"


def test_rank_0_that_is_not_where_the_others_will_look_says_so(start):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "host1"}
    rank = start(2, "sh", "-c", '"$@" 2>&1', "-", sys.executable, HELLO, **env)
    assert "FABRIC_ROOT=b" in rank.communicate()[0]
