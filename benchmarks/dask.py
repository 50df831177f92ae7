"""Dask jobs on fabric:// beside tcp://, on one unshaped link and on four shaped rails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.kit import engines
from benchmarks.kit.report import SECONDS, Report, Rounds, speed
from benchmarks.kit.turns import take_turns

RAIL_MBIT = 200


@contextmanager
def clusters(**rails: int) -> Iterator[Callable[..., tuple[Rounds, dict[str, Rounds]]]]:
    """Yields what times a job on both protocols."""
    with (
        engines.two_nodes(**rails) as bed,
        engines.dask(bed, "fabric") as ours,
        engines.dask(bed, "tcp") as tcp,
    ):

        def race(rounds: int, job: str, **arguments: int) -> tuple[Rounds, dict[str, Rounds]]:
            both = {"ours": ours, "tcp://": tcp}
            runs = {name: partial(jobs.seconds, job, **arguments) for name, jobs in both.items()}
            times = take_turns(runs, rounds)
            return times.pop("ours"), times

        yield race


def run(report: Report) -> None:
    with clusters(rails=1) as race:
        for what, times, goal in (
            ("exchange of 128 MB each way", race(9, "exchange", megabytes=128), 1.0),
            ("shuffle of 128 MB", race(3, "shuffle", rows=2_000_000), 1.1),
            ("1,000 empty tasks", race(3, "tasks", count=1000), 1.1),
        ):
            report.compare(f"one link: {what}", SECONDS, *times, at_most=goal)
    with clusters(rails=4, mbit=RAIL_MBIT) as race:
        what = f"4 rails of {RAIL_MBIT} Mbit/s: exchange"
        report.compare(what, speed("MB/s", 48), *race(2, "exchange", megabytes=48), at_least=2.5)
