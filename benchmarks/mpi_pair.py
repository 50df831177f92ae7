"""MPI on two ranks: what it adds to the SDK's latency, and ping-pong beside Open MPI."""

import os
import sys

from benchmarks.kit import pairs
from benchmarks.kit.report import KIB, MIB, MICROSECONDS, Report, size_text
from benchmarks.kit.testbed import cores
from harness import jobs
from harness.daemons import Daemon


def on_fabric(daemons: list[Daemon]) -> pairs.Pair:
    """The very program that Open MPI runs."""
    job = f"pair-{os.urandom(4).hex()}"
    program = [sys.executable, pairs.PROGRAM, "mpi", ",".join(map(str, cores()))]
    places = [map("=".join, jobs.environment(daemons, job, rank, 2).items()) for rank in range(2)]
    return pairs.Pair(*(["env", *place, *program, str(rank)] for rank, place in enumerate(places)))


def run(report: Report) -> None:
    works = [pairs.Work(size, 0) for size in (8, KIB, MIB)]
    with pairs.nodes("a", "b") as daemons:
        times = pairs.race(
            {
                "MPI": (lambda: on_fabric(daemons), works),
                "SDK": (lambda: pairs.fabric(*daemons), [pairs.LATENCY]),
                "Open MPI ob1": (lambda: pairs.mpi("ob1"), works),
                "Open MPI on UCX": (lambda: pairs.mpi("ucx"), works),
            }
        )
    latency = times[pairs.LATENCY]
    sdk = {"the SDK": latency.pop("SDK")}
    report.compare("8 B latency through MPI", MICROSECONDS, latency["MPI"], sdk, at_most=1.25)
    for work in works:
        report.compare(f"ping-pong of {size_text(work.size)}", work.unit, times[work].pop("MPI"), times[work])
