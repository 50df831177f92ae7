"""MPI's puts, gets and atomics on two full nodes, beside each library's own TCP.

`--only` chooses among the settings and the libraries: `--only plain,mpich`.
"""

from functools import partial
from typing import Final

from benchmarks import PROGRAMS
from benchmarks.kit import real_mpi
from benchmarks.kit.full_nodes import PLAIN, UDP, FullNodes, full_nodes, printed_figures
from benchmarks.kit.report import MICROSECONDS, Report
from harness.mpi import Library

ROUNDS: Final = 3
LIBRARIES: Final = {"mpich": "MPICH", "openmpi": "Open MPI"}
SETTINGS: Final = {"plain": PLAIN, "udp": UDP}
# The most that a ratio of times may be, on a plain link.
GOALS: Final = {"8 B put": 1.0, "8 B get": 1.0, "fetch-and-add": 1.0, "1 MiB put": 1.1, "1 MiB get": 1.1}
WHILE_COMPUTING: Final = 10.0


def times(nodes: FullNodes, mpi: Library, ours: bool, target: str) -> dict[str, float]:
    start = nodes.mpich if mpi.name == "mpich" else nodes.open_mpi_5
    return printed_figures(start(mpi, ours, nodes.folder(), mpi.build(PROGRAMS / "one_sided.c"), target))


def race(report: Report, nodes: FullNodes, name: str, judged: bool) -> None:
    job = partial(times, nodes, real_mpi.library(name))
    rounds = [
        (job(True, "waits"), job(False, "waits"), job(True, "computes"))
        for _ in range(report.rounds or ROUNDS)
    ]
    for what, most in GOALS.items():
        ours, theirs, computing = ([each[side][what] for each in rounds] for side in range(3))
        goal = {"at_most": most} if judged else {}
        report.compare(f"{LIBRARIES[name]}, {what}", MICROSECONDS, ours, {"its own TCP": theirs}, **goal)
        report.compare(
            "... while the target computes",
            MICROSECONDS,
            computing,
            {"while it waits": ours},
            at_most=WHILE_COMPUTING,
        )


def run(report: Report) -> None:
    settings, libraries = report.choose(SETTINGS, LIBRARIES)
    for setting in settings:
        with full_nodes(**SETTINGS[setting]) as (bed, daemons), report.section(setting):
            nodes = FullNodes(bed, daemons)
            for name in libraries:
                before = nodes.carried()
                race(report, nodes, name, judged=setting == "plain")
                # So a job that went past the fabric cannot pass for a fast one.
                report.figure("the fabric carried", (nodes.carried() - before) / 1e6, "MB", at_least=10)
