"""Two programs on one node, a core each, beside Open MPI's shared memory."""

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE, compare
from benchmarks.kit.report import Report

PEER = "Open MPI shared memory"


def run(report: Report) -> None:
    works = [LATENCY, RATE, BANDWIDTH]
    with pairs.nodes("a") as (a,):
        times = pairs.race(
            {
                "blocking": (lambda: pairs.fabric(a, a), works),
                "alloc": (lambda: pairs.fabric(a, a, "alloc"), [BANDWIDTH]),
                PEER: (lambda: pairs.mpi("sm"), works),
            }
        )
    for what, work, face in (
        ("8 B latency", LATENCY, "blocking"),
        ("8 B message rate", RATE, "blocking"),
        ("1 MiB bandwidth, ordinary buffers", BANDWIDTH, "blocking"),
        ("1 MiB bandwidth, alloc()", BANDWIDTH, "alloc"),
    ):
        compare(report, what, work, times[work][face], (PEER, times[work][PEER]))
