"""C programs on MPICH and Open MPI, through the provider or past it."""

import os
import re

import psutil

from benchmarks import PROGRAMS
from benchmarks.kit import pairs
from benchmarks.kit.report import Unavailable
from benchmarks.kit.testbed import cores
from fabricctl import provider
from harness.ctl import FABRICCTL
from harness.daemons import Daemon
from harness.mpi import MODEST, Library, Missing

FABRIC = provider.VARIABLES
TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
SHARED_MEMORY = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}


def library(name: str) -> Library:
    if trouble := provider.trouble():
        raise Unavailable(trouble)
    try:
        return Library(name)
    except Missing as lack:
        raise Unavailable(f"it needs {lack}") from None


def command(
    name: str, variables: dict[str, str], daemons: list[Daemon], ranks: int, source: str
) -> list[str]:
    """Under the library's own launcher, with half of the ranks on each of two daemons, and of two cores."""
    mpi, settings = library(name), map("=".join, (MODEST | variables).items())
    return ["env", *settings, *mpi.command(daemons, ranks, mpi.build(PROGRAMS / source), cores=cores())]


def pair(name: str, variables: dict[str, str], daemons: list[Daemon]) -> pairs.Pair:
    return pairs.Pair(command(name, variables, daemons, 2, "pair.c"))


class RunPair(pairs.Pair):
    """MPICH under `fabricctl run --nodes 2`, each node on a core."""

    def __init__(self, variables: dict[str, str]) -> None:
        exports = [f"-x{name}={value}" for name, value in variables.items()]
        program = library("mpich").build(PROGRAMS / "pair.c")
        super().__init__([*FABRICCTL, "run", "-n", "2", "--nodes", "2", *exports, str(program)])

    def __enter__(self) -> pairs.Pair:
        super().__enter__()
        for process in psutil.Process(self.processes[0].pid).children(recursive=True):
            if node := re.search(
                r"node(\d)\.", process.environ().get("FABRIC_SOCKET", "") + process.cmdline()[-1]
            ):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {cores()[int(node[1])]})
        return self
