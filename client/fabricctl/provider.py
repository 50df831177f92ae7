"""The variables that make MPI libraries use the libfabric provider, and checks that they can."""

import contextlib
import ctypes
import mmap
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Final

PROVIDER: Final = Path(str(files("nodefabric")), "libnodefabric-fi.so")
BUILD_IT: Final = (
    "Install libfabric's headers (Debian's libfabric-dev, or libfabric from conda-forge), and then "
    "install nodefabric again"
)
LAUNCHERS: Final = ("mpiexec", "mpirun")
# Open MPI passes to other hosts only the variables that this one lists.
PASSED_ON: Final = "PMIX_MCA_pmdl_ompi_include_envars"

# These leave each library no other transport, so that a job which cannot use the provider fails.
VARIABLES: Final = {
    "FI_PROVIDER_PATH": str(PROVIDER.parent),
    "FI_PROVIDER": "nodefabric",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "MPIR_CVAR_NEMESIS_NETMOD": "ofi",
    "I_MPI_OFI_PROVIDER": "nodefabric",
    # This is Intel MPI's documented default. But unless it is set, a job on one node opens no endpoint, and
    # `fabricctl why` cannot see it.
    "I_MPI_FABRICS": os.environ.get("I_MPI_FABRICS") or "shm:ofi",
    "OMPI_MCA_pml": "cm",
    "OMPI_MCA_mtl": "ofi",
    "OMPI_MCA_mtl_ofi_provider_include": "nodefabric",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_btl": "self,ofi",
    "OMPI_MCA_coll_hcoll_enable": "0",
    PASSED_ON: "OMPI_*,FI_PROVIDER*,FABRIC_JOB",
}
# Debian's MPICH is built with UCX alone, and would ignore the variables above. This invalid value makes
# MPICH's UCX netmod fail, and nothing else reads it.
NO_UCX_NETMOD: Final = {"MPIR_CVAR_CH4_UCX_MAX_VNIS": "-2"}

_MPI_LIBRARY: Final = re.compile(r"/.*/lib(?:mpi|mpich|mpi_abi)\.so[.\d]*")
# Strings that show that a library uses libfabric: the call, or a parameter of a built-in copy. The
# look-behind skips "**ofi_getinfo", the name of an error that every MPICH has.
_LIBFABRIC: Final = (rb"fi_getinfo\0(?<!\*\*ofi_getinfo\0)", rb"provider_path\0")
_SESSION_INIT: Final = (rb"MPI_Session_init\0", rb"mpi_session_init_")  # from C, and from Fortran


def for_any_launcher(socket: str | None) -> dict[str, str]:
    """The variables for ranks that another launcher starts, whose libraries we cannot check as they start."""
    named = (
        {"FABRIC_SOCKET": os.path.abspath(socket), PASSED_ON: f"{VARIABLES[PASSED_ON]},FABRIC_SOCKET"}
        if socket
        else {}
    )
    return VARIABLES | NO_UCX_NETMOD | named


def trouble() -> str:
    """Why the provider would not load, and the fix. Empty if it loads."""
    if not PROVIDER.exists():
        return (
            f"this nodefabric was built without its libfabric provider, which MPI programs need. {BUILD_IT}"
        )
    try:
        ctypes.CDLL(str(PROVIDER))
    except OSError as error:
        return f"the libfabric provider does not load: {error}. Install nodefabric again, on this machine"
    return ""


def trouble_with_command(command: Sequence[str]) -> str:
    """Why the MPI programs in a command, or else its launcher's library, cannot use the fabric; or ""."""
    libraries = [library for word in command for library in _linked(word)]
    launcher = shutil.which(command[0])
    if not libraries and launcher and os.path.basename(launcher).startswith(LAUNCHERS):
        libraries = _beside(Path(launcher).resolve())
    return _trouble_with(libraries)


def slurm_plugins(words: Sequence[str]) -> tuple[str, ...]:
    """Slurm's MPI plugins that suit an MPI program among the words, or else the `mpiexec` on the path."""
    libraries = [library for word in words for library in _linked(word)]
    if not libraries and (launcher := shutil.which("mpiexec")):
        libraries = _beside(Path(launcher).resolve())
    with contextlib.suppress(OSError, ValueError, IndexError):
        if _holds(libraries[0], rb"libopen-rte"):  # up to Open MPI 4
            return "pmix", "pmi2"
        needs_pmix = _holds(libraries[0], b"ompi_mpi_comm_world") or b"libpmix.so" in _ldd(libraries[0])
        return ("pmix",) if needs_pmix else ("pmi2",)
    return ()


def trouble_with_process(pid: int) -> str:
    """Why the MPI library that a process has loaded cannot use the fabric, or ""."""
    return _trouble_with(_loaded_by(pid))


def needs_every_rank(pid: int) -> bool:
    """Whether the process's MPI library will wait for all of the job's ranks, perhaps unseen by PMI.

    The exception is a program that uses MPI sessions, which may involve only some ranks. That takes PMI's
    group barriers, which MPICH 5.0 uses only through a separate libpmi.
    """
    with contextlib.suppress(OSError):
        if b"/libpmi.so" in Path(f"/proc/{pid}/maps").read_bytes():
            return not any(_holds(Path(f"/proc/{pid}/exe"), call) for call in _SESSION_INIT)
    return bool(_loaded_by(pid))


def _loaded_by(pid: int) -> list[Path]:
    """The process's MPI libraries, or its program if that has MPICH built in."""
    try:
        program = Path(f"/proc/{pid}/exe")
        libraries = _named_in(Path(f"/proc/{pid}/maps").read_bytes())
        return [program] if not libraries and _holds(program, b"MPIR_CVAR_") else libraries
    except OSError:  # the process has ended, or we may not inspect it
        return []


def _named_in(listing: bytes) -> list[Path]:
    return [Path(name) for name in _MPI_LIBRARY.findall(os.fsdecode(listing))]


def _trouble_with(libraries: Iterable[Path]) -> str:
    distinct = {library.resolve() for library in libraries}
    for library in distinct:
        if not _has_libfabric(library):
            return (
                f"{library} was built without libfabric, so it cannot use the fabric. Use MPICH built with "
                "--with-device=ch4:ofi or Open MPI built with --with-ofi, such as conda-forge's"
            )
    return trouble() if distinct else ""


def _linked(word: str) -> Iterator[Path]:
    program = shutil.which(word)
    if program and os.access(program, os.R_OK):
        yield from _named_in(_ldd(program))


def _ldd(file: str | Path) -> bytes:
    if not shutil.which("ldd"):
        return b""
    return subprocess.run(["ldd", "--", file], stdin=subprocess.DEVNULL, capture_output=True).stdout


def _beside(launcher: Path) -> list[Path]:
    """The MPI libraries installed with a launcher.

    Debian keeps MPICH and Open MPI in one folder, so there the launcher's name tells which is meant.
    """
    prefix = launcher.parent.parent
    debians = prefix.glob("lib/*-linux-*/libmpich.so.*") if launcher.name.endswith(".hydra") else ()
    return list(prefix.glob("lib*/libmpi.so.*")) or list(debians)


def _has_libfabric(library: Path) -> bool:
    """Whether libfabric is linked, built in, or in an Open MPI component. True if the file is unreadable."""
    try:
        return any(_holds(library, sign) for sign in _LIBFABRIC) or (
            _holds(library, b"ompi_mpi_comm_world") and any(library.parent.glob("openmpi*/**/mca_mtl_ofi.so"))
        )
    except (OSError, ValueError):
        return True


def _holds(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        return re.search(pattern, image) is not None
