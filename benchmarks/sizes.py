"""Bandwidth from 1 KiB to 64 MiB beside Open MPI, and the worst fall from one size to the next."""

import itertools
from statistics import median

from benchmarks.kit import pairs
from benchmarks.kit.pairs import Work
from benchmarks.kit.report import Report, size_text

# Up to 64 messages, but no more than 16 MiB, are under way at once.
WORKS = [Work(1 << power, max(1, min(64, 1 << 24 >> power))) for power in range(10, 27)]
OURS, PEER = "nodefabric", "Open MPI ob1"


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b):
        contenders = {
            OURS: (lambda: pairs.fabric(a, b), WORKS),
            f"{OURS}, alloc()": (lambda: pairs.fabric(a, b, "alloc"), WORKS),
            PEER: (lambda: pairs.mpi("ob1"), WORKS),
        }
        times = pairs.race(contenders, rounds=5, seconds=0.06)
    for work in WORKS:
        report.compare(size_text(work.size), work.unit, times[work][OURS], {PEER: times[work][PEER]})
    for name in (OURS, f"{OURS}, alloc()"):
        speeds = [(work.size, work.unit.of_seconds(median(times[work][name]))) for work in WORKS]
        before, after = min(itertools.pairwise(speeds), key=lambda step: step[1][1] / step[0][1])
        what = f"{name}: worst step, to {size_text(after[0])}"
        report.figure(what, after[1], "MB/s", peer=(size_text(before[0]), before[1]), at_least=0.8)
