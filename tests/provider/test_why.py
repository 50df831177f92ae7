"""`fabricctl why` on unchanged programs in C, Fortran and Python, as the MPI libraries come."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from fabricctl import provider
from fabricctl.hangs.survey import look
from harness.ctl import fabricctl
from harness.daemons import until
from harness.mpi import PROGRAMS

pytestmark = pytest.mark.slow

long = pytest.mark.long


def line(mark, source="hangs.c"):
    """`hangs.c:17`, for the line that ends with this comment."""
    rows = (PROGRAMS / source).read_text().splitlines()
    (number,) = (n for n, row in enumerate(rows, 1) if re.search(rf"(/\*|[!#]) {mark}( \*/|$|  #)", row))
    return f"{source}:{number}"


class Hang:
    """A job of four ranks that has got to where it stays."""

    def __init__(self, job, daemons):
        self.job, self._daemons = job, daemons
        self.socket = daemons[0].socket

    def why(self, *options, env=None):
        done = fabricctl("why", "--interval", 0.3, "--socket", self.socket, *options, env=env or {})
        assert not done.stderr and "idle" not in done.stdout
        return done.returncode, done.stdout

    def explained(self, lead, *options):
        """The status and the screen, once that starts with `lead`. On a busy machine a rank may be late."""
        answers = []
        try:
            until(lambda: answers.append(self.why(*options)) or re.match(lead, answers[-1][1]))
        finally:
            print(answers[-1][1])
        return answers[-1]

    def ask_and_release(self):
        """The screen while rank 0 waits for rank 1, which is then told to send."""
        screen = self.explained(r"odd one out: rank 1 .* is asleep.* while rank 0 .* in MPI_Recv")[1]
        os.kill(self.pid(1), signal.SIGUSR1)
        return screen

    def pid(self, rank):
        endpoints = (each for daemon in self._daemons for each in daemon.status()["endpoints"])
        return next(each["pid"] for each in endpoints if each["name"] == f"job.{rank}")


@pytest.fixture
def hang(shared_nodes):
    with contextlib.ExitStack() as jobs:

        def start(mpi, *program, nodes=2, **variables):
            if isinstance(program[0], str):
                program = mpi.build("hangs.c", "-g"), *program
            env = provider.VARIABLES | variables | {"FABRIC_JOB": "job"}
            job = jobs.enter_context(mpi.started(shared_nodes[:nodes], 4, *program, env=env))
            until(lambda: job.has_said("waiting") and job.output().count("waiting") == 4, 60)
            return Hang(job, shared_nodes)

        yield start
    until(lambda: not any(daemon.status()["endpoints"] for daemon in shared_nodes))


def test_missing_send_within_a_node_is_one_deadlock_with_each_call_and_line(hang, mpi):
    job = hang(mpi, "missing_send=1")
    status, screen = job.explained(rf"DEADLOCK: rank 0 \(job, pid {job.pid(0)} on a\) ", "--stacks")
    assert status == 1 and "Problems: 1 found" in screen and "communicator " not in screen
    assert re.search(rf"^rank 0 \(a/job.0\) +MPI_Recv.* {line('receive')} ", screen, re.M)
    assert re.search(rf"^ranks 1-3 \(job on a, b\) +MPI_Allreduce.* {line('sum')} ", screen, re.M)
    assert screen.count(f"/{line('sum')} in add_up\n  MPI_Allreduce\n") == 1
    assert f"/{line('receive')} in missing_send\n  MPI_Recv\n" in screen


def test_intel_mpi_on_one_node_is_seen_and_its_receive_is_named(hang, intel_mpi):
    job = hang(intel_mpi, "missing_send=1", nodes=1)
    assert job.explained(rf"DEADLOCK: rank 0 .* at {line('receive')} in MPI_Recv; ranks 1-3 ")[0] == 1


def test_json_has_each_ranks_call_and_line(hang, mpich):
    job = hang(mpich, "stray_barrier=2")
    job.explained(rf"DEADLOCK: rank 2 .* at {line('barrier')} in MPI_Barrier.* in the same order")
    report = json.loads(job.why("--json")[1])
    places = {
        e["rank"]: (e["call"], f"{os.path.basename(e['file'])}:{e['line']}") for e in report["endpoints"]
    }
    assert places == dict.fromkeys(range(4), ("MPI_Allreduce", line("sum"))) | {
        2: ("MPI_Barrier", line("barrier"))
    }
    (finding,) = report["findings"]
    assert (finding["endpoints"], finding["held_up"]) == (["b/job.2"], ["a/job.0", "a/job.1", "b/job.3"])


def test_fortran_gets_its_line_though_its_routine_is_named_like_mpis(hang, mpi):
    job = hang(mpi, mpi.build("hangs.f90", "-g"))
    status, screen = job.explained(rf"DEADLOCK: rank 3 .* at {line('receive', 'hangs.f90')} in MPI_Recv")
    assert status == 1 and f"at {line('sum', 'hangs.f90')} in MPI_Allreduce" in screen


def test_real_mpi4py_gets_its_python_lines_with_the_gil_or_without(hang, mpi):
    library = str(mpi.prefix / "lib/libmpi.so")
    job = hang(mpi, Path(sys.executable), PROGRAMS / "hangs.py", MPI4PY_LIBMPI=library)
    at = {mark: line(mark, "hangs.py") for mark in ("loop", "receive", "exchange", "with the GIL", "barrier")}
    lead = (
        rf"odd one out: rank 1 \(job, pid \d+ on a\) is computing at {at['loop']}, while rank 0 .*; rank 3 "
    )
    screen = job.explained(lead, "--stacks")[1]
    assert re.search(rf"^rank 0 .* MPI_Mprobe.* {at['receive']} ", screen, re.M)
    assert re.search(rf"^rank 2 .* MPI_Barrier.* {at['with the GIL']} ", screen, re.M)
    assert re.search(rf"^rank 3 .* MPI_Barrier.* {at['barrier']} ", screen, re.M)
    assert re.search(rf"{at['exchange']} in <module>\n.*{at['receive']} in exchange\n  MPI_Mprobe\n", screen)


@pytest.mark.parametrize(
    ("case", "rank", "state"),
    [
        ("endless_loop=3", 3, "is computing"),
        ("checkpoint=0", 0, r"is reading or writing files \(\S+ \w+/s\)"),
        pytest.param("posted_ahead=1", 1, "is computing", marks=long),
    ],
)
def test_rank_at_work_is_named_first_and_is_no_deadlock(hang, mpich, case, rank, state):
    job = hang(mpich, case)
    lead = rf"odd one out: rank {rank} \(job, pid {job.pid(rank)} on {'aabb'[rank]}\) {state}, while ranks"
    status, screen = job.explained(lead)
    assert status == 0 and "deadlock" not in screen.lower() and "none found" not in screen


@pytest.mark.parametrize(
    ("case", "lead"),
    [
        ("reading=1", r"ODD ONE OUT: rank 1 \(job, pid \d+ on a\) is blocked reading .*, while ranks 0, 2-3"),
        ("wrapper=3", rf"DEADLOCK: rank 3 .* at {line('meet')} from {line('astray')} in MPI_Barrier"),
        ("threaded=1", rf"DEADLOCK: rank 0 .* at {line('listen')} in MPI_Recv"),
        ("testing=4", rf"STALL: rank 0 .* at {line('test')} in MPI_Test.* unless rank 0 "),
        pytest.param("reading=-1", "STALL: no rank is at work: ranks 0-3 .* are blocked reading", marks=long),
    ],
    ids=lambda value: value.partition("=")[0][:12],
)
def test_job_that_cannot_go_on_is_one_problem(hang, mpich, case, lead):
    status, screen = hang(mpich, case).explained(lead)
    assert status == 1 and "Problems: 1 found" in screen


def test_call_that_has_returned_is_not_shown_because_another_thread_waits_beside_it(hang, mpich):
    job = hang(mpich, "released=1")
    job.ask_and_release()
    until(lambda: job.job.has_said("released"))
    status, screen = job.explained(r"stall: .* But other threads of rank 0 are at work")
    assert status == 0 and "deadlock" not in screen.lower()


@long
def test_call_that_has_returned_is_not_shown_because_the_kernel_has_evicted_its_code(hang, mpich):
    job = hang(mpich, "evicted=1")
    job.ask_and_release()
    until(lambda: job.job.has_said("released"))
    job.explained(r"ODD ONE OUT: rank 0 .* is blocked in a system call")


def test_asking_keeps_a_patch_to_the_programs_code(hang, mpich):
    job = hang(mpich, "patched=1")
    assert line("patched") in job.ask_and_release()
    assert job.job.wait(30) == 0 and "patched passed on 4 ranks" in job.job.output()


def test_job_option_reads_no_other_jobs_binaries(hang, mpich, tmp_path):
    job = hang(mpich, "stray_barrier=2")
    job.explained(rf"DEADLOCK: rank 2 .* at {line('barrier')} ", "--job", "job")
    (tmp_path / "readelf").write_text(f"#!/bin/sh\n: >{tmp_path}/read\n")
    (tmp_path / "readelf").chmod(0o755)
    done = fabricctl(
        "why", "--interval", 0.05, "--job", "other", "--socket", job.socket, env={"PATH": str(tmp_path)}
    )
    assert 'no rank of a job "other"' in done.stderr and not (tmp_path / "read").exists()


def test_rank_that_has_left_early_is_named(hang, mpi):
    gone = "MISSING RANK: rank 3 has no endpoint"
    leaving = (
        rf"DEADLOCK: rank 3 .* at {line('finalize')} in MPI_Finalize|ODD ONE OUT: rank 3 .* MPI_Finalize"
    )
    status, screen = hang(mpi, "early_end=3").explained(f"{gone}|{leaving}")
    assert status == 1 and line("sum") in screen


@long
def test_rank_with_a_second_endpoint_for_its_windows_counts_once(hang, open_mpi):
    screen = hang(open_mpi, "window=1").explained(r"DEADLOCK: rank 1 \(job, pid \d+ on a\) ")[1]
    assert re.search(rf"^ranks 0, 2-3 .* MPI_Win_fence +{line('fence')} ", screen, re.M)


def test_stopped_rank_is_named_first(hang, mpich):
    job = hang(mpich, "healthy")
    os.kill(pid := job.pid(3), signal.SIGSTOP)
    try:
        status, screen = job.explained(rf"ODD ONE OUT: rank 3 \(job, pid {pid} on b\) is stopped, while")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert status == 1 and "Problems: 1 found" in screen


def test_healthy_loop_around_one_call_in_shared_memory_is_no_problem(hang, mpich):
    job = hang(mpich, "healthy", nodes=1)
    status, screen = job.explained(r"WHO .*\nranks 0-3 \(job on a\) +\(making MPI calls\)")
    assert status == 0 and "none found" in screen


def test_asking_neither_wakes_a_sleeper_nor_harms_those_that_wait(hang, mpich):
    job = hang(mpich, "sleeping=1")
    assert "deadlock" not in job.why()[1].lower()
    job.explained(r"odd one out: rank 1 .* is asleep")
    os.kill(job.pid(1), signal.SIGUSR1)
    assert job.job.wait(30) == 0 and "sleeping passed on 4 ranks" in job.job.output()


@long
def test_questions_without_pause_do_not_harm_python_ranks_as_they_work_and_end(mpi, shared_nodes):
    source = "from mpi4py import MPI\nfor n in range(2000): assert MPI.COMM_WORLD.allreduce([n]) == [n] * 2"
    env = provider.VARIABLES | {"MPI4PY_LIBMPI": str(mpi.prefix / "lib/libmpi.so")}
    answers = 0
    for _ in range(4):
        with mpi.started(shared_nodes, 2, sys.executable, "-c", source, env=env) as job:
            while job.process.poll() is None:
                reports = look(shared_nodes[0].socket, ["a", "b"], {})
                answers += sum(bool(each.answer) for report in reports for each in report.endpoints)
            assert job.wait() == 0, job.output()
    assert answers


def test_program_without_debug_information_gets_function_and_offset_and_never_another_builds_line(
    hang, mpich, tmp_path
):
    program = tmp_path / os.fsdecode(b"sol\xffver\x1b[31m")
    shutil.copy(mpich.build("hangs.c"), program)
    job = hang(mpich, program, "stray_barrier=1")
    lead = r"DEADLOCK: rank 1 .* at stray_barrier \(sol\\xffver\\x1b\[31m\+0x[0-9a-f]+\) in MPI_Barrier"
    assert "Compile it with -g" in job.explained(lead)[1]
    program.unlink()
    shutil.copy(mpich.build("hangs.c", "-g"), program)
    assert "hangs.c:" not in job.explained(lead)[1]
    screen = job.why(env={"PATH": str(tmp_path)})[1]
    assert "Install binutils" in screen and re.search(r"MPI_Barrier +sol\S+\+0x", screen)
