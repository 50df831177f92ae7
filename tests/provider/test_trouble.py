"""A job that hangs is explained, and one that cannot go on ends with a line that says why."""

import os
import re
import signal
import subprocess
import sys
import sysconfig

import pytest

from fabricctl import provider
from harness.ctl import FABRICCTL, ROOT, environment, fabricctl
from harness.daemons import Daemon, until
from harness.mpi import DEADLOCK_CALLS, MODEST, why

pytestmark = pytest.mark.slow

RING = ROOT / "examples/ring.c"
SRUN_WITHOUT_PMI = "SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=2"
NO_SHARED_MEMORY = provider.VARIABLES | {"MPIR_CVAR_NOLOCAL": "1", "I_MPI_FABRICS": "ofi"}


def test_why_names_job_rank_communicator_and_tag(mpi, two_nodes):
    env = NO_SHARED_MEMORY | {"FABRIC_JOB": "solver"}
    with mpi.started(two_nodes, 6, mpi.build("mistakes.c"), "deadlock=70", env=env) as job:
        until(lambda: job.has_said("waiting"))
        status, report = why(two_nodes[0], "--job", "solver", once_in=DEADLOCK_CALLS)
    said = "\n".join(f"{found['kind']}: {found['text']}" for found in report["findings"] if found["problem"])
    assert status == 1 and said.count("deadlock: a cycle of 2") >= 2, said
    # A cycle is told from whichever of its ranks opened first, and only that one gets its address.
    assert re.search(r"rank ([01]) \(a/solver\.\1\) waits at deadlock \(", said)
    said = re.sub(r" at deadlock \(\S+\)", "", said)
    said = re.sub(r" \(./solver\.\d\)", "", said)
    assert "rank 0 waits in MPI_Recv (pending: receive from rank 1, tag 70, MPI_COMM_WORLD)" in said
    assert "rank 3 waits in MPI_Ssend (pending: send to rank 2, tag 71, communicator " in said
    assert "probe from rank 5, tag 72, MPI_COMM_WORLD, beside a message from rank 5 with tag 73" in said
    assert "rank 5 waits in MPI_Barrier" in said
    assert len(said.splitlines()) == 3, said


def test_why_finds_a_job_whose_name_is_too_long_for_an_address(mpich, shared_nodes):
    env = provider.VARIABLES | {"FABRIC_JOB": "long" * 20}
    with mpich.started(shared_nodes, 2, mpich.build("mistakes.c"), "probing", env=env) as job:
        until(lambda: job.has_said("waiting"))
        assert len(why(shared_nodes[0], "--job", "long" * 20)[1]["endpoints"]) == 2


def test_why_takes_no_polling_for_work_and_no_work_for_a_hang(mpi, two_nodes):
    with mpi.started(two_nodes, 2, mpi.build("mistakes.c"), "imbalance=100") as job:
        until(lambda: job.has_said("waiting"))
        status, report = why(two_nodes[0], once_in={0: "MPI_Bcast"})
    assert (status, [each["state"] for each in report["endpoints"]]) == (
        0,
        ["is itself waiting", "is computing"],
    )
    assert len({each["job"] for each in report["endpoints"]}) == 1


@pytest.mark.parametrize("case", ["streaming", "probing", "reporting"])
def test_killed_daemon_ends_the_job_and_is_named(mpi, two_nodes, folder, case):
    program = ("messages.c", "stream=100000") if case == "streaming" else ("mistakes.c", case)
    env = provider.VARIABLES | {"GO": f"{folder}/go"}
    with mpi.started(two_nodes, 2, mpi.build(program[0]), program[1], env=env) as job:
        until(lambda: job.has_said("streaming" if case == "streaming" else "waiting"))
        (rank,) = two_nodes[1].status()["endpoints"]
        threads = set(os.listdir(tasks := f"/proc/{rank['pid']}/task"))
        two_nodes[1].kill()
        if case == "reporting":
            # A send succeeds until the provider's watcher thread has seen the daemon go, and has ended.
            until(lambda: threads - set(os.listdir(tasks)))
            (folder / "go").touch()
        assert job.process.wait(60)
        assert f"the daemon at {two_nodes[1].socket} is unavailable: it has stopped" in job.output()


