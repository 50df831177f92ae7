"""A C program on the libfabric provider, beside libfabric's tcp provider and Open MPI's shared memory."""

from functools import partial

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.real_mpi import FABRIC, SHARED_MEMORY, TCP, pair
from benchmarks.kit.report import Report

ROWS = {
    LATENCY: ("8 B latency", {"at_most": 1.5}),
    RATE: ("8 B rate", {"at_least": 5.0}),
    BANDWIDTH: ("1 MiB bandwidth", {"at_least": 0.8}),
}


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as daemons:
        ways = {"ours": FABRIC, "the tcp provider": TCP}
        times = pairs.race(
            {name: (partial(pair, "mpich", way, daemons), [*ROWS]) for name, way in ways.items()}
        )
    for work, (what, goal) in ROWS.items():
        report.compare(f"MPICH, {what}", work.unit, times[work].pop("ours"), times[work], **goal)

    with pairs.nodes("a") as (a,):
        ways = {"ours": FABRIC, "its shared memory": SHARED_MEMORY}
        races = {name: (partial(pair, "openmpi", way, [a, a]), [LATENCY]) for name, way in ways.items()}
        latency = pairs.race(races)[LATENCY]
    report.compare(
        "Open MPI, 8 B latency within a node", LATENCY.unit, latency.pop("ours"), latency, at_most=2
    )
