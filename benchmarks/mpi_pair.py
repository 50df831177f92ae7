"""MPI on two ranks: what it adds to the SDK's latency, and ping-pong and collectives beside Open MPI."""

import os
import sys

from benchmarks.kit import mpi_jobs, pairs
from benchmarks.kit.report import Report, size_text
from benchmarks.mpi_collectives import NAMES, SIZES
from harness import jobs
from harness.daemons import Daemon


def on_fabric(daemons: list[Daemon]) -> pairs.Pair:
    """The very program that Open MPI runs."""
    job = f"pair-{os.urandom(4).hex()}"
    program = [sys.executable, pairs.PROGRAM, "mpi", ",".join(map(str, pairs.cores()))]
    places = [map("=".join, jobs.environment(daemons, job, rank, 2).items()) for rank in range(2)]
    return pairs.Pair(*(["env", *place, *program, str(rank)] for rank, place in enumerate(places)))


def run(report: Report) -> None:
    works = [pairs.Work(size, 0) for size in SIZES]
    with pairs.nodes("a", "b") as daemons:
        times = pairs.race(
            {
                "MPI": (lambda: on_fabric(daemons), works),
                "SDK": (lambda: pairs.fabric(*daemons), [pairs.LATENCY]),
                "Open MPI": (lambda: pairs.mpi("ob1"), works),
            },
            repeats=7,
        )
    latency = times[pairs.LATENCY]
    pairs.compare(
        report,
        "8 B latency through MPI",
        pairs.LATENCY,
        latency["MPI"],
        ("the SDK", latency["SDK"]),
        at_most=1.25,
    )
    for work in works:
        what = f"ping-pong of {size_text(work.size)}"
        pairs.compare(report, what, work, times[work]["MPI"], ("Open MPI", times[work]["Open MPI"]))
    mpi_jobs.compare(report, 2, {(name, size): None for name in NAMES for size in SIZES})