def test_small_send_that_is_lost_with_its_node_ends_the_job(mpi, cluster, folder):
    a, b = cluster.start("a", "b", peer_timeout=1)
    env = provider.VARIABLES | {"GO": f"{folder}/go"}
    with mpi.started([a, b], 2, mpi.build("mistakes.c"), "reporting", env=env) as job:
        until(lambda: job.has_said("waiting"))
        os.kill(b.pid, signal.SIGSTOP)
        (folder / "go").touch()
        assert job.wait(30) and 'node "b" was lost' in job.output()


def test_job_on_daemons_that_share_a_name_fails_and_points_at_the_name(mpi, cluster, folder):
    (folder / "twin").mkdir()
    cluster.daemons += [Daemon(place, "a") for place in (folder, folder / "twin")]
    with mpi.started([daemon.start() for daemon in cluster.daemons], 2, mpi.build(RING)) as job:
        assert job.wait() and "has the same name: see `fabricctl status`" in job.output()


@pytest.mark.parametrize("case", ["imbalance=100", "probing"])
def test_killed_rank_is_named_by_the_peer_that_waits_for_it(mpi, two_nodes, case):
    # The shell holds its PMI socket open, so that the launcher is not the first to end the job.
    hiding_its_death = ("sh", "-c", '"$@"; exec sleep 100', "-")
    with mpi.started(two_nodes, 2, *hiding_its_death, mpi.build("mistakes.c"), case) as job:
        until(lambda: job.has_said("waiting"))
        (victim,) = two_nodes[1].status()["endpoints"]
        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: job.has_said(f'lost "b/{victim["name"]}": its process ended'))


