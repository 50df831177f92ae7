"""Each kind of hang, planted in real programs on two nodes."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest

from harness.daemons import until
from harness.programs import Program

pytestmark = pytest.mark.slow


def why(daemon, *options):
    command = [sys.executable, "-m", "fabricctl", "why", "--socket", daemon.socket, "--interval", "0.3"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert not done.stderr
    return done.returncode, done.stdout


def diagnosis(daemon, kind):
    """The text of the problem of this kind, once the programs have run into it."""

    def found():
        status, output = why(daemon, "--json")
        texts = [f["text"] for f in json.loads(output)["findings"] if f["problem"] and f["kind"] == kind]
        assert status == 1 or not texts
        return texts

    return until(found)[0]


@pytest.fixture
def plant(shared_nodes):
    """Starts each program on the next node in turn: as `p0`, `p1`, ... or else as the ranks of a job."""
    with contextlib.ExitStack() as programs:

        def start(*codes, opening=None, nodes=shared_nodes):
            started = []
            for rank, code in enumerate(codes):
                place = {"JOB": "job", "RANK": str(rank), "SIZE": str(len(codes)), "ROOT": "a"}
                first = opening or f"ep = nodefabric.sync.open('p{rank}', connect_timeout=None)"
                env = {f"FABRIC_{key}": value for key, value in place.items()}
                program = Program(nodes[rank % 2], f"{first}\nsay('open')\n{code}\nhang()", **env)
                started.append(programs.enter_context(program))
            assert all(program.says() == "open" for program in started)
            return started

        yield start
    for daemon in shared_nodes:
        until(lambda d=daemon: not d.status()["endpoints"])


MPI = "from nodefabric import MPI; world = MPI.COMM_WORLD"


def test_a_cycle_is_named(plant, shared_nodes):
    plant("ep.recv('b/p1', 5)", "ep.send('a/p2', bytes(1 << 20), 6)", "ep.recv('a/p0', 7)")
    text = diagnosis(shared_nodes[1], "deadlock")
    assert "a cycle of 3" in text
    assert "a/p0 waits at <string>:7 in receive from b/p1, tag 5" in text
    assert "b/p1 waits at <string>:7 in send to a/p2, tag 6" in text
    status, screen = why(shared_nodes[0])
    assert status == 1 and "DEADLOCK" in screen and "receive from a/p0, tag 7" in screen


@pytest.mark.parametrize(
    ("field", "programs", "opening"),
    [
        ("tag", ["ep.recv('b/p1', 8)", "ep.send('a/p0', b'', 7)"], None),
        ("source", ["ep.recv('a/p2', 7)", "ep.send('a/p0', b'', 7)", "pass"], None),
        ("communicator", ["world.Dup().recv(source=1, tag=7)", "world.Dup(); world.send(1, 0, 7)"], MPI),
    ],
)
def test_a_receive_beside_a_message_that_nearly_fits_is_named(plant, shared_nodes, field, programs, opening):
    plant(*programs, opening=opening)
    text = diagnosis(shared_nodes[0], "mismatch")
    assert f"only the {field} differs" in text and "with tag 7" in text and "context" not in text


SOLVER = """\
from nodefabric import MPI
world = MPI.COMM_WORLD
def exchange(pair):
    if pair.rank:
        pair.recv(source=0, tag=8)
    else:
        pair.ssend(1, 1, tag=7)
