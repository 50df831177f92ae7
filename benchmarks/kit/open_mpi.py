"""Open MPI, UCX and mpi4py from conda-forge, as peers."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks import ROOT
from benchmarks.kit.report import Unavailable

PACKAGES = ["openmpi=5", "ucx", "mpi4py", "numpy", "python=3.11"]
TRANSPORTS = {
    "ob1": "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
    "ucx": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any "
    "-x UCX_TLS=self,tcp -x UCX_NET_DEVICES=lo",
    "sm": "--mca pml ob1 --mca btl self,sm",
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


def python() -> str:
    return str(prefix() / "bin" / "python")


def mpirun(ranks: int, transport: str, *options: str) -> list[str]:
    """The start of a command line. Ranks are left unbound, to pin themselves."""
    common = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    return [str(prefix() / "bin" / "mpirun"), *common, *TRANSPORTS[transport].split(), *options]
