"""Two programs on one node, a core each, beside Open MPI's shared memory."""

import psutil

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.report import Report
from benchmarks.mpi_pair import on_fabric

PEERS = ("Open MPI", "Open MPI on UCX")


def run(report: Report) -> None:
    works = [LATENCY, RATE, BANDWIDTH]
    with pairs.nodes("a") as (a,):
        times = pairs.race(
            {
                "blocking": (lambda: pairs.fabric(a, a), works),
                PEERS[0]: (lambda: pairs.mpi("default"), works),
                "mpi": (lambda: on_fabric([a, a]), works),
                "alloc": (lambda: pairs.fabric(a, a, "alloc"), [BANDWIDTH]),
                PEERS[1]: (lambda: pairs.mpi("ucx-sm"), works),
            }
        )
        with on_fabric([a, a]) as pair:
            pair.time(LATENCY)
            daemon = psutil.Process(a.pid)
            daemon.cpu_percent()
            pair.time(LATENCY, 3)
            report.figure("the daemon's CPU during a ping-pong", daemon.cpu_percent(), "%", at_most=2)
    for what, work, api, goal in (
        ("8 B latency, mpi4py", LATENCY, "mpi", {"at_most": 1.25}),
        ("8 B message rate, mpi4py", RATE, "mpi", {"at_least": 1}),
        ("1 MiB bandwidth, mpi4py", BANDWIDTH, "mpi", {"at_least": 0.9}),
        ("8 B latency, SDK", LATENCY, "blocking", {}),
        ("8 B message rate, SDK", RATE, "blocking", {}),
        ("1 MiB bandwidth, SDK", BANDWIDTH, "blocking", {}),
        ("1 MiB bandwidth, alloc()", BANDWIDTH, "alloc", {"at_least": 1.5}),
    ):
        report.compare(what, work.unit, times[work][api], {name: times[work][name] for name in PEERS}, **goal)
