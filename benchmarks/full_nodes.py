"""Real MPI programs on two nodes with a rank on every core, beside their library's own TCP.

All of it takes long, so `--only` chooses among the settings and the programs: `--only plain,lammps`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

from benchmarks import PROGRAMS
from benchmarks.kit import applications, real_mpi
from benchmarks.kit.applications import Outcome, Run
from benchmarks.kit.full_nodes import FullNodes, full_nodes
from benchmarks.kit.report import MICROSECONDS, MILLISECONDS, Report, Unavailable
from benchmarks.unequal_rails import SPEEDS
from fabricctl import provider
from harness.namespaces import links_of

ROUNDS: Final = 3
PEER: Final = "its own TCP"
SETTINGS: Final[dict[str, dict[str, Any]]] = {
    "encrypted": {},
    "plain": {"encryption": "off"},
    "udp": {"rails": [{"name": "r0", "interface": "r0", "kind": "udp"}]},
    "unequal": {"mbit": SPEEDS},
}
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
# Of programs/patterns.c. These two have goals of their own, wherever direct links can be had.
SECOND_SEND: Final = "delay of the second send before computing"
DAEMON: Final = "the busier daemon during the hops"


def patterns(nodes: FullNodes) -> Run:
    """On MPICH, whose own TCP is libfabric's provider for it."""
    mpi, folder = real_mpi.library("mpich"), nodes.folder()
    command = mpi.build(PROGRAMS / "patterns.c"), *(daemon.pid for daemon in nodes.daemons)

    def run(ours: bool) -> Outcome:
        lines = [line.split(" = ") for line in nodes.mpich(mpi, ours, folder, *command).splitlines()]
        return Outcome({line[0]: float(line[1]) for line in lines if len(line) == 2})

    return run


WORKS: Final[dict[str, Callable[[FullNodes], Run]]] = {
    "lammps": lambda nodes: applications.lammps(
        nodes, ("Lennard-Jones", "lj", 5, 4000), ("Lennard-Jones", "lj", 10, 700)
    ),
    "lammps-solids": lambda nodes: applications.lammps(
        nodes, ("copper", "copper", 6, 1000), ("silicon", "silicon", 4, 2500)
    ),
    "hpcc": partial(applications.hpcc, order=1000, block=80, grid=(1, 2)),
    "hpcc-600": partial(applications.hpcc, order=600, block=32, grid=(2, 1)),
    "hpcc-1300": partial(applications.hpcc, order=1300, block=128, grid=(1, 2)),
    "gromacs": applications.gromacs,
    "espresso": applications.espresso,
    "scalapack": applications.scalapack,
    "patterns": patterns,
}


def race(report: Report, setting: str, nodes: FullNodes, run: Run) -> int:
    """Returns the bytes that the fabric carried for one of its jobs."""
    before = nodes.carried()
    rounds = [(run(True), run(False)) for _ in range(report.rounds or ROUNDS)]
    if len({outcome.result for both in rounds for outcome in both}) > 1:
        raise RuntimeError(f"the results of {', '.join(rounds[0][0].seconds)} differ from run to run")
    for what in rounds[0][0].seconds:
        ours, theirs = ([both[side].seconds[what] for both in rounds] for side in (0, 1))
        direct = setting in ("encrypted", "plain")
        if what == DAEMON:
            report.figure(what, [100 * share for share in ours], "%", at_most=5 if direct else None)
            continue
        goal = {"at_most": GOALS[what][setting]} if setting in GOALS.get(what, ()) else {}
        report.compare(
            what, MILLISECONDS if min(theirs) > 1e-3 else MICROSECONDS, ours, {PEER: theirs}, **goal
        )
        if what == SECOND_SEND and direct:
            report.figure("... by itself", [1e6 * delay for delay in ours], "µs", at_most=200)
    return (nodes.carried() - before) // len(rounds)


def run(report: Report) -> None:
    if trouble := provider.trouble():
        raise Unavailable(trouble)
    settings, works = report.choose(SETTINGS, WORKS)
    for setting in settings:
        with full_nodes(**SETTINGS[setting]) as (bed, daemons), report.section(setting):
            if {link["encrypted"] for link in links_of(daemons[0])} != {setting != "plain"}:
                raise RuntimeError(f"the links are not as configured: {links_of(daemons[0])}")
            nodes, carried = FullNodes(bed, daemons), []
            for work in works:
                try:
                    carried.append(race(report, setting, nodes, WORKS[work](nodes)))
                except Unavailable as reason:
                    print(f"  {work} is not run: {reason}")
            if carried:  # so a job that went past the fabric cannot pass for a fast one
                report.figure(
                    "the least that the fabric carried in a round", min(carried) / 1e6, "MB", at_least=1
                )
