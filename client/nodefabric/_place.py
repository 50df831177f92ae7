"""A rank's place in its job, from whichever launcher started it."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from fabric_core.addresses import check_name, is_name

Environment = Mapping[str, str]

MAX_JOB_NAME = 100  # leaves room in an endpoint's name for the rank
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here

# Launchers that give a rank and perhaps a size, but not the rest of a place.
_RANK_AND_SIZE = {
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "PMIX_RANK": "",
    "PALS_RANKID": "",
    "ALPS_APP_PE": "",
}
RANK_VARIABLES = ("FABRIC_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", *_RANK_AND_SIZE)
JOB_VARIABLES = ("FABRIC_JOB", "WORLD_SIZE", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_STEP_ID")


class Place(NamedTuple):
    job: str
    rank: int
    size: int
    root: str  # the node of rank 0; empty for this node
    root_is_host: bool = False  # a launcher's host name or IP address, which may not be the node's name
    spread: bool = False  # the launcher has ranks on other machines

    @property
    def name(self) -> str:
        """This rank's endpoint name."""
        return self.name_of(self.rank)

    def name_of(self, rank: int) -> str:
        return f"{self.job}.{rank}"


def find_place(env: Environment = os.environ) -> Place:
    """What the variables say. FABRIC_JOB and FABRIC_ROOT overrule any launcher."""
    # Innermost first: torchrun and mpirun are often started by srun, and inherit its variables.
    for launcher in (_fabricctl, _torchrun, _open_mpi, _hydra, _other, _slurm, _torch_without_master):
        if place := launcher(env):
            break
    else:
        return alone()
    if job := env.get("FABRIC_JOB"):
        place = place._replace(job=job)
    if root := env.get("FABRIC_ROOT"):
        place = place._replace(root=root, root_is_host=False)
        check_name(root, "node name in FABRIC_ROOT")
    if not place.job or (place.root_is_host and not place.root):
        if place.size == 1:
            return alone()
        raise ValueError(
            "this launcher does not say which job this is and where its rank 0 runs. Give every rank "
            "FABRIC_JOB (a name that no other job of yours has) and FABRIC_ROOT (the node of rank 0)."
        )
    return place._replace(job=_as_name(place.job))


def needs_other_nodes(env: Environment = os.environ) -> bool:
    """Whether this process is known to be part of a job that one machine's daemon cannot carry."""
    with contextlib.suppress(ValueError):  # torch and Dask have their own ways to meet
        return bool(env.get("FABRIC_ROOT")) or find_place(env).spread
    return False


def alone() -> Place:
    return Place(f"solo-{os.urandom(6).hex()}", 0, 1, "")


def _fabricctl(env: Environment) -> Place | None:
    if "FABRIC_RANK" not in env:
        return None
    return Place("", *_rank_and_size(env, "FABRIC_RANK", "FABRIC_SIZE"), "")


def _torchrun(env: Environment) -> Place | None:
    if not all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None
    rank, size = _rank_and_size(env, "RANK", "WORLD_SIZE")
    master = env["MASTER_ADDR"]
    # No two running jobs can share a master's address and port.
    job = f"torch-{master}-{env.get('MASTER_PORT', '')}"
    here = master.startswith("127.") or master in ("localhost", "::1", os.uname().nodename)
    spread = env.get("LOCAL_WORLD_SIZE", str(size if here else 1)) != str(size)
    if env.get("GROUP_RANK") == "0":
        return Place(job, rank, size, "", spread=spread)
    return Place(job, rank, size, master, True, spread)


def _torch_without_master(env: Environment) -> Place | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    return Place("", *_rank_and_size(env, "RANK", "WORLD_SIZE"), "", True)


def _open_mpi(env: Environment) -> Place | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size = _rank_and_size(env, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    if env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):
        return Place(job, rank, size, "")
    # Open MPI does not say where rank 0 is. Most often it is beside mpirun, and rank 0 checks that.
    mpirun = re.fullmatch(r"\w+-(.+)-\d+@\d+", job) or re.search(
        r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", "")
    )
    host = _first_host(env.get("SLURM_JOB_NODELIST", "")) or (mpirun[1] if mpirun else "")
    return Place(job, rank, size, host, True, True)


