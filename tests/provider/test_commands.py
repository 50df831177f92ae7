"""`exec`, `env`, and the PMI server in `run`."""

import json
import os
import signal
import subprocess

import pytest

from fabricctl.launch.pmi import process_mapping
from harness.ctl import FABRICCTL, ROOT, environment, fabricctl, python
from harness.mpi import MODEST

pytestmark = pytest.mark.slow

RING = ROOT / "examples/ring.c"
HEARD = [f"rank {rank} of 4 heard from {(rank - 1) % 4}" for rank in range(4)]


@pytest.fixture
def no_daemon(folder):
    return MODEST | {"FABRIC_SOCKET": f"{folder}/none.sock", "TMPDIR": str(folder)}


def test_run_starts_mpich_and_its_nodes_talk_through_the_daemons(mpich):
    script = f'{mpich.build("messages.c")} sizes=1000000 && [ $PMI_RANK != 3 ] || "$@" status --json'
    done = fabricctl("run", "-n", 4, "--nodes", 2, "sh", "-c", script, "-", *FABRICCTL)
    assert done.returncode == 0 and "sizes passed on 4 ranks\n" in done.stdout, done.stderr
    (peer,) = json.loads(done.stdout.replace("sizes passed on 4 ranks", ""))["peers"]
    assert peer["links"][0]["tx_bytes"] > 2_000_000


def test_exec_gives_any_launcher_a_private_daemon_and_removes_it(mpi, no_daemon, folder):
    done = fabricctl("exec", *mpi.mpiexec(2, 2), "-n", 4, mpi.build(RING), env=no_daemon)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, HEARD), done.stderr
    assert not list(folder.glob("fabric-*"))


def test_env_is_all_that_a_shell_needs(mpi, shared_nodes):
    script = f'eval "$({" ".join(FABRICCTL)} env --socket {shared_nodes[0].socket})"; exec "$@"'
    command = ["sh", "-c", script, "-", *mpi.mpiexec(1), "-n", "1", "sh", "-c", "echo $FI_PROVIDER; fi_info"]
    said = subprocess.check_output(command, env=environment(**MODEST), text=True)
    assert said.startswith("nodefabric\nprovider: nodefabric\n") and said.count("provider:") == 1


@pytest.mark.parametrize("private", [False, True])
def test_exec_passes_on_input_signals_and_the_status(shared_nodes, no_daemon, private):
    env = no_daemon if private else {"FABRIC_SOCKET": shared_nodes[0].socket}
    source = (
        "import nodefabric.sync, signal; nodefabric.sync.open(); print(input(), flush=True); signal.pause()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*FABRICCTL, "exec", *python(source)], env=environment(**env), **pipes) as process:
        print("typed", file=process.stdin)
        assert process.stdout.readline() == "typed\n"
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(60) in (128 + signal.SIGTERM, -signal.SIGTERM)
    assert fabricctl("exec", "no-such-program", env=env).returncode == 127


@pytest.mark.parametrize(
    ("case", "status", "reason"),
    [
        ("aborting=42", 42, "rank 1 on a aborted the job with code 42"),
        ("leaving=0", 1, "rank 1 on a exited without calling MPI_Finalize"),
        ("spawning=1", 1, "cannot spawn processes. Start the job with `fabricctl exec mpiexec`"),
    ],
)
def test_run_ends_a_job_that_mpi_cannot_finish(mpich, shared_nodes, case, status, reason):
    done = fabricctl("run", "--socket", shared_nodes[0].socket, "-n", 2, mpich.build("mistakes.c"), case)
    assert done.returncode == status and reason in done.stderr, done.stderr


def test_run_ends_a_job_whose_rank_never_comes_to_mpi_init(mpich, shared_nodes):
    script = f"[ $PMI_RANK = 1 ] || exec {mpich.build(RING)}"
    done = fabricctl("run", "--socket", shared_nodes[0].socket, "-n", 2, "sh", "-c", script)
    assert done.returncode == 1 and "rank 1 on a has exited, and other ranks wait for it" in done.stderr


def test_process_mapping_follows_the_ranks():
    assert process_mapping([[0, 1], [2, 3], [4]]) == "(vector,(0,2,2),(2,1,1))"
    assert process_mapping([[0, 2], [1]]) == "(vector,(0,2,1),(0,1,1))"
