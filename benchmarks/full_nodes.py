"""Real MPI programs on two nodes with a rank on every core, beside their library's own TCP.

All of it takes long, so `--only` chooses among the settings and the programs: `--only plain,lammps`.
With `--plots DIR`, the whole programs' ratios are drawn in DIR/whole-programs.png.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from benchmarks import PROGRAMS
from benchmarks.kit import applications, real_mpi
from benchmarks.kit.applications import Outcome, Run
from benchmarks.kit.full_nodes import PLAIN, UDP, FullNodes, full_nodes, printed_figures
from benchmarks.kit.report import MICROSECONDS, MILLISECONDS, Plot, Report, Rounds, Unavailable
from benchmarks.unequal_rails import SPEEDS
from fabricctl import provider
from harness.namespaces import links_of

ROUNDS: Final = 3
PEER: Final = "its own TCP"
SETTINGS: Final[dict[str, dict[str, Any]]] = {
    "encrypted": {},
    "plain": PLAIN,
    "udp": UDP,
    "unequal": {"mbit": SPEEDS},
}
# The settings that the plot shows, with their labels.
PLOTTED: Final = {"encrypted": "default (encrypted)", "plain": "plain"}
# The most that a ratio of times may be.
GOALS: Final = {
    "LAMMPS, Lennard-Jones, 500 atoms": {"encrypted": 1.1, "plain": 1.0, "udp": 2.7},
    "LAMMPS, Lennard-Jones, 4,000 atoms": {"encrypted": 1.1, "plain": 1.05, "udp": 1.6},
    "HPCC 1000, HPL": {"encrypted": 1.1, "plain": 1.05},
    "HPCC 1000, FFT": {"encrypted": 1.3, "plain": 1.1, "unequal": 0.6},
    "HPCC 1000, PTRANS": {"encrypted": 1.6, "plain": 1.1, "unequal": 0.5},
    "HPCC 1000, RandomAccess": {"encrypted": 1.1, "plain": 1.0, "udp": 5.0},
    "8 B hop": {"encrypted": 1.0, "plain": 0.85, "udp": 5.0},
    "8 B in a stream": {"encrypted": 0.3, "plain": 0.25},
    "1 MiB in a stream": {"encrypted": 2.2, "plain": 1.05},
}
# Two figures of programs/patterns.c, with goals of their own in the settings that have direct links.
SECOND_SEND: Final = "delay of the second send before computing"
DAEMON: Final = "the busier daemon during the hops"


def patterns(nodes: FullNodes) -> Run:
    """On MPICH, whose own TCP is libfabric's provider for it."""
    mpi, folder = real_mpi.library("mpich"), nodes.folder()
    command = mpi.build(PROGRAMS / "patterns.c"), *(daemon.pid for daemon in nodes.daemons)
    return lambda ours: Outcome(printed_figures(nodes.mpich(mpi, ours, folder, *command)))


WORKS: Final[dict[str, Callable[[FullNodes], Run]]] = {
    "lammps": lambda nodes: applications.lammps(
        nodes, ("Lennard-Jones", "lj", 5, 4000), ("Lennard-Jones", "lj", 10, 700)
    ),
    "lammps-solids": lambda nodes: applications.lammps(
        nodes, ("copper", "copper", 6, 1000), ("silicon", "silicon", 4, 2500)
    ),
    "gromacs": applications.gromacs,
    "espresso": applications.espresso,
    "scalapack": applications.scalapack,
    "hpcc-600": partial(applications.hpcc, order=600, block=32, grid=(2, 1)),
    "hpcc": partial(applications.hpcc, order=1000, block=80, grid=(1, 2)),
    "hpcc-1300": partial(applications.hpcc, order=1300, block=128, grid=(1, 2)),
    "patterns": patterns,
}


def record(report: Report, setting: str, times: dict[str, tuple[Rounds, Rounds]]) -> None:
    direct = setting in ("encrypted", "plain")
    for what, (ours, theirs) in times.items():
        if what == DAEMON:
            report.figure(what, [100 * share for share in ours], "%", at_most=5 if direct else None)
            continue
        goal = {"at_most": GOALS[what][setting]} if setting in GOALS.get(what, ()) else {}
        report.compare(
            what, MILLISECONDS if min(theirs) > 1e-3 else MICROSECONDS, ours, {PEER: theirs}, **goal
        )
        if what == SECOND_SEND and direct:
            report.figure("... by itself", [1e6 * delay for delay in ours], "µs", at_most=200)


def measure(report: Report, setting: str, nodes: FullNodes, works: list[str]) -> dict[str, Rounds]:
    """Returns the whole programs' ratios, round by round."""
    rounds, carried, ratios = report.rounds or ROUNDS, [], {}
    for work in works:
        before = nodes.carried()
        try:
            times = applications.race(WORKS[work](nodes), rounds)
        except Unavailable as reason:
            print(f"  {work} is not run: {reason}")
            continue
        carried.append((nodes.carried() - before) / rounds)
        record(report, setting, times)
        if work != "patterns":
            ratios |= {what: list(map(operator.truediv, *both)) for what, both in times.items()}
    if carried:  # so a job that went past the fabric cannot pass for a fast one
        report.figure("the least that the fabric carried in a round", min(carried) / 1e6, "MB", at_least=1)
    return ratios


def run(report: Report) -> None:
    if trouble := provider.trouble():
        raise Unavailable(trouble)
    settings, works = report.choose(SETTINGS, WORKS)
    series = {}
    for setting in settings:
        with full_nodes(**SETTINGS[setting]) as (bed, daemons), report.section(setting):
            if {link["encrypted"] for link in links_of(daemons[0])} != {setting != "plain"}:
                raise RuntimeError(f"the links are not as configured: {links_of(daemons[0])}")
            ratios = measure(report, setting, FullNodes(bed, daemons), works)
        if ratios and setting in PLOTTED:
            series[PLOTTED[setting]] = ratios
    if series:
        label = "time, as a ratio to the MPI library's own TCP (less is better)"
        report.plots.append(Plot("whole-programs", label, series))
