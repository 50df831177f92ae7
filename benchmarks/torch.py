"""PyTorch on the "fabric" backend beside gloo, on one unshaped link and on four shaped rails."""

from functools import partial

from benchmarks.kit import engines
from benchmarks.kit.report import Report, size_text

# By Mbit/s. Shaping the faster rails in both directions takes the kernel two whole cores, so that on a
# small machine they measure its processor and not the transfer.
GOALS = {200: 2.5, 400: None}


def _race(jobs: engines.Jobs, rounds: int, job: str, **arguments: int) -> list[float]:
    """Milliseconds, ours and gloo's."""
    runs = [partial(jobs.run, job, backend=backend, **arguments) for backend in ("fabric", "gloo")]
    return [1000 * seconds for seconds in engines.race(runs, rounds)]


def run(report: Report) -> None:
    with engines.testbed(rails=1) as bed, engines.ranks(bed) as jobs:
        time, peer = _race(jobs, 7, "train", width=1024, batch=64, steps=10)
        report.figure("one link: DDP step, 16 MiB of gradients", time, "ms", peer=("gloo", peer), at_most=1.1)
        for size, count in ((4, 200), (1 << 20, 50), (32 << 20, 4)):
            time, peer = _race(jobs, 5, "all_reduce", size=size, count=count)
            report.figure(
                f"one link: all_reduce of {size_text(size)}", time, "ms", peer=("gloo", peer), at_most=1.1
            )
    for mbit, goal in GOALS.items():
        with engines.testbed(rails=4, mbit=mbit) as bed, engines.ranks(bed) as jobs:
            time, peer = _race(jobs, 2, "train", width=1024, batch=8, steps=3)
            what = f"4 rails of {mbit} Mbit/s: DDP"
            report.figure(what, 1000 / time, "steps/s", peer=("gloo", 1000 / peer), at_least=goal)
