"""Allreduce, Bcast and Alltoall on one node and on two, beside Open MPI with its shared memory."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from benchmarks import PROGRAMS
from benchmarks.kit import open_mpi, pairs
from benchmarks.kit.report import KIB, MIB, MICROSECONDS, Report, size_text
from benchmarks.kit.testbed import cores, testbed
from benchmarks.kit.turns import take_turns
from harness import jobs
from harness.daemons import Daemon

WORKS = list(product(("Allreduce", "Bcast", "Alltoall"), (8, KIB, MIB)))
JUDGED = {("Allreduce", 8), ("Allreduce", MIB), ("Alltoall", KIB), ("Bcast", MIB)}
GOALS = {(2, 1): 1.5, (16, 1): 1.0, (16, 2): 1.25}  # by ranks and nodes
ROUNDS = 3
SECONDS = 0.05  # of one sample
HOPELESS = 5  # a peer that takes this many times another's time for a first call is not run again
PATIENCE = 120

Launcher = Callable[..., contextlib.AbstractContextManager[object]]
Timer = Callable[[str, int, int], float]


@contextlib.contextmanager
def on_open_mpi(mpirun: list[str], *program: str) -> Iterator[None]:
    with subprocess.Popen([*mpirun, open_mpi.python(), *program], stdin=subprocess.DEVNULL) as process:
        try:
            yield
            process.wait(PATIENCE)
        finally:
            process.terminate()


@contextlib.contextmanager
def job(launch: Launcher, ranks: int) -> Iterator[Timer]:
    """Yields what times a collective. Between orders the ranks sleep, so that jobs can take turns."""
    with contextlib.ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/orders"
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(PATIENCE)
        stack.enter_context(launch(str(PROGRAMS / "collectives.py"), ",".join(map(str, cores())), path))
        lines = []
        for _ in range(ranks):
            with listener.accept()[0] as connection:
                connection.settimeout(PATIENCE)
                lines.append(stack.enter_context(connection.makefile("rw")))

        def seconds(name: str, size: int, repeats: int) -> float:
            for line in lines:
                print(name, size, repeats, file=line, flush=True)
            # Until the last rank has finished, so that a root which runs ahead gains nothing.
            return max(float(line.readline()) for line in lines) / repeats

        yield seconds


def measure(report: Report, daemons: list[Daemon], ranks: int, mpirun: Callable[..., list[str]]) -> None:
    launchers: dict[str, Launcher] = {"ours": partial(jobs.started, daemons, ranks)}
    modes = {"Open MPI": ()}
    if ranks > len(cores()):
        modes = {
            "Open MPI, yielding": open_mpi.yielding(True),
            "Open MPI, spinning": open_mpi.yielding(False),
        }
    for mode, options in modes.items():
        launchers[mode] = partial(on_open_mpi, mpirun(ranks, "default", *options))
    with contextlib.ExitStack() as stack:
        timers = {who: stack.enter_context(job(launch, ranks)) for who, launch in launchers.items()}
        for name, size in WORKS:
            first = {who: timer(name, size, 1) for who, timer in timers.items()}
            best = min(first[mode] for mode in modes)
            hopeless = {mode: [first[mode]] for mode in modes if first[mode] > HOPELESS * best}
            runs = {
                who: partial(timer, name, size, repeats_for(partial(timer, name, size), first[who]))
                for who, timer in timers.items()
                if who not in hopeless
            }
            times = take_turns(runs, ROUNDS, warm_up=0)
            what = (
                f"{ranks} ranks on {len(daemons)} node{'s' * (len(daemons) > 1)}: {name} of {size_text(size)}"
            )
            limit = GOALS.get((ranks, len(daemons)))
            goal = {"at_most": limit} if limit and (name, size) in JUDGED else {}
            report.compare(what, MICROSECONDS, times.pop("ours"), times | hopeless, **goal)


def repeats_for(timer: Callable[[int], float], first: float) -> int:
    """How many calls fill a sample."""
    estimate = timer(max(int(SECONDS / 5 / first), 3)) if first < SECONDS else first
    return max(int(SECONDS / estimate), 1)


def run(report: Report) -> None:
    with pairs.nodes("a") as daemons:
        for ranks in (2, 16):
            measure(report, daemons, ranks, open_mpi.mpirun)
    with testbed(pinned=True) as bed:
        daemons = bed.start("a", "b", encryption="off")
        for ranks in (2, 16):
            measure(report, daemons, ranks, partial(open_mpi.across, bed, control=bed.rails[0]))
