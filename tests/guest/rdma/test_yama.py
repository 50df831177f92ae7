"""With Yama's ptrace_scope at 1, a job's ranks can read each other's memory, and other processes cannot.

These need no RDMA, only the guest's kernel.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.ctl import FABRICCTL
from harness.mpi import Library

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
# Opening a process's memory takes the same permission as `process_vm_readv`.
RANK = """
import os, sys, nodefabric.sync
with nodefabric.sync.join() as ep:
    ep.send(1 - ep.rank, b"%d" % os.getpid())
    other = int(bytes(ep.recv().data))
    try:
        os.close(os.open(f"/proc/{other}/mem", os.O_RDONLY))
        os.write(1, b"%d readable\\n" % other)
    except PermissionError:
        os.write(1, b"%d closed\\n" % other)
    open(sys.argv[1]).close()  # until the test has opened this pipe
"""
EACH = 'for rank in 0 1; do {} "$@" & done; wait'
BY_HAND = EACH.format("FABRIC_JOB=job FABRIC_ROOT=a FABRIC_SIZE=2 FABRIC_RANK=$rank")
BY_SLURM = EACH.format("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_NTASKS=2 SLURM_PROCID=$rank")
WRAPPER = ["sh", "-c", '"$@"; exit $?', "sh"]
LAUNCHERS = {
    "fabricctl": lambda: [*FABRICCTL, "run", "-n", "2", *WRAPPER],
    "a shell": lambda: ["sh", "-c", BY_HAND, "sh"],
    "mpich": lambda: [Library("mpich").prefix / "bin/mpiexec", "-n", "2"],
    "openmpi": lambda: [
        Library("openmpi").prefix / "bin/mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        "2",
    ],
    "a stand-in for slurmstepd": lambda: [
        "bash",
        "-c",
        'exec -a "slurmstepd: [7.0]" sh -c "$@"',
        "-",
        BY_SLURM,
        "sh",
    ],
}
USUAL = "fabricctl", "a shell"


@pytest.fixture(autouse=True)
def restricted():
    before = SCOPE.read_text()
    SCOPE.write_text("1")
    yield
    SCOPE.write_text(before)


@pytest.mark.parametrize(
    "launcher", [pytest.param(name, marks=() if name in USUAL else pytest.mark.long) for name in LAUNCHERS]
)
def test_only_a_launcher_opens_its_ranks_and_only_to_each_other(cluster, tmp_path, launcher):
    (daemon,) = cluster.start("a")
    os.mkfifo(gate := tmp_path / "gate")
    command = [*UNPRIVILEGED, *LAUNCHERS[launcher](), sys.executable, "-c", RANK, gate]
    env = os.environ | {"FABRIC_SOCKET": str(daemon.socket)}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as job:
        found = dict(job.stdout.readline().split()[-2:] for _ in range(2))
        outsiders = [
            subprocess.run([*UNPRIVILEGED, "head", "-c0", f"/proc/{pid}/mem"], capture_output=True, text=True)
            for pid in found
        ]
        with gate.open("w"):
            assert job.wait() == 0
    assert list(found.values()) == ["closed" if launcher == "a shell" else "readable"] * 2
    assert all("Permission denied" in outsider.stderr for outsider in outsiders)
