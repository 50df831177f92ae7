"""How long `fabricctl why` takes to explain 1,000 ranks, made up, on four real daemons."""

import contextlib
import resource
import selectors
import socket
import subprocess
import threading
import time
from collections.abc import Iterator

import msgspec

from benchmarks.kit import pairs
from benchmarks.kit.real_mpi import library
from benchmarks.kit.report import Report
from fabric_core.control import pack
from fabric_core.limits import RING_VERSION
from fabric_core.waits import Process, Wait, WaitReport
from fabricctl.hangs.survey import look
from harness.ctl import FABRICCTL
from harness.daemons import Daemon, until

RANKS = 1000
ROUNDS = 3
WATCH = 0.2  # seconds for which a rank that does not poll is watched, before it answers


def _real_processes(daemon: Daemon) -> tuple[Process, Process]:
    """What a real rank in MPI_Allreduce says of itself, and one that computes."""
    mpich = library("mpich")

    def seen() -> tuple[Process, Process] | None:
        (node,) = look(daemon.socket, [daemon.name], {})
        processes = [each.answer.process for each in node.endpoints if each.answer and each.answer.process]
        waiting = [each for each in processes if each.calls and (each.calls[0].age or 0) > 1]
        working = [each for each in processes if each.activity == "run"]
        return (waiting[0], working[0]) if waiting and working else None

    with mpich.started([daemon], 2, mpich.build("hangs.c", "-g"), "endless_loop=1"):
        found = until(seen)
    until(lambda: not daemon.status()["endpoints"])
    return found


def _answer(ranks: selectors.BaseSelector, ending: threading.Event) -> None:
    while not ending.is_set():
        for key, _ in ranks.select(0.1):
            answer, delay = key.data
            if b"why" not in key.fileobj.recv(1 << 16):
                continue
            if delay:
                threading.Timer(delay, key.fileobj.sendall, [answer]).start()
            else:
                key.fileobj.sendall(answer)


@contextlib.contextmanager
def _job(daemons: list[Daemon], waiting: Process, working: Process) -> Iterator[None]:
    """Each rank is a connection that answers as those did. The last one computes."""
    addresses = [f"{daemons[rank * len(daemons) // RANKS].name}/job.{rank}" for rank in range(RANKS)]
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(selectors.DefaultSelector())
        for rank in range(RANKS):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(daemons[rank * len(daemons) // RANKS].socket))
            opening = {"op": "open", "name": f"job.{rank}", "ring_version": RING_VERSION, "direct": False}
            connection.sendall(pack(opening))
            connection.recv(1 << 16)
            last, label = rank == RANKS - 1, "a collective on MPI_COMM_WORLD"
            waits = [] if last else [Wait("receive", 1, 9.0, addresses[rank + 1], context=2, label=label)]
            said = WaitReport(waits, job="job", job_size=RANKS, process=working if last else waiting)
            answer = pack({"op": "testify", "testimony": msgspec.to_builtins(said, builtin_types=[bytes])})
            ranks.register(connection, selectors.EVENT_READ, (answer, WATCH * last))
        answering = threading.Thread(target=_answer, args=(ranks, ending := threading.Event()))
        answering.start()
        stack.callback(answering.join)
        stack.callback(ending.set)
        yield


def run(report: Report) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with pairs.nodes("a", "b", "c", "d") as daemons, _job(daemons, *_real_processes(daemons[0])):
        times = []
        for _ in range(ROUNDS):
            began = time.monotonic()
            command = [*FABRICCTL, "why", "--stacks", "--socket", daemons[0].socket]
            screen = subprocess.check_output(command, text=True)
            times.append(time.monotonic() - began)
            assert screen.startswith(f"odd one out: rank {RANKS - 1} ") and "hangs.c:" in screen, screen
        report.figure("the answer, with its interval of 1 s", max(times), "s", at_most=5.0)
        report.figure("its length, with --stacks", len(screen.splitlines()), "lines", at_most=24)