def _hydra(env: Environment) -> Place | None:
    """The mpiexec of MPICH and Intel MPI. Under Slurm, the tasks are its proxies, one on each host."""
    given = [name for name in ("PMI_ID", "PMI_RANK") if name in env]
    if "MPI_LOCALNRANKS" not in env or not given:
        return None
    # With -pmi-port it sets only PMI_ID, and any PMI_SIZE is an outer launcher's.
    rank, size = _rank_and_size(env, given[0], "PMI_SIZE" if given[0] == "PMI_RANK" else "")
    mpiexec = _hydra_address()
    if env["MPI_LOCALNRANKS"] == str(size):
        return Place(f"hydra-{mpiexec or os.getppid()}", rank, size, "")
    job = mpiexec or _slurm_step(env)
    host = _first_slurm_host(env) or mpiexec.rpartition(":")[0]  # a guess, which rank 0 checks
    return Place(job and f"hydra-{job}", rank, size, host, True, True)


def _hydra_address() -> str:
    """Hydra names no job, but the proxy on each host is told the `host:port` of the one mpiexec."""
    import psutil

    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error, ValueError, IndexError):
            words = ancestor.cmdline()
            if "pmi_proxy" in words[0]:
                return words[words.index("--control-port") + 1]
    return ""


def _other(env: Environment) -> Place | None:
    for rank_name, size_name in _RANK_AND_SIZE.items():
        if rank_name in env and not _set_by_srun(env, rank_name, size_name):
            rank, size = _rank_and_size(env, rank_name, size_name if size_name in env else "")
            return Place(env.get("PMIX_NAMESPACE", ""), rank, size, "", True)
    return None


def _set_by_srun(env: Environment, rank_name: str, size_name: str) -> bool:
    """srun's MPI plugins repeat its numbers under other launchers' names."""
    task = _slurm(env)
    return (
        task is not None
        and rank_name != "PMI_ID"
        and env[rank_name] == str(task.rank)
        and env.get(size_name, str(task.size)) == str(task.size)
        and env.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
    )


def _slurm(env: Environment) -> Place | None:
    if "SLURM_PROCID" not in env:
        return None
    # A batch script or an interactive shell has a task's variables, but no other task runs beside it.
    step = env.get("SLURM_STEP_ID", "")
    if int(step) % (1 << 32) >= _FIRST_SPECIAL_STEP if step else env.get("ENVIRONMENT") == "BATCH":
        return None
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    rank, size = _rank_and_size(env, "SLURM_PROCID", tasks)
    job = f"slurm-{env.get('SLURM_JOB_ID', '')}-{step}"
    spread = env.get("SLURM_STEP_NUM_NODES", "1") != "1" or env.get("SLURM_NODEID", "0") != "0"
    if env.get("SLURM_NODEID") == "0":
        return Place(job, rank, size, "", spread=spread)
    return Place(job, rank, size, _first_slurm_host(env), True, spread)


def _slurm_step(env: Environment) -> str:
    return f"{env.get('SLURM_JOB_ID', '')}-{env['SLURM_STEP_ID']}" if "SLURM_STEP_ID" in env else ""


def _first_slurm_host(env: Environment) -> str:
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "")
    return _first_host(hosts)


def _rank_and_size(env: Environment, rank_name: str, size_name: str) -> tuple[int, int]:
    """With no `size_name`, only the user can tell the size."""
    if not size_name and "FABRIC_SIZE" not in env:
        raise ValueError(
            f"the launcher has set {rank_name}={env[rank_name]!r}, but does not say how many ranks there "
            "are. Start the job with `fabricctl run`, or give every rank FABRIC_SIZE, FABRIC_JOB (a name "
            "that no other job of yours has) and FABRIC_ROOT (the node of rank 0)."
        )
    size_name = size_name or "FABRIC_SIZE"
    rank, size = env[rank_name], env.get(size_name, "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(
            f"{rank_name}={rank!r} and {size_name}={size!r} are no place in a job: "
            "both must be whole numbers, and ranks count from 0"
        )
    return int(rank), int(size)


def _first_host(hosts: str) -> str:
    """The first name in a Slurm host list such as `rack[1-2]n[07,09-12],login`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _as_name(job: str) -> str:
    """`job`, made fit for an endpoint's name and still distinct from other jobs."""
    if is_name(job) and len(job) <= MAX_JOB_NAME:
        return job
    legible = re.sub(r"[^A-Za-z0-9._-]", "-", job)[: MAX_JOB_NAME - 9]
    return f"{legible}-{zlib.crc32(os.fsencode(job)):08x}"
