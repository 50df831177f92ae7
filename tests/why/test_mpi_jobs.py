"""What is said of a real MPI's job, from made-up reports, and how the reports' addresses are read."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from fabric_core.waits import Address, Binary, Call, EndpointReport, NodeReport, Process, Wait, WaitReport
from fabricctl.hangs.findings import examine
from fabricctl.hangs.graph import LONG, compare
from fabricctl.hangs.sites import Sites
from fabricctl.hangs.symbols import Symbols
from fabricctl.hangs.view import show

SOLVER = Binary(b"/nowhere/solver", b"", 0, 0)

needs_root = pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="it needs root")


def waiting(symbol=b"PMPI_Allreduce", offset=0x10, age=9.0, **process):
    call = Call(1, True, 0.0, 0.0, age, (b"", symbol), (Address(SOLVER, offset, b"step"),))
    return Process("poll", calls=[call], **process)


def reports(processes, size=None, waits=()):
    nodes = {}
    for rank, process in enumerate(processes):
        node = f"n{rank // 50}"
        said = WaitReport(
            list(waits), cpu=process.cpu, job="job", job_size=size or len(processes), process=process
        )
        endpoint = EndpointReport(f"{node}/job.{rank}", 0, 5000 + rank, 0, {}, answer=said)
        nodes.setdefault(node, NodeReport(node, [], {}, [])).endpoints.append(endpoint)
    return list(nodes.values())


def verdicts(first, second=None, silent=None):
    (graph,) = compare(first, second or first, silent or {}, 1.0).values()
    return [(finding.kind, finding.problem) for finding in examine(graph)]


@pytest.mark.parametrize(
    ("process_of", "lead"),
    [
        (
            lambda rank: Process("run") if rank == 617 else waiting(),
            r"odd one out: rank 617 \(job, pid 5617 on n12\)",
        ),
        (lambda rank: waiting(b"PMPI_Barrier", 0x20) if rank == 617 else waiting(), "DEADLOCK: rank 617 "),
        (lambda rank: waiting(b"PMPI_Recv", 0x10 + rank), "DEADLOCK: rank 0 .* 997 more groups"),
        (
            lambda rank: Process("input") if rank % 2 else waiting(),
            "ODD ONE OUT: ranks 1, 3, 5, 7 and 496 more",
        ),
    ],
)
def test_a_thousand_ranks_fit_a_screen_and_the_odd_one_leads(capsys, process_of, lead):
    look = reports([process_of(rank) for rank in range(1000)])
    (graph,) = compare(look, look, {}, 1.0).values()
    show(examine(graph), list(graph.endpoints.values()), {}, len(look))
    screen = capsys.readouterr().out
    assert re.match(lead, screen) and "none found" not in screen
    assert sum(len(row.rstrip()) // 100 + 1 for row in screen.splitlines()) <= 24


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (waiting(), [("deadlock", True)]),
        (waiting(age=0.0), [("odd one out", False)]),  # its call has returned
        (waiting(age=None), [("stall", True)]),
        (waiting(connected=True), [("stall", False)]),
        (waiting(b"PMPI_Comm_accept"), [("stall", False)]),
        (Process("unknown"), [("odd one out", False)]),
        (Process("sleep"), [("odd one out", False)]),
        (Process("file lock"), [("odd one out", True)]),
    ],
)
def test_deadlock_is_claimed_only_if_no_rank_can_go_on(other, verdict):
    assert verdicts(reports([waiting(), other])) == verdict


@pytest.mark.parametrize(("call", "advised"), [(b"PMPI_Win_fence", True), (b"PMPI_Win_lock", False)])
def test_only_a_call_that_all_ranks_must_make_gets_the_advice_on_collectives(call, advised):
    look = reports([waiting(), waiting(call, 0x20)])
    (graph,) = compare(look, look, {}, 1.0).values()
    (finding,) = examine(graph)
    assert finding.kind == "deadlock" and ("the same collectives" in finding.text) == advised


def test_job_whose_ranks_are_all_stopped_is_not_said_to_be_well(capsys):
    ranks = [EndpointReport(f"a/job.{rank}", 0, 5000 + rank, 0, {}, stopped=True) for rank in range(2)]
    look = [NodeReport("a", ranks, {}, [])]
    (graph,) = compare(look, look, {}, 1.0).values()
    show(examine(graph), list(graph.endpoints.values()), {}, 1)
    screen = capsys.readouterr().out
    assert "is stopped" in screen and "none found" not in screen


def test_ranks_that_all_only_test_may_be_healthy():
    assert verdicts(reports([waiting(b"PMPI_Test", age=0.0)] * 2)) == [("stall", False)]


def test_thread_that_computes_beside_one_that_waits_may_yet_send():
    assert verdicts(reports([waiting()] * 2), reports([waiting(), waiting(cpu=1.0)])) == [("stall", False)]


def test_rank_that_computes_for_minutes_while_all_others_wait_is_a_problem():
    assert verdicts(reports([waiting(age=LONG + 1), Process("run")])) == [("odd one out", True)]


def test_ranks_of_a_silent_node_are_not_taken_to_have_ended():
    look = reports([waiting()] * 2, size=4)
    assert verdicts(look) == [("missing rank", True)]
    assert verdicts(look, silent={"n1": "no answer"}) == [("missing rank", False)]


def test_rank_that_never_reaches_mpi_init_is_named_though_no_other_polls():
    assert verdicts(reports([Process("launcher"), Process("run")], size=3)) == [("missing rank", False)]


def test_collective_on_the_librarys_own_communicators_is_one_row(capsys):
    parts = [
        Wait(
            "receive",
            n,
            9.0,
            "n0/job.0",
            None,
            2 * n,
            label=f"a collective on communicator {n}",
            blocked=True,
        )
        for n in (4, 6)
    ]
    look = reports([waiting()] * 3, waits=parts)
    (graph,) = compare(look, look, {}, 1.0).values()
    show(examine(graph), list(graph.endpoints.values()), {}, 1)
    screen = capsys.readouterr().out
    assert (
        screen.count("MPI_Allreduce") == 2
        and not re.search(r"communicator \d", screen)
        and "1 found" in screen
    )


@pytest.mark.parametrize(
    ("inside", "outside", "call"),
    [
        ([b"MPIR_Wait", b"PMPI_Allreduce", b"pmpi_allreduce_"], [], "MPI_Allreduce"),
        ([b"mpi_sendrecv_replace_f08ts_"], [], "MPI_Sendrecv_replace"),
        ([b"MPI_COMM_SPLIT"], [], "MPI_Comm_split"),
        ([b"ompi_request_default_wait", b"ompi_waitall_f"], [], "MPI_Waitall"),
        ([b"ompi_mpi_finalize"], [], "MPI_Finalize"),
        ([b"PMPI_Allgather", b"PMPI_File_write_all"], [], "MPI_File_write_all"),
        ([b"PMPI_Recv"], [b"MPI_Recv"], "MPI_Recv"),  # a profiler's wrapper
        ([], [b"", b"PMPI_Recv"], "MPI_Recv"),  # a static library
        ([b"MPIR_Wait"], [], "an MPI call"),
    ],
)
def test_call_goes_by_its_name_in_c_and_the_line_is_its_callers(inside, outside, call):
    addresses = tuple(Address(SOLVER, 1 + n, symbol) for n, symbol in enumerate([*outside, b"mpi_halo_"]))
    site = Sites(Symbols()).of(0, Call(1, True, 0.0, 0.0, 1.0, tuple(inside), addresses))
    assert (site.call, site.frame.function) == (call, "mpi_halo_")


def read(binary, offset, uid=None, symbol=b""):
    """The frames at this address, and the reason that would be given for the lack of a line."""
    uid, address = os.geteuid() if uid is None else uid, Address(binary, offset, symbol)
    said = WaitReport(process=Process("poll", calls=[Call(1, True, 0.0, 0.0, 1.0, (), (address,))]))
    symbols = Symbols()
    symbols.learn([EndpointReport("a/job.0", uid, 0, 0, {}, answer=said)])
    return symbols.frames(uid, address), symbols.trouble(uid, binary)


@pytest.fixture
def library(tmp_path):
    """One that has no build id, and the offset of its hidden function."""
    (source := tmp_path / "two.c").write_text("void shown(void) {}\nstatic void hidden(void) {}\n")
    subprocess.run(
        ["gcc", "-g", "-shared", "-Wl,--build-id=none", source, "-o", path := tmp_path / "two.so"], check=True
    )
    return path, int(re.search(r"(\w+) t hidden", subprocess.check_output(["nm", path], text=True))[1], 16)


def as_loaded(path):
    return Binary(bytes(path), b"", path.stat().st_size, int(path.stat().st_mtime))


def test_file_without_a_build_id_is_known_by_size_and_time(library):
    path, offset = library
    binary = as_loaded(path)
    assert [(frame.function, frame.line) for frame in read(binary, offset)[0]] == [("hidden", 2)]
    os.utime(path, (1, 1))
    (frame,), trouble = read(binary, offset)
    assert (frame.line, frame.offset) == (0, offset) and "not the one that the rank has loaded" in trouble


def test_stripped_file_does_not_lend_a_neighbours_name(library):
    path, offset = library
    subprocess.run(["strip", path], check=True)
    assert [frame.function for frame in read(as_loaded(path), offset)[0]] == [""]


@pytest.mark.parametrize(
    ("symbol", "shown"), [(b"_ZN4Grid8exchangeEi", "Grid::exchange(int)"), (b"--version", "--version")]
)
def test_exported_cpp_function_of_a_stripped_file_has_the_name_in_its_source(library, symbol, shown):
    path, offset = library
    subprocess.run(["strip", path], check=True)
    assert [frame.function for frame in read(as_loaded(path), offset, symbol=symbol)[0]] == [shown]


def test_pipe_that_a_rank_names_as_its_binary_is_not_opened(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "cannot be read here" in read(as_loaded(pipe), 1)[1]


@pytest.fixture
def stand_in(monkeypatch):
    """Puts a script in the place of a tool, where any user can run it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        monkeypatch.setenv("PATH", folder, prepend=":")

        def install(tool, script):
            Path(folder, tool).write_text(f"#!/bin/sh\n{script}\n")
            Path(folder, tool).chmod(0o755)

        yield install


