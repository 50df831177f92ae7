"""C programs on MPICH and Open MPI, through the provider or past it."""

from benchmarks import PROGRAMS
from benchmarks.kit import pairs
from benchmarks.kit.report import Unavailable
from benchmarks.kit.testbed import cores
from fabricctl import provider
from harness.daemons import Daemon
from harness.mpi import MODEST, Library, Missing

FABRIC = provider.VARIABLES
TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
SHARED_MEMORY = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}


def command(
    name: str, variables: dict[str, str], daemons: list[Daemon], ranks: int, source: str
) -> list[str]:
    """Half of the ranks on each of two daemons, and of two cores."""
    try:
        library = Library(name)
    except Missing as lack:
        raise Unavailable(f"it needs {lack}") from None
    if trouble := provider.trouble():
        raise Unavailable(trouble)
    settings = map("=".join, (MODEST | variables).items())
    return [
        "env",
        *settings,
        *library.command(daemons, ranks, library.build(PROGRAMS / source), cores=cores()),
    ]


def pair(name: str, variables: dict[str, str], daemons: list[Daemon]) -> pairs.Pair:
    return pairs.Pair(command(name, variables, daemons, 2, "pair.c"))
