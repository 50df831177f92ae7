"""`fabricctl run`: time limits, binding, several programs, and programs as people write and start them."""

import os
import subprocess
import sys

import pytest

from fabricctl.launch.children import list_cores
from fabricctl.launch.programs import split_programs
from harness.ctl import FABRICCTL, environment, fabricctl, python

pytestmark = pytest.mark.slow

MPI = "import os, sys, time\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
MPI_IF_ANY = "try: from mpi4py import MPI\nexcept: pass\nprint('ran')"


@pytest.fixture
def run(shared_nodes):
    return lambda *words, **options: fabricctl("run", "--socket", shared_nodes[0].socket, *words, **options)


def test_time_limit_says_why_the_job_hangs_and_ends_it():
    source = f"{MPI}comm.ssend(1, 1, tag=7) if comm.rank == 0 else comm.recv(source=0, tag=8)"
    # The ranks must have got that far, and nothing but the limit starts the question.
    for limit in (1, 5, 25):
        done = fabricctl("run", "-n", 2, "--nodes", 2, "--mpi4py", "--timeout", limit, *python(source))
        assert done.returncode == 124
        assert done.stderr.endswith(f"fabricctl: the job was ended at its time limit of {limit} s\n")
        if "MISMATCH" in done.stderr:
            break
    assert "MISMATCH" in done.stderr and "tag 7" in done.stderr and "tag 8" in done.stderr


def test_time_limit_ends_ranks_that_never_joined_and_ignore_signals(run):
    done = run("-n", 2, "--timeout", 0.1, "--grace", 0, "sh", "-c", "trap '' TERM; sleep 600")
    assert done.returncode == 124
    assert "no rank of" in done.stderr


def test_several_programs_are_one_job(run):
    source = f"{MPI}print(comm.rank, comm.allreduce(1), comm.Get_attr(MPI.APPNUM), *sys.argv[1:])"
    first, second = (*python(source), "-d", ":"), (*python(source), "b")
    done = run("--mpi4py", "--timeout", 100, "-n", 1, *first, ":", "-np", 2, *second)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["0 3 0 -d :", "1 3 1 b", "2 3 1 b"])


@pytest.mark.parametrize("count", [["-n", "2"], ["-np", "2"], ["-n2"], ["--np=2"]])
def test_a_colon_starts_a_program_only_before_a_count(count):
    words = ["cut", "-d", ":", "-f", "1", ":", *count, "cat"]
    assert split_programs(1, words) == [(1, ["cut", "-d", ":", "-f", "1"]), (2, ["cat"])]


def test_bound_ranks_get_a_core_each_until_there_are_no_more(run):
    cores = [sorted(cpus) for cpus in list_cores()]
    source = "import os; print(os.environ['RANK'].zfill(4), sorted(os.sched_getaffinity(0)))"
    done = run("-n", len(cores) + 1, "--bind-to", "core", sys.executable, "-Sc", source)
    assert [line[5:] for line in sorted(done.stdout.splitlines())] == [*map(str, cores), str(cores[0])]
    assert {cpu for cpus in cores for cpu in cpus} == os.sched_getaffinity(0)
    assert "some share one" in done.stderr


def test_abort_is_seen_through_a_wrapper_that_hides_it_and_goes_on(run):
    wrapper = python("import subprocess, sys, time; subprocess.run(sys.argv[1:]); time.sleep(600)")
    done = run("-n", 2, "--mpi4py", *wrapper, *python(f"{MPI}comm.Abort(5) if comm.rank else comm.recv()"))
    assert done.returncode == 5
    assert done.stderr.endswith("rank 1 on a aborted the job with code 5\n")


# With the default limit cut short, each in turn comes later than it allows.
LATE = """
import os, time, nodefabric._job.joining as job
job.CONNECT_TIMEOUT = job._Default(0.05)
import nodefabric.sync
for late in "01":
    time.sleep(0.3 * (os.environ["RANK"] == late))
    with nodefabric.sync.join({}) as ep:
        ep.barrier()
"""


def test_a_late_rank_is_waited_for_unless_the_caller_set_a_limit(run):
    assert run("-n", 2, *python(LATE.format(""))).returncode == 0
    assert "PeerLost" in run("-n", 2, *python(LATE.format("connect_timeout=0.01"))).stderr


@pytest.mark.long
def test_a_rank_may_take_40_s_to_import(run):
    source = f"import os, time; time.sleep(40 * (os.environ['RANK'] == '1'))\n{MPI}print(comm.size)"
    assert run("-n", 2, "--mpi4py", *python(source)).stdout == "2\n2\n"


