"""Total throughput of 1 to 32 pairs between two nodes of one core each."""

import contextlib

from benchmarks.kit import pairs
from benchmarks.kit.pairs import RATE, Pair, Work
from benchmarks.kit.report import Report, size_text

COUNTS = (1, 2, 4, 8, 16, 32)


def seconds_a_message(active: list[Pair], work: Work) -> float:
    for pair in active:
        pair.begin(work, 1.5)
    return 1 / sum(pair.result()["rate"] for pair in active)


def run(report: Report) -> None:
    with pairs.nodes("a", "b") as (a, b), contextlib.ExitStack() as stack:
        started = [stack.enter_context(pairs.fabric(a, b)) for _ in range(max(COUNTS))]
        for work in (RATE, Work(1 << 20, 4)):
            times = {count: seconds_a_message(started[:count], work) for count in COUNTS}
            for count, time in times.items():
                what = f"{size_text(work.size)}, pairs: {count}"
                report.compare(what, work.unit, [time], {"one pair": [times[1]]})
