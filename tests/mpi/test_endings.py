"""However a rank fails, the job ends and says which rank it was. No launcher helps here."""

import os
import subprocess
import sys

import pytest

from harness.ctl import FABRICCTL
from harness.daemons import until
from harness.jobs import endings, started, succeed

pytestmark = pytest.mark.slow

PRELUDE = "import os, sys, time; from mpi4py import MPI; comm = MPI.COMM_WORLD; comm.Barrier()\n"
# One rank for each way to be stuck: a wildcard receive, a collective, and never calling MPI again.
STUCK = "[comm.recv, comm.Barrier, lambda: time.sleep(600), comm.recv][comm.rank]()"


@pytest.mark.parametrize(
    ("culprit", "failure", "status", "words"),
    [
        (3, "1 / 0", 1, "rank 3 raised ZeroDivisionError"),
        (1, "import threading; threading.Thread(target=[].pop).start()", 1, "rank 1 raised IndexError"),
        (0, "comm.Abort(7)", 7, "rank 0 called Abort(7)"),
        (3, "os.kill(os.getpid(), 9)", -9, "rank 3 ended without finalizing"),
        (0, "os._exit(0)", 0, "rank 0 ended without finalizing"),
        (
            3,
            "comm.Set_errhandler(MPI.ERRORS_ARE_FATAL); comm.send(1, 99)",
            6,
            "rank 3 failed with MPI_ERR_RANK",
        ),
    ],
)
def test_a_failed_rank_ends_every_other_and_is_named(cluster, culprit, failure, status, words):
    program = f"{PRELUDE}if comm.rank == {culprit}: {failure}\n{STUCK}"
    ended = endings(cluster.start("a", "b"), 4, "-c", program, timeout=20)
    assert words in "".join(output for _, output in ended)
    assert [ending.status for ending in ended] == [status if rank == culprit else 1 for rank in range(4)]


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("os.kill(os.getpid(), 9)", -9, "rank 3 ended without finalizing"),
        ("comm.isend(bytes(1 << 20), 1, tag=5); sys.exit(3)", 3, "rank 3 exited with status 3"),
    ],
)
def test_a_failure_ends_the_job_after_rank_0_and_a_neighbour_have_finished(
    shared_nodes, failure, status, words
):
    program = f"""{PRELUDE}
from nodefabric.MPI._session import session
if comm.rank in (0, 2):
    sys.exit()
if comm.rank == 1:
    while not any(each.contact is session.contacts[3] for each in session.core.pending()):
        time.sleep(0.01)
    comm.send("I watch you now", 3)
elif comm.rank == 3:
    comm.recv(source=1)
    session.endpoint.lost(0)
    {failure}
comm.recv(tag=1)
"""
    ended = endings(shared_nodes, 5, "-c", program, timeout=20)
    assert [ending.status for ending in ended] == [0, 1, 0, status, 1]
    assert words in "".join(output for _, output in ended)


def test_waiting_for_a_rank_that_has_exited_raises(cluster):
    ended = endings(
        cluster.start("a"), 2, "-c", f"{PRELUDE}sys.exit(0) if comm.rank else comm.recv(source=1)", timeout=20
    )
    assert [ending.status for ending in ended] == [1, 0]
    assert "MPI_ERR_PROC_FAILED: rank 1 of the job has ended" in ended[0].output


def test_a_rank_that_has_exited_is_not_waited_for_even_by_one_that_never_spoke_to_it(cluster):
    program = """
from nodefabric import PeerLost, sync
with sync.join(connect_timeout=None) as ep:
    if ep.rank == 0:
        ep.lost(1)
        ep.send(2, b"")
    elif ep.rank == 2:
        ep.recv(0)
        try:
            ep.recv(1)
        except PeerLost as error:
            assert error.address == ep.addresses[1]
"""
    succeed(cluster.start("a", "b", "c"), 3, "-c", program, timeout=20)


def test_a_daemon_thread_that_fails_ends_nothing(cluster):
    failing = "import threading; t = threading.Thread(target=[].pop, daemon=True); t.start(); t.join()"
    assert succeed(cluster.start("a"), 2, "-c", f"{PRELUDE}{failing}; print(comm.allreduce(1))").endswith(
        "2\n"
    )