def test_run_blames_the_killed_rank_and_not_those_that_lost_it(mpich, two_nodes):
    command = [*FABRICCTL, "run", "--socket", two_nodes[0].socket, "-n", "2", "-x", "MPIR_CVAR_NOLOCAL=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment()}
    with subprocess.Popen([*command, mpich.build("mistakes.c"), "imbalance=100"], **pipes) as job:
        assert job.stdout.readline() == "waiting\n"
        os.kill(max(two_nodes[0].status()["endpoints"], key=lambda each: each["name"])["pid"], signal.SIGKILL)
        assert job.communicate(timeout=60)[1].endswith("fabricctl: rank 1 on a was killed by SIGKILL\n")


def test_without_a_daemon_the_job_fails_and_says_what_to_start(mpi, folder):
    env = environment(**MODEST | provider.VARIABLES, FABRIC_SOCKET=f"{folder}/none.sock")
    env["I_MPI_FABRICS"] = "ofi"  # on one node, Intel MPI would not load libfabric at all
    done = subprocess.run(
        [*mpi.mpiexec(1), "-n", "1", mpi.build(RING)], env=env, capture_output=True, text=True
    )
    assert done.returncode and "heard" not in done.stdout
    assert (
        f"no daemon answers at {folder}/none.sock: No such file or directory. Start `fabricd`" in done.stderr
    )


def test_wrong_launcher_never_gives_copies_of_rank_0(mpich, open_mpi, shared_nodes):
    socket = ("--socket", shared_nodes[0].socket)
    for fix, command in (
        ("`fabricctl exec mpirun`", ("run", *socket, "-n", 2, open_mpi.build(RING))),
        ("`fabricctl exec mpirun`", ("exec", *socket, *mpich.mpiexec(2), "-n", 2, open_mpi.build(RING))),
        ("`fabricctl run`", ("exec", *socket, "env", *SRUN_WITHOUT_PMI, mpich.build(RING))),
    ):
        done = fabricctl(*command, env=MODEST)
        assert done.returncode and "heard" not in done.stdout
        assert f"alone as rank 0. Start it with {fix}" in done.stderr


@pytest.fixture(scope="module")
def deaf(tmp_path_factory):
    """A folder with an MPI library that knows only PMI, a program, and a Python extension that link it.

    Like every MPICH, it names libfabric in its table of errors.
    """
    folder = tmp_path_factory.mktemp("deaf mpi")
    library = r"""#include <stdlib.h>
        #include <unistd.h>
        const char *TEXTS[] = {"**ofi_getinfo", "OFI fi_getinfo() failure", "MPIR_CVAR_NOLOCAL"};
        int MPI_Init(void) { int fd = atoi(getenv("PMI_FD")); char reply;
            return write(fd, "cmd=init pmi_version=1\n", 23) + read(fd, &reply, 1); }"""
    extension = """#include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "solver"};
        int MPI_Init(void), (*used)(void) = MPI_Init;
        PyObject *PyInit_solver(void) { return PyModuleDef_Init(&module); }"""
    main = 'int MPI_Init(), puts(const char *); int main() { MPI_Init(); puts("ran"); }'
    linking = f"-L. -lmpi -Wl,-rpath,$ORIGIN -I{sysconfig.get_path('include')}"
    for source, options in (
        (library, "-shared -o libmpi.so"),
        (main, f"-o solver {linking}"),
        (library + main, "-o static"),
        (extension, f"-shared -o solver.so {linking}"),
    ):
        subprocess.run(
            ["gcc", "-fPIC", "-xc", "-", *options.split()], input=source, text=True, cwd=folder, check=True
        )
    return folder


@pytest.mark.parametrize(
    "way", ["run -n 2 solver", "run -n 2 env solver", "exec env solver", "run -n 2 static"]
)
def test_library_without_libfabric_is_refused_in_one_line(deaf, shared_nodes, way):
    *words, program = way.split()
    done = fabricctl(*words, deaf / program, env={"FABRIC_SOCKET": shared_nodes[0].socket})
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    library = deaf / program.replace("solver", "libmpi.so")
    assert f"{library} was built without libfabric" in line and "--with-device=ch4:ofi" in line


def test_env_warns_of_debians_mpich(deaf, folder):
    (folder / "bin").mkdir()
    (folder / "lib/x86_64-linux-gnu").mkdir(parents=True)
    (folder / "lib/x86_64-linux-gnu/libmpich.so.12").symlink_to(deaf / "libmpi.so")
    (folder / "bin/mpiexec.hydra").touch(0o755)
    (folder / "bin/mpiexec").symlink_to("mpiexec.hydra")
    done = fabricctl("env", env={"PATH": f"{folder}/bin"})
    assert done.returncode == 0 and "libmpi.so was built without libfabric" in done.stderr


def test_env_stops_debians_mpich_and_leaves_other_users_of_ucx_alone(testbed, folder):
    source = 'int MPI_Init(), puts(); int main() { MPI_Init(0, 0); puts("ran"); }'
    build = ["gcc", "-xc", "-", "-l:libmpich.so.12", "-o", folder / "solver"]
    if subprocess.run(build, input=source, text=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's libmpich12")
    exports = fabricctl("env").stdout
    assert "export UCX_" not in exports
    command = [*testbed.host("a").prefix, "sh", "-c", f"{exports}ulimit -c 0; exec {folder}/solver"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "ran" not in done.stdout and "ucx_init.c" in done.stderr


def test_under_mpi4py_a_package_that_links_a_real_mpi_is_an_error(deaf, shared_nodes):
    (deaf / "sitecustomize.py").write_text("print('customized')")
    env = {"FABRIC_SOCKET": shared_nodes[0].socket, "PYTHONPATH": str(deaf)}
    done = fabricctl("run", "-n", 1, "--mpi4py", sys.executable, "-c", "import solver", env=env)
    assert done.returncode == 1 and "solver links a real MPI library" in done.stderr
    assert "`fabricctl exec mpiexec`" in done.stderr and done.stdout.count("customized") == 2


@pytest.mark.parametrize(("content", "words"), [(None, "libfabric-dev"), (b"junk", "does not load")])
def test_env_exec_and_doctor_say_what_is_wrong_with_the_provider(mpich, folder, content, words):
    if content:
        (folder / "other-fi.so").write_bytes(content)
    change = f"from fabricctl import provider; provider.PROVIDER = provider.Path('{folder}/other-fi.so')"
    command = [sys.executable, "-c", f"{change}; from fabricctl.main import main; main()"]
    options = {"capture_output": True, "text": True, "env": environment(FABRIC_SOCKET=f"{folder}/none.sock")}
    for arguments in ["env"], ["exec", mpich.build(RING)], ["doctor"]:
        done = subprocess.run([*command, *arguments], **options)
        assert done.returncode and words in done.stdout + done.stderr
        assert ("export FI_PROVIDER=nodefabric" in done.stdout) == (arguments == ["env"])
