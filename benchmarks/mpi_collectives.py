"""Allreduce, Bcast and Alltoall on 32 ranks over two nodes, beside Open MPI with mpi_yield_when_idle."""

from benchmarks.kit import mpi_jobs
from benchmarks.kit.report import Report

NAMES = ("Allreduce", "Bcast", "Alltoall")
SIZES = (8, 1 << 10, 1 << 20)


def run(report: Report) -> None:
    goals: dict[tuple[str, int], float | None] = {(name, size): 2.0 for name in NAMES for size in SIZES}
    mpi_jobs.compare(report, 32, goals | {("Allreduce", 8): 1.0, ("Alltoall", 1 << 10): 1.0})