def test_a_rank_that_finishes_early_troubles_no_correct_program(cluster):
    program = f"""{PRELUDE}
if comm.rank == 0:
    sys.exit(comm.send("parting", 1))
optional = comm.irecv(source=0, tag=5)
try:
    comm.recv(source=0, tag=6)
except MPI.Exception:
    assert not comm.iprobe(0, 5) and not optional.Test() and comm.recv(source=0) == "parting"
    assert MPI.Request.waitany([optional, comm.irecv(source=1), comm.isend(1, MPI.PROC_NULL)])[0] == 2
    comm.send("unread", 0)
    optional.Cancel()
    optional.Wait(status := MPI.Status())
    assert status.Is_cancelled()
"""
    succeed(cluster.start("a", "b"), 2, "-c", program)


def test_the_launcher_exits_with_the_status_given_to_abort():
    command = [*FABRICCTL, "run", "-n", "4", "--nodes", "2", "--mpi4py", sys.executable]
    program = f"{PRELUDE}if comm.rank == 3: comm.Abort(42)\n{STUCK}"
    result = subprocess.run([*command, "-m", "mpi4py", "-c", program], capture_output=True, text=True)
    assert result.returncode == 42
    assert "rank 3 called Abort(42)" in result.stderr
    assert "Traceback" not in result.stderr


def test_rc_leaves_initializing_to_the_program(cluster):
    program = """
import mpi4py
mpi4py.rc(initialize=False, finalize=False)
from mpi4py import MPI
assert not MPI.Is_initialized()
assert MPI.Init_thread(MPI.THREAD_FUNNELED) == MPI.Query_thread() == MPI.THREAD_FUNNELED
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(None, lambda *_: print(MPI.COMM_WORLD.allreduce(1))), None)
MPI.Finalize()
assert MPI.Is_finalized()
"""
    assert succeed(cluster.start("a"), 2, "-c", program) == "2\n"


def test_a_forked_child_ends_nothing_but_itself(cluster):
    program = f"{PRELUDE}os.wait() if os.fork() else 1 / 0\nprint(comm.allreduce(1))"
    assert succeed(cluster.start("a"), 2, "-c", program).endswith("division by zero\n2\n")


UNREAD = "comm.isend(bytes(1 << 20), 0, tag=5)"  # too large to complete without its receive


def test_abort_without_a_code_is_a_failure_that_any_launcher_sees(cluster):
    ended = endings(cluster.start("a"), 2, "-c", f"{PRELUDE}if comm.rank: comm.Abort()", timeout=20)
    assert ended[1].status == 1
    assert "rank 1 called Abort(0)" in ended[1].output


def test_an_uncaught_exception_ends_the_job_though_it_passes_through_finalize(cluster):
    program = f"""{PRELUDE}
try:
    ({UNREAD}, 1 / 0) if comm.rank else comm.recv(tag=1)
finally:
    MPI.Finalize()
"""
    ended = endings(cluster.start("a"), 2, "-c", program, timeout=20)
    assert [ending.status for ending in ended] == [1, 1]
    assert "rank 1 raised ZeroDivisionError" in ended[1].output


def test_finalizing_while_an_exception_is_handled_loses_no_message(cluster):
    program = f"""{PRELUDE}
try:
    1 / comm.rank
    print(len(comm.recv(source=0)))
except ZeroDivisionError:
    MPI.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    comm.bsend(bytes(1 << 20), 1)
    MPI.Finalize()
    assert MPI.Is_finalized()
"""
    ended = endings(cluster.start("a"), 2, "-c", program, timeout=20)
    assert [tuple(ending) for ending in ended] == [(0, ""), (0, f"{1 << 20}\n")]


@pytest.mark.parametrize(
    ("code", "status", "words"), [(3, 3, "exited with status 3"), ("no input", 1, "no input")]
)
def test_under_python_m_mpi4py_a_failing_exit_ends_the_job(cluster, code, status, words):
    program = f"{PRELUDE}({UNREAD}, sys.exit({code!r})) if comm.rank else comm.recv(tag=1)"
    ended = endings(cluster.start("a"), 2, "-m", "mpi4py", "-c", program, timeout=20)
    assert [ending.status for ending in ended] == [1, status]
    assert words in ended[1].output


@pytest.mark.parametrize(
    ("nodes", "culprit", "ending"),
    [
        (1, 1, "sys.exit(3)"),
        (2, 0, "raise SystemExit(3)"),
        (2, 1, "try: sys.exit(3)\n    finally: MPI.Finalize()"),
        (1, 1, "import atexit; atexit.register(MPI.Finalize); sys.exit(3)"),
    ],
)
def test_a_failing_exit_does_not_wait_for_a_send_that_nobody_receives(shared_nodes, nodes, culprit, ending):
    program = f"""{PRELUDE}
if comm.rank == {culprit}:
    comm.isend(bytes(1 << 20), 2, tag=5)
    {ending}
time.sleep(600) if comm.rank == 2 else comm.recv(tag=1)
"""
    ended = endings(shared_nodes[:nodes], 3, "-c", program, timeout=20)
    assert [ending.status for ending in ended] == [3 if rank == culprit else 1 for rank in range(3)]
    assert f"rank {culprit} exited with status 3" in ended[culprit].output