def test_a_rank_that_exits_without_joining_is_not_waited_for(run):
    done = run("--mpi4py", "-n", 1, *python(MPI), ":", "-n", 1, "true")
    assert done.returncode == 1
    assert done.stderr.endswith("rank 1 on a has exited, and other ranks wait for it to join the job\n")


@pytest.mark.parametrize("streams", ["<&-", "<&- >&- 2>&-", "</dev/zero", "0>/dev/null"])
def test_a_job_runs_with_closed_or_endless_input(run, tmp_path, streams):
    script = f"head -c 1 >/dev/null && echo ran && touch {tmp_path}/$RANK"
    done = run("-n", 2, "sh", "-c", script, prefix=("sh", "-c", f'exec "$@" {streams}', "-"))
    assert (done.returncode, done.stderr, len(list(tmp_path.iterdir()))) == (0, "", 2)


def test_a_progress_bar_shows_while_the_job_runs_and_open_input_does_not_hold_up_its_end(shared_nodes):
    script = "[ $RANK = 1 ] || { printf '\\r50%%'; read line; }"
    command = [*FABRICCTL, "run", "--socket", shared_nodes[0].socket, "-n", "2", "sh", "-c", script]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.read(4) == b"\r50%"
        os.write(job.stdin.fileno(), b"\n")
        assert job.wait(60) == 0


POOLS = """
import concurrent.futures, multiprocessing, subprocess, sys
if __name__ == "__mp_main__":  # as a program that imports it at the top
    from mpi4py import MPI

def size(_=None):
    from mpi4py import MPI
    return MPI.COMM_WORLD.size

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1) as early:
        sizes = [early.apply(size), size()]
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
        sizes += pool.map(size, [0])
    from mpi4py import MPI
    print(sizes, MPI.COMM_WORLD.allreduce(1))
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_the_workers_of_a_ranks_pool_are_no_ranks(run, tmp_path, method):
    (tmp_path / "pools.py").write_text(POOLS)
    done = run("-n", 2, "--mpi4py", sys.executable, tmp_path / "pools.py", method)
    assert (done.returncode, done.stdout) == (0, "[1, 2, 1] 2\n" * 2), done.stderr


def test_a_program_that_a_rank_starts_is_the_rank_only_once_that_has_left(run):
    source = """
import subprocess, sys, nodefabric.sync
step = [sys.executable, "-c", "import nodefabric.sync as s\\nwith s.join() as ep: print(ep.size)"]
with nodefabric.sync.join():
    during = subprocess.check_output(step)
print(int(during), int(subprocess.check_output(step)))
"""
    done = run("-n", 2, *python(source))
    assert (done.returncode, done.stdout) == (0, "1 2\n" * 2), done.stderr


def test_forgetting_the_mpi4py_option_names_it(run):
    done = run("-n", 2, sys.executable, "-c", f"import sys; del sys.path[2:]\n{MPI}")
    assert done.returncode == 1
    assert done.stderr.endswith("add --mpi4py\n")


def test_the_mpi4py_option_is_not_advised_to_one_who_gave_it(run):
    done = run("-n", 1, "--mpi4py", *python("exit(\"No module named 'mpi4py'\")"))
    assert done.stderr.endswith("exited with status 1\n")


def test_an_mpi4py_that_finds_no_library_is_refused(run, tmp_path):
    done = run("-n", 2, "-x", f"MPI4PY_LIBMPI={tmp_path}", *python(MPI_IF_ANY))
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds no MPI library. To run without one, add --mpi4py" in done.stderr


def test_an_mpi4py_that_makes_each_rank_a_world_of_its_own_is_refused(run, tmp_path):
    (tmp_path / "mpi4py").mkdir()
    alone = "class COMM_WORLD:\n    Get_size = lambda: 1\nIs_initialized = lambda: True\n"
    (tmp_path / "mpi4py/MPI.py").write_text(alone)
    (tmp_path / "mpi4py/__init__.py").touch()
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    done = run("-n", 2, "-x", f"PYTHONPATH={tmp_path}", *python(MPI_IF_ANY))
    assert (done.returncode, set(done.stdout.split())) == (1, {"mine"})
    assert "would run alone as rank 0 of 1. Add --mpi4py" in done.stderr


@pytest.mark.parametrize("options", [[], ["--mpi4py"]])
def test_a_program_imports_its_own_sitecustomize(run, tmp_path, options):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 'mine'")
    program = python("import sitecustomize; print(sitecustomize.VALUE)")
    done = run("-n", 1, *options, "-x", f"PYTHONPATH={tmp_path}", *program)
    assert (done.returncode, done.stdout.split()) == (0, ["mine"])
