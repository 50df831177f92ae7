"""Ranks that other launchers start find each other, though no host has its node's name."""

import importlib.util
import subprocess
import sys

import pytest

from harness.ctl import ROOT, environment
from harness.daemons import until
from harness.mpi import Library
from harness.tools import need

pytestmark = [pytest.mark.netns, pytest.mark.slow]

HELLO = ROOT / "examples/hello.py"
PIPES = {"stdout": subprocess.PIPE, "text": True}

SLURM_CONF = """
ClusterName=test
SlurmctldHost={hostname}(198.18.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
NodeName=host[1-2] NodeAddr=198.18.0.[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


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


def test_srun_and_hydra_inside_an_allocation(start, nodes, tmp_path):
    slurm = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(hostname="host1", folder=tmp_path))
    subprocess.run(["mungekey", "--keyfile", tmp_path / "munge.key"], check=True)
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    start(1, "munged", "--foreground", "--force", f"--socket={tmp_path}/munge.sock", *files)
    until((tmp_path / "munge.sock").exists)
    start(1, "slurmctld", "-D", **slurm)
    for number in (1, 2):
        start(number, "slurmd", "-D", **slurm)
    until(lambda: start(1, "sinfo", "--noheader", "--format=%D %t", **slurm).communicate()[0] == "2 idle\n")
    # On a real cluster, every node has its socket at the same path.
    sockets = (
        f'[ "$SLURM_NODEID" = 0 ] && s={nodes[0].socket} || s={nodes[1].socket}; FABRIC_SOCKET=$s exec "$@"'
    )
    rank = ("sh", "-c", sockets, "-", sys.executable, HELLO)
    assert homes(start(2, "srun", "-N2", "-n4", *rank, **slurm)) == "aabb"
    # Hydra starts a proxy on each host with srun, so Slurm counts two tasks.
    need("micromamba")
    mpiexec = Library("mpich").prefix / "bin/mpiexec"
    for plugin in ("none", "pmi2"):
        hydra = start(2, "salloc", "-N2", "-n4", mpiexec, "-n", 4, *rank, **slurm, SLURM_MPI_TYPE=plugin)
        assert homes(hydra) == "aabb"


def test_rank_0_that_is_not_where_the_others_will_look_says_so(start):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "host1"}
    rank = start(2, "sh", "-c", '"$@" 2>&1', "-", sys.executable, HELLO, **env)
    assert "FABRIC_ROOT=b" in rank.communicate()[0]
