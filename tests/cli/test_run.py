"""`fabricctl run` on this machine."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from harness.ctl import FABRICCTL, ROOT, environment, fabricctl, is_gone, python
from harness.daemons import until

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cluster):
    """Runs a job on a daemon that is already there."""
    (node,) = cluster.start("a")
    return lambda *arguments, **options: fabricctl("run", "--socket", node.socket, *arguments, **options)


@pytest.fixture
def scratch(tmp_path_factory):
    """A TMPDIR short enough for sockets."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def launch(scratch):
    """Starts a job on private daemons, and returns once each of its two ranks has printed a line."""
    launchers = []

    def start(script, *options):
        env = environment(TMPDIR=str(scratch))
        command = [*FABRICCTL, "run", "-n", "2", "--nodes", "1", *options, "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        launchers.append(launcher := subprocess.Popen(command, env=env, text=True, **pipes))
        assert [launcher.stdout.readline() for _ in range(2)] == ["up\n"] * 2
        return launcher, psutil.Process(launcher.pid).children(recursive=True)

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


def test_ranks_on_two_private_nodes_find_each_other(scratch):
    done = fabricctl(
        "run", "-n", 3, "--nodes", 2, "python", ROOT / "examples/hello.py", env={"TMPDIR": str(scratch)}
    )
    assert done.returncode == 0, done.stderr
    heard = [line.rpartition("/")[0] for line in sorted(done.stdout.splitlines())]
    assert heard == [
        "rank 0 heard rank 2 say: hello from node1",
        "rank 1 heard rank 0 say: hello from node0",
        "rank 2 heard rank 1 say: hello from node0",
    ]
    assert not list(scratch.iterdir())


def test_job_without_a_daemon_gets_a_private_one(tmp_path):
    env = {"FABRIC_SOCKET": str(tmp_path / "none.sock")}
    done = fabricctl("run", "-np", 2, "python", ROOT / "examples/hello.py", env=env)
    assert (done.returncode, done.stdout.count("hello from node0/")) == (0, 2)
    assert "private" in done.stderr


def test_config_sets_up_the_private_daemons(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text(
        'node = "x"\neager_limit = 0\n[[rail]]\nlinks = 2\ninterface = "eth9"\n[[rail]]\nkind = "udp"\n'
    )
    done = fabricctl("run", "-n", 1, "--nodes", 2, "--config", config, *FABRICCTL, "status", "--json")
    assert done.returncode == 0, done.stderr
    (peer,) = json.loads(done.stdout)["peers"]
    assert [(link["kind"], link["state"]) for link in peer["links"]] == [("tcp", "up")] * 2 + [("udp", "up")]


def test_two_jobs_share_a_daemon_without_meeting(cluster):
    (node,) = cluster.start("a")
    # Rank 0 of each job holds its name until the test lets it go.
    source = "import sys, nodefabric.sync as s\nwith s.join() as ep: print(ep.addresses); sys.stdin.read()"
    command = [*FABRICCTL, "run", "-n", "2", *python(source)]
    env = environment(FABRIC_SOCKET=str(node.socket))
    jobs = [
        subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)
    ]
    tables = [job.stdout.readline() for job in jobs]
    assert all(table.startswith(b"['a/") for table in tables)
    assert tables[0] != tables[1]
    for job in jobs:
        job.communicate()
    assert [job.returncode for job in jobs] == [0, 0]


def test_output_comes_in_whole_lines(run):
    source = """
import os
digit = os.environ["FABRIC_RANK"].encode()
for _ in range(20):
    for piece in (digit * 70000, digit * 9, b"\\n"):
        os.write(1, piece)
os.write(2, b"no newline \\xff")
"""
    done = run("-n", 3, "--tag-output", *python(source), text=False, input=b"")
    expected = [b"[%d] " % rank + b"%d" % rank * 70009 for rank in range(3) for _ in range(20)]
    assert sorted(done.stdout.splitlines()) == expected
    assert sorted(done.stderr.splitlines()) == [b"[%d] no newline \xff" % rank for rank in range(3)]


def test_input_goes_to_rank_0_alone(run):
    done = run("-n", 2, "--tag-output", "wc", "-c", input="x" * 1_000_000)
    assert sorted(done.stdout.splitlines()) == ["[0] 1000000", "[1] 0"]


def test_one_rank_passes_binary_data_untouched(run):
    data = os.urandom(300_000)
    assert run("-n", 1, "cat", input=data, text=False).stdout == data


def test_variables_and_the_shim_reach_the_ranks(run):
    source = "import os, mpi4py.MPI as m; print(os.environ['A'], os.environ['B'], m.COMM_WORLD.size)"
    done = run("-n", 2, "-x", "A=1=$x", "-x", "B", "--mpi4py", *python(source), env={"B": "two"})
    assert done.stdout == "1=$x two 2\n" * 2


def test_ranks_get_the_variables_that_torch_reads():
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT"
    done = fabricctl("run", "-n", 3, "--nodes", 2, "sh", "-c", script, env={"MASTER_PORT": "outer"})
    places, ports = zip(*(line.rsplit(" ", 1) for line in sorted(done.stdout.splitlines())), strict=True)
    assert places == ("0 3 0 2 0 127.0.0.1", "1 3 1 2 0 127.0.0.1", "2 3 0 1 1 127.0.0.1")
    assert len(set(ports)) == 1 and int(ports[0]) > 1023


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("exit 7", 7, "exited with status 7"), ("kill -SEGV $$", 139, "was killed by SIGSEGV")],
)
def test_first_failing_rank_ends_the_job_and_is_named(run, ending, status, words):
    done = run("-n", 3, "sh", "-c", f'[ "$FABRIC_RANK" = 1 ] && {{ echo last words; {ending}; }}; sleep 600')
    assert (done.returncode, done.stdout) == (status, "last words\n")
    assert done.stderr == f"fabricctl: rank 1 on a {words}\n"


