"""`exec`, `env`, and the PMI server in `run`."""

import json
import os
import re
import signal
import subprocess

import pytest

from fabricctl.launch import messages
from fabricctl.launch.barriers import Barriers
from fabricctl.launch.pmi import PmiServer, process_mapping
from harness.ctl import FABRICCTL, ROOT, environment, fabricctl, python
from harness.mpi import MODEST

pytestmark = pytest.mark.slow

RING = ROOT / "examples/ring.c"
HEARD = [f"rank {rank} of 4 heard from {(rank - 1) % 4}" for rank in range(4)]
# Ranks 0 and 3 trade a value across a barrier of the given group, in the words of MPICH's libpmi.
PMI_CLIENT = """
import os, socket, sys
rank = int(os.environ["PMI_RANK"])
server = socket.socket(fileno=int(os.environ["PMI_FD"])).makefile("rw")
def ask(request):
    print(request, file=server, flush=True)
    return server.readline().strip()
if rank in (0, 3):
    assert "pmi_subversion=2" in ask("cmd=init pmi_version=1 pmi_subversion=1")
    ask(f"cmd=put kvsname=job key=-BC-{rank} value=rank {rank}")
    assert ask(f"cmd=barrier_in group={sys.argv[1]}:1234").startswith("cmd=barrier_out tag=1234")
    print(rank, "got", ask(f"cmd=get kvsname=job key=-BC-{3 - rank}").partition("value=")[2])
    ask("cmd=finalize")
"""


def start(ranks):
    """The order to a host that has these of four ranks."""
    return messages.Start([], "job", 4, "a", [ranks], "", ("", 0), 0, [], False)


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


def test_run_releases_a_group_from_its_barrier_though_other_ranks_have_left():
    done = fabricctl("run", "-n", 4, "--nodes", 2, *python(PMI_CLIENT), "0,3")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["0 got rank 3", "3 got rank 0"]


def test_run_ends_a_job_whose_group_waits_for_a_rank_that_has_left():
    done = fabricctl("run", "-n", 4, "--nodes", 2, *python(PMI_CLIENT), "0,2,3")
    assert done.returncode == 1, done.stderr
    assert re.search("rank 2 on .* has exited, and other ranks wait for it", done.stderr)


def test_barriers_that_overlap_are_released_each_by_its_own_last_rank():
    replies, barriers = [], Barriers(4)

    def tell(entry):
        if release := barriers.enter(entry):
            for server in hosts:
                server.release(release)

    def after(rank, line):
        replies.clear()
        hosts[rank // 2].handle(rank, line)
        return replies

    hosts = [
        PmiServer(start(ranks), lambda *reply: replies.append(reply), tell) for ranks in ([0, 1], [2, 3])
    ]
    after(0, "cmd=put key=card value=of rank 0")
    for rank, group in (0, "0,2:7"), (0, "0,2:7"), (0, "NODE:7"), (2, "0,2:8"), (3, "WORLD:7"):
        assert not after(rank, f"cmd=barrier_in group={group}")
    for _ in range(2):
        assert after(2, "cmd=barrier_in group=2,0:7") == [(n, "cmd=barrier_out tag=7 rc=0") for n in (0, 2)]
    assert not after(2, "cmd=barrier_in group=0,2:7")
    assert [rank for rank, _ in after(1, "cmd=barrier_in group=NODE:7")] == [0, 1]
    assert after(3, "cmd=get key=card") == [(3, "cmd=get_result rc=0 value=of rank 0")]


@pytest.mark.parametrize("group", ["1,2:0", "0,4:0", "0,:0", "", "ALL", "0:x"])
def test_barrier_over_no_group_of_its_rank_is_refused(group):
    events = []
    PmiServer(start([0, 1]), pytest.fail, events.append).handle(0, f"cmd=barrier_in group={group}")
    assert [type(event) for event in events] == [messages.Refused]


def test_process_mapping_follows_the_ranks():
    assert process_mapping([[0, 1], [2, 3], [4]]) == "(vector,(0,2,2),(2,1,1))"
    assert process_mapping([[0, 2], [1]]) == "(vector,(0,2,1),(0,1,1))"
