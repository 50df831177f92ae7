"""A C program on MPICH, over TCP rails of 1000, 500, 250 and 100 Mbit/s."""

from benchmarks.kit.pairs import BANDWIDTH
from benchmarks.kit.real_mpi import FABRIC, pair
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import MBIT, testbed
from benchmarks.unequal_rails import SPEEDS


def run(report: Report) -> None:
    with testbed(pinned=True) as bed:
        daemons = bed.start("a", "b", rails=len(SPEEDS), mbit=SPEEDS)
        with pair("mpich", FABRIC, daemons) as ranks:
            rates = [BANDWIDTH.size / ranks.time(BANDWIDTH, 1.5, "mean") / MBIT for _ in range(3)]
    report.figure(
        "MPICH on unequal rails", rates, "Mbit/s", peer=("their sum", [sum(SPEEDS)] * 3), at_least=0.85
    )
