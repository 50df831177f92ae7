"""Open MPI, UCX and mpi4py from conda-forge, as peers."""

import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from benchmarks import ROOT
from benchmarks.kit.report import Unavailable
from harness.daemons import until
from harness.namespaces import Rail, Testbed

PACKAGES = ["openmpi=5", "ucx", "mpi4py", "numpy", "python=3.11"]
TRANSPORTS = {
    "default": "--mca btl_tcp_if_include {nics}",  # shared memory within a node, and TCP between nodes
    "ob1": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include {nics}",
    "ucx": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any "
    "-x UCX_TLS=self,tcp -x UCX_NET_DEVICES={nics} -x UCX_MAX_RNDV_RAILS=4 -x UCX_MAX_EAGER_RAILS=4",
    "ucx-sm": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,sm",
}


@functools.cache
def prefix() -> Path:
    """The environment that $NODEFABRIC_MPI_ENV names, or else one made on first use."""
    if named := os.environ.get("NODEFABRIC_MPI_ENV"):
        return Path(named)
    made = ROOT / ".cache" / "open-mpi"
    if not (made / "bin" / "mpirun").exists():
        if not shutil.which("micromamba"):
            raise Unavailable("install micromamba, or set NODEFABRIC_MPI_ENV to an Open MPI with mpi4py")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", made, "-c", "conda-forge", *PACKAGES], check=True
        )
    return made


def yielding(yields: bool) -> tuple[str, ...]:
    return "--mca", "mpi_yield_when_idle", str(int(yields))


def python() -> str:
    return str(prefix() / "bin" / "python")


def mpirun(
    ranks: int, transport: str, *options: str, nics: str = "lo", hosts: Collection[str] = ("localhost",)
) -> list[str]:
    """The start of a command line. Ranks are left unbound, to pin themselves."""
    # With a slot for each rank, `yielding` is obeyed. With too few, Open MPI always yields.
    slots = ",".join(f"{host}:{ranks // len(hosts)}" for host in hosts)
    common = ["--allow-run-as-root", "--host", slots, "--bind-to", "none", "-n", str(ranks)]
    chosen = TRANSPORTS[transport].format(nics=nics).split()
    return [str(prefix() / "bin" / "mpirun"), *common, *chosen, *options]


def across(bed: Testbed, ranks: int, transport: str, *options: str, control: Rail) -> list[str]:
    """The same for half of the ranks on each of the hosts "a" and "b". The launcher uses `control`."""
    for host in bed.hosts.values():
        if transport == "ucx":
            host.run("mount", "-t", "sysfs", "sysfs", "/sys")  # where it looks for the NICs
        until(lambda host=host: "DOWN" not in host.run("ip", "-brief", "link"))
    agent = bed.folder / "agent"
    enter = shlex.join([*bed.hosts["b"].prefix, "unshare", "--uts", "sh", "-c"])
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} "hostname b; $*"\n')
    agent.chmod(0o755)
    options += ("--prtemca", "plm_ssh_agent", str(agent), "--prtemca", "prte_if_include", control.name)
    nics = ",".join(rail.name for rail in bed.rails if rail is not control) or control.name
    return [
        *bed.hosts["a"].prefix,
        *mpirun(ranks, transport, *options, nics=nics, hosts=control.addresses.values()),
    ]