def test_rank_that_dies_of_a_lost_peer_is_not_blamed(run):
    source = """
import os, select, sys, nodefabric.sync
with nodefabric.sync.join() as ep:
    if ep.rank == 0:
        ep.send(1, str(os.getpid()).encode())
        ep.recv(source=1)
    victim = os.pidfd_open(int(bytes(ep.recv().data)))
select.select([victim], [], [])
sys.exit(9)
"""
    done = run("-n", 2, *python(source))
    assert done.returncode == 9
    assert done.stderr.endswith("rank 1 on a exited with status 9\n")


def test_missing_program_is_one_line(run):
    done = run("-n", 4, "no-such-program")
    assert done.returncode == 127
    assert done.stderr == "fabricctl: cannot start no-such-program: No such file or directory\n"


def test_agent_that_talks_nonsense_fails_the_job(tmp_path):
    (tmp_path / "ssh").write_text(
        "#!/bin/sh\nprintf '\\000fabricctl keeper 1\\n\\000\\000\\000\\001?'; exec cat\n"
    )
    (tmp_path / "ssh").chmod(0o755)
    done = fabricctl("run", "--ssh", tmp_path / "ssh", "--hosts", "far", "true")
    assert done.returncode == 1
    assert done.stderr.startswith("fabricctl: far: its agent does not speak as nodefabric")


def test_signals_reach_every_rank(launch):
    launcher, _ = launch(
        "trap 'echo usr1' USR1; trap 'echo term; exit 5' TERM; echo up; while :; do sleep 1; done"
    )
    launcher.send_signal(signal.SIGUSR1)
    assert [launcher.stdout.readline() for _ in range(2)] == ["usr1\n"] * 2
    launcher.terminate()
    assert launcher.communicate()[0] == "term\n" * 2
    assert launcher.returncode == 5


def test_ctrl_z_stops_the_ranks_too(launch):
    launcher, family = launch("echo up; exec sleep 600")
    until(lambda: sum(process.name() == "sleep" for process in family) == 2)
    ranks = [process for process in family if process.name() == "sleep"]
    launcher.send_signal(signal.SIGTSTP)
    everyone = [psutil.Process(launcher.pid), *ranks]  # a SIGCONT before the launcher has stopped is lost
    until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in everyone))
    launcher.send_signal(signal.SIGCONT)
    until(lambda: all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks))


def test_ranks_that_ignore_a_signal_are_killed(launch):
    launcher, family = launch("trap '' INT TERM; echo up; sleep 600", "--grace", "0.1")
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait() == 137
    assert all(map(is_gone, family))


def test_killed_launcher_leaves_no_process_and_no_file(launch, scratch):
    launcher, family = launch("setsid sh -c 'echo up; exec sleep 600' & sleep 600")
    assert list(scratch.iterdir())
    launcher.kill()
    until(lambda: all(map(is_gone, family)))
    assert not list(scratch.iterdir())


def test_killed_agent_leaves_no_process_and_no_file(launch, scratch):
    launcher, family = launch("echo up; exec sleep 600")
    psutil.Process(launcher.pid).children()[0].kill()
    assert launcher.wait() == 1
    until(lambda: all(map(is_gone, family)))
    assert not list(scratch.iterdir())


def test_what_a_finished_rank_left_running_is_ended(run):
    done = run("-n", 2, "sh", "-c", "setsid sleep 600 & echo $!")
    assert done.returncode == 0
    assert [psutil.pid_exists(int(pid)) for pid in done.stdout.split()] == [False, False]


def test_closed_output_ends_the_job(launch):
    launcher, family = launch("exec yes up")
    launcher.stdout.close()
    assert launcher.wait() == 128 + signal.SIGPIPE
    assert all(map(is_gone, family))


def test_job_whose_output_nobody_reads_can_still_be_ended(launch):
    launcher, family = launch("exec yes up", "--grace", "0")
    launcher.terminate()
    assert launcher.wait() in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
    assert all(map(is_gone, family))
