"""Mean latency while a CPU-bound process shares each node's core."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.kit import open_mpi, pairs
from benchmarks.kit.pairs import LATENCY
from benchmarks.kit.report import Report
from benchmarks.kit.testbed import cores


@contextlib.contextmanager
def spinner(core: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {core})
            yield
        finally:
            process.kill()


def run(report: Report) -> None:
    first, second = cores()
    with pairs.nodes("a", "b") as (a, b), spinner(first), spinner(second):
        contenders = {
            "ours": (lambda: pairs.fabric(a, b), [LATENCY]),
            "Open MPI ob1": (lambda: pairs.mpi("ob1"), [LATENCY]),
            "Open MPI, yielding": (lambda: pairs.mpi("ob1", *open_mpi.yielding(True)), [LATENCY]),
            "pyzmq": (lambda: pairs.zmq("zmq"), [LATENCY]),
        }
        # The mean, because the cost is in the few messages that wait out a time slice.
        times = pairs.race(contenders, rounds=3, seconds=0.5, statistic="mean")[LATENCY]
    report.compare("8 B latency", LATENCY.unit, times.pop("ours"), times)
