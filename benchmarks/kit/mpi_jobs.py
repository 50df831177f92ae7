"""Runs programs/collectives.py on the fabric and on Open MPI."""

import json
import subprocess

from benchmarks import ROOT
from benchmarks.kit import open_mpi, pairs
from benchmarks.kit.report import Report, size_text
from harness import jobs

PROGRAM = str(ROOT / "benchmarks" / "programs" / "collectives.py")
SECONDS = 0.15  # for each of a figure's three samples


def compare(report: Report, ranks: int, goals: dict[tuple[str, int], float | None]) -> None:
    """Report each (collective, bytes) on two nodes beside Open MPI over TCP, with its goal if it has one."""
    works = [f"{name}:{size}" for name, size in goals]
    arguments = [PROGRAM, ",".join(map(str, pairs.cores())), str(SECONDS), *works]
    command = [*open_mpi.mpirun(ranks, "ob1", "--mca", "mpi_yield_when_idle", "1"), open_mpi.python()]
    theirs = json.loads(subprocess.check_output(command + arguments))
    with pairs.nodes("a", "b") as daemons:
        ours = json.loads(jobs.succeed(daemons, ranks, *arguments))
    for work, ((name, size), goal) in zip(works, goals.items(), strict=True):
        what = f"{name} of {size_text(size)}, {ranks} ranks"
        report.figure(what, ours[work] * 1e6, "µs", peer=("Open MPI", theirs[work] * 1e6), at_most=goal)
