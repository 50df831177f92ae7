"""Dask jobs on fabric:// beside tcp://, on one unshaped link and on four shaped rails."""

from functools import partial

from benchmarks.kit import engines
from benchmarks.kit.report import Report

RAIL_MBIT = 200


def run(report: Report) -> None:
    with (
        engines.testbed(rails=1) as bed,
        engines.dask(bed, "fabric") as ours,
        engines.dask(bed, "tcp") as tcp,
    ):
        for what, job, arguments in (
            ("shuffle of 128 MB", "shuffle", {"rows": 2_000_000}),
            ("exchange of 128 MB each way", "exchange", {"megabytes": 128}),
            ("1,000 empty tasks", "tasks", {"count": 1000}),
        ):
            time, peer = engines.race([partial(jobs.run, job, **arguments) for jobs in (ours, tcp)], 5)
            report.figure(f"one link: {what}", time, "s", peer=("tcp://", peer), at_most=1.1)
    with (
        engines.testbed(rails=4, mbit=RAIL_MBIT) as bed,
        engines.dask(bed, "fabric") as ours,
        engines.dask(bed, "tcp") as tcp,
    ):
        time, peer = engines.race([partial(jobs.run, "exchange", megabytes=48) for jobs in (ours, tcp)], 2)
        what = f"4 rails of {RAIL_MBIT} Mbit/s: exchange"
        report.figure(what, 48 / time, "MB/s", peer=("tcp://", 48 / peer), at_least=2.5)
