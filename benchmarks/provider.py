"""A C program on the libfabric provider, beside libfabric's tcp provider and Open MPI's shared memory."""

from functools import partial

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.real_mpi import FABRIC, SHARED_MEMORY, TCP, RunPair, pair
from benchmarks.kit.report import Report

ROWS = {
    LATENCY: ("8 B latency", {"at_most": 1.5}),
    RATE: ("8 B rate", {"at_least": 5.0}),
    BANDWIDTH: ("1 MiB bandwidth", {"at_least": 0.8}),
}


def run(report: Report) -> None:
    ways = {"ours": FABRIC, "the tcp provider": TCP}
    times = pairs.race({name: (partial(RunPair, way), [*ROWS]) for name, way in ways.items()}, rounds=3)
    for work, (what, goal) in ROWS.items():
        report.compare(f"MPICH, {what}", work.unit, times[work].pop("ours"), times[work], **goal)

    # Hydra gives each rank a session of its own, and a yield then does not hand the core to the daemon.
    with pairs.nodes("a", "b") as daemons:
        races = {name: (partial(pair, "mpich", way, daemons), [*ROWS]) for name, way in ways.items()}
        times = pairs.race(races, rounds=3)
    for work, (what, _) in ROWS.items():
        report.compare(
            f"MPICH under its own mpiexec, {what}", work.unit, times[work].pop("ours"), times[work]
        )

    with pairs.nodes("a") as (a,):
        ways = {"ours": FABRIC, "its shared memory": SHARED_MEMORY}
        races = {name: (partial(pair, "openmpi", way, [a, a]), [LATENCY]) for name, way in ways.items()}
        latency = pairs.race(races, rounds=3)[LATENCY]
    report.compare(
        "Open MPI, 8 B latency within a node", LATENCY.unit, latency.pop("ours"), latency, at_most=1.3
    )