def test_the_launcher_exits_with_the_status_of_a_rank_that_left_a_send_behind():
    command = [*FABRICCTL, "run", "-n", "2", "--mpi4py", sys.executable]
    program = f"{PRELUDE}if comm.rank: {UNREAD}; sys.exit(3)\ntime.sleep(600)"
    assert subprocess.run([*command, "-c", program], timeout=60).returncode == 3


# A rank's file goes when its interpreter is torn down, which is later than a failing rank would wait.
MARK_INTERPRETER = """
class Marker:
    def __del__(self, remove=os.remove, name=f"running-{comm.rank}"):
        remove(name)
open(f"running-{comm.rank}", "w").close()
sys.marker = Marker()
comm.Barrier()
"""


@pytest.mark.parametrize(
    ("nodes", "sender", "ending"),
    [
        (1, 1, "sys.exit(0)"),
        (1, 0, "import atexit; atexit.register(MPI.Finalize)"),
        (2, 0, "with contextlib.suppress(SystemExit): sys.exit(3)"),
    ],
)
def test_a_rank_that_succeeds_waits_for_late_receivers(shared_nodes, tmp_path, nodes, sender, ending):
    program = f"""{PRELUDE}{MARK_INTERPRETER}
import contextlib
data, other = bytes(range(256)) * 4096, 1 - comm.rank
for _ in range(100):  # enough for a direct ring or link
    comm.sendrecv(None, other)
if comm.rank == {sender}:
    MPI.Attach_buffer(MPI.BUFFER_AUTOMATIC)
    shared = MPI.Alloc_mem(len(data))
    shared[:] = data
    comm.Isend(shared, other).Free()
    comm.Isend(bytearray(data), other)
    comm.Bsend(data, other)
    {ending}
else:
    while os.path.exists("running-{sender}"):
        time.sleep(0.01)
    for _ in range(3):
        comm.Recv(received := bytearray(len(data)), other)
        assert received == data
"""
    ended = endings(shared_nodes[:nodes], 2, "-c", program, cwd=tmp_path, timeout=20)
    assert ended == [(0, ""), (0, "")]


def test_ranks_that_leave_each_others_sends_unreceived_still_succeed(shared_nodes):
    succeed(shared_nodes, 2, "-c", f"{PRELUDE}comm.isend(bytes(1 << 20), 1 - comm.rank)", timeout=20)


def test_a_rank_that_waits_for_late_receivers_ends_with_its_daemon(cluster, tmp_path):
    (daemon,) = cluster.start("a")
    program = f"{PRELUDE}{MARK_INTERPRETER}open('ready', 'w')\n{UNREAD} if comm.rank else time.sleep(600)"
    with started([daemon], 2, "-c", program, cwd=tmp_path) as (_, (sender, output)):
        until(lambda: (tmp_path / "ready").exists() and not (tmp_path / "running-1").exists())
        daemon.process.kill()
        sender.wait(20)
        assert b"the daemon ended before rank 1's last sends" in os.pread(output.fileno(), 1000, 0)


def test_importing_mpi_leaves_sys_exit_and_its_exception_alone(shared_nodes):
    program = """
import sys
before = sys.exit, dict(vars(SystemExit))
from mpi4py import MPI
assert before == (sys.exit, dict(vars(SystemExit)))
"""
    succeed(shared_nodes, 1, "-c", program)


def test_an_uncaught_exception_ends_the_job_though_a_library_took_the_hook(cluster):
    program = f"""{PRELUDE}
sys.excepthook = sys.__excepthook__
({UNREAD}, 1 / 0) if comm.rank else comm.recv(tag=1)
"""
    ended = endings(cluster.start("a"), 2, "-c", program, timeout=20)
    assert [ending.status for ending in ended] == [1, 1]
    assert "rank 1 raised ZeroDivisionError" in ended[1].output


def test_an_exception_that_a_test_runner_keeps_for_its_debugger_ends_nothing(cluster, tmp_path):
    source = "import pytest\nfrom mpi4py import MPI\n@pytest.mark.xfail\ndef test_it(): 1 / 0"
    (tmp_path / "test_expected.py").write_text(source)
    assert "1 xfailed" in succeed(
        cluster.start("a"), 1, "-m", "pytest", "--disable-plugin-autoload", cwd=tmp_path
    )