def test_endless_output_of_a_tool_is_cut_short(stand_in):
    stand_in("readelf", "echo Build ID: 01; exec yes")
    stand_in("addr2line", "printf '0x1\\nstep\\n/solver.c:7\\n'")
    assert [frame.line for frame in read(Binary(b"/solver", b"\1", 0, 0), 1)[0]] == [7]


def test_tool_that_hangs_is_given_up(stand_in, monkeypatch):
    monkeypatch.setattr("fabricctl.hangs.symbols.TIME_LIMIT", 0.1)
    stand_in("readelf", "exec sleep 100")
    assert "`readelf` took over 0.1 s" in read(SOLVER, 1)[1]


@needs_root
def test_tool_has_none_of_roots_session_folder_or_groups_and_root_looks_at_no_file(stand_in):
    stand_in("readelf", "echo headers")
    stand_in("stat", "echo 0 0")
    facts = "$(id -u) $(id -G) $(pwd -P) $(($(cut -d ' ' -f 6 /proc/$$/stat) == $$))"
    stand_in("addr2line", f'echo 0x1; echo "{facts}"; echo /solver.c:7')
    assert [frame.function for frame in read(SOLVER, 1, uid=54321)[0]] == ["54321 65534 / 1"]


@needs_root
def test_root_reads_a_ranks_files_as_that_ranks_user(library):
    path, offset = library
    path.chmod(0o600)
    assert "cannot be read here" in read(as_loaded(path), offset, uid=54321)[1]
