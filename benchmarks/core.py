"""Latency, rate and bandwidth over loopback TCP, beside Open MPI and UCX. Each node has one core."""

from benchmarks.kit import pairs
from benchmarks.kit.pairs import BANDWIDTH, LATENCY, RATE
from benchmarks.kit.report import Report

PEERS = ("Open MPI ob1", "Open MPI on UCX")


def run(report: Report) -> None:
    works = [LATENCY, RATE, BANDWIDTH]
    with pairs.nodes("a", "b") as (a, b):
        times = pairs.race(
            {
                "blocking": (lambda: pairs.fabric(a, b), works),
                PEERS[0]: (lambda: pairs.mpi("ob1"), works),
                "alloc": (lambda: pairs.fabric(a, b, "alloc"), [BANDWIDTH]),
                PEERS[1]: (lambda: pairs.mpi("ucx"), works),
            },
            rounds=7,
        )
    for what, work, api, goal in (
        ("8 B latency", LATENCY, "blocking", {"at_most": 0.9}),
        ("8 B message rate", RATE, "blocking", {"at_least": 7}),
        ("1 MiB bandwidth, ordinary buffers", BANDWIDTH, "blocking", {"at_least": 0.8}),
        ("1 MiB bandwidth, alloc()", BANDWIDTH, "alloc", {"at_least": 1.1}),
    ):
        peers = {name: times[work][name] for name in PEERS}
        report.compare(what, work.unit, times[work][api], peers, **goal)