pair = world.Split(world.rank // 2)
if world.rank >= 2:
    exchange(pair)
world.Barrier()
"""


def test_one_wrong_tag_is_one_problem_with_its_ranks_lines_and_stacks(plant, shared_nodes, tmp_path):
    (solver := tmp_path / "solver.py").write_text(SOLVER)
    plant(*[f"import runpy; runpy.run_path('{solver}')"] * 4, opening=MPI)
    until(lambda: diagnosis(shared_nodes[0], "mismatch").endswith("This deadlocks ranks 0-3"))
    status, screen = why(shared_nodes[0], "--stacks")
    assert status == 1 and "Problems: 1 found" in screen and "context" not in screen
    assert re.match(
        r"MISMATCH: rank 3 \(b/job.3\) has waited \d+ s at solver.py:5 to receive from rank 2, tag 8, "
        r"(Split \w+) \(its rank 0\), beside a message from rank 2 with tag 7: only the tag differs. "
        r"Meanwhile rank 2 waits at solver.py:7 in send to rank 3, tag 7, \1 \(its rank 1\)",
        screen,
    )
    assert re.search(r"ranks 0-1 \(job on a, b\) +Barrier #\d on MPI_COMM_WORLD, for .* solver.py:11", screen)
    assert re.search(r"Split \w+ was made at solver.py:8", screen)
    assert f"    exchange(pair)\n  {solver}:5 in exchange\n    pair.recv(source=0, tag=8)\n" in screen
    assert "ranks 0-1 (job on a, b), thread MainThread" in screen and screen.count("world.Barrier()") == 1


def test_a_rank_that_has_not_entered_a_collective_is_named(plant, shared_nodes):
    plant("world.Barrier()", "world.Barrier()", "world.Barrier()", "pass", opening=MPI)
    until(
        lambda: diagnosis(shared_nodes[0], "collective").startswith(
            "rank 3 (b/job.3) has not entered Barrier"
        )
    )
    assert why(shared_nodes[0], "--job", "job")[0] == 1


def test_ranks_that_all_wait_for_any_source_are_deadlocked(plant, shared_nodes):
    plant("world.recv()", "world.recv()", opening=MPI)
    assert "every rank waits" in diagnosis(shared_nodes[0], "deadlock")


def test_a_backlog_that_stalls_a_sender_is_named_though_its_owner_is_stopped(plant, shared_nodes):
    _, deaf = plant("while True: ep.send('b/p1', bytes(50_000))", "pass")
    deaf.send_signal(signal.SIGSTOP)
    text = diagnosis(shared_nodes[0], "backlog")
    assert "b/p1 has a backlog of" in text and "is stopped" in text


def test_a_misspelt_name_is_named(plant, shared_nodes):
    plant("ep.send('a/p1', b'')", "pass")
    assert "a/p1 is not open. Waiting: a/p0. Is b/p1 meant?" in diagnosis(shared_nodes[0], "not open")


@pytest.mark.netns
def test_a_dead_link_is_named_though_the_peer_is_silent(plant, testbed):
    a, b = testbed.start("a", "b", peer_timeout=600)
    plant("ep.recv('b/p1'); say('met'); ep.recv('b/p1')", "ep.send('a/p0', b'')", nodes=(a, b))[0].says()
    testbed.rails[0].black_hole()
    assert 'node "a" cannot reach node "b"' in diagnosis(a, "dead link")


def test_a_busy_job_and_a_server_that_awaits_work_are_no_problem(plant, shared_nodes):
    work = """
while True:
    world.allreduce(1)
    world.sendrecv(bytes(200_000), (world.rank + 1) % 3, 1, source=(world.rank - 1) % 3)
"""
    plant(work, work, work, opening=MPI)
    plant("ep.recv()", "ep.recv(tag=3)")
    for _ in range(2):
        status, output = why(shared_nodes[0], "--json")
        assert (status, json.loads(output)["findings"]) == (0, [])
    status, screen = why(shared_nodes[0], "--local")
    assert status == 0 and "a/p0" in screen and "receive from any source" in screen and "b/p1" not in screen


def test_ranks_that_wait_for_one_that_computes_are_no_problem(plant, shared_nodes):
    plant("world.Barrier()", "while True: pass", opening=MPI)
    status, screen = until(lambda: (result := why(shared_nodes[0]))[1].count("not entered") and result)
    assert status == 0 and "rank 1 is computing at <string>:" in screen
