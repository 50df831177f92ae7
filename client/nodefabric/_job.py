"""A rank's place in its job, from whichever launcher started it, and how the ranks find each other."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from fabric_core.addresses import check_name, is_name

Environment = Mapping[str, str]

CONTEXT = 1
MAX_JOB_NAME = 100  # leaves room in an endpoint's name for the rank
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here


class Place(NamedTuple):
    job: str
    rank: int
    size: int
    root: str  # the node of rank 0; empty for this node
    root_is_host: bool = False  # a launcher's host name or IP address, which may not be the node's name

    @property
    def name(self) -> str:
        """This rank's endpoint name."""
        return self.name_of(self.rank)

    def name_of(self, rank: int) -> str:
        return f"{self.job}.{rank}"


def find_place(env: Environment = os.environ) -> Place:
    """This process's place. FABRIC_JOB and FABRIC_ROOT overrule what any launcher says."""
    # Innermost first: torchrun and mpirun are often started by srun, and inherit its variables.
    for launcher in (_fabricctl, _torchrun, _open_mpi, _hydra, _slurm):
        if place := launcher(env):
            break
    else:
        return Place(f"solo-{os.urandom(6).hex()}", 0, 1, "")
    if job := env.get("FABRIC_JOB"):
        place = place._replace(job=job)
    if root := env.get("FABRIC_ROOT"):
        place = place._replace(root=root, root_is_host=False)
        check_name(root, "node name in FABRIC_ROOT")
    if not place.job or (place.root_is_host and not place.root):
        raise ValueError(
            "this launcher does not say which job this is and where its rank 0 runs. Give every rank "
            "FABRIC_JOB (a name that no other job of yours has) and FABRIC_ROOT (the node of rank 0)."
        )
    return place._replace(job=_as_name(place.job))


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
    if env.get("GROUP_RANK") == "0":
        return Place(job, rank, size, "")
    return Place(job, rank, size, master, True)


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
    return Place(job, rank, size, host, True)


def _hydra(env: Environment) -> Place | None:
    """The mpirun of MPICH and Intel MPI."""
    if "PMI_RANK" not in env or "PMI_JOBID" in env:  # the latter is srun's PMI
        return None
    rank, size = _rank_and_size(env, "PMI_RANK", "PMI_SIZE")
    if env.get("MPI_LOCALNRANKS") == str(size):
        return Place(f"hydra-{os.getppid()}", rank, size, "")
    return Place("", rank, size, "", True)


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
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "")
    if env.get("SLURM_NODEID") == "0":
        return Place(job, rank, size, "")
    return Place(job, rank, size, _first_host(hosts), True)


def _rank_and_size(env: Environment, rank_name: str, size_name: str) -> tuple[int, int]:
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


def gather_addresses(engine: Any, place: Place, timeout: float | None = None) -> list[str]:
    """Every rank's address. Each rank writes to rank 0, which answers once it has heard from all."""
    if place.rank:
        root = engine.contact(f"{place.root}/{place.name_of(0)}" if place.root else place.name_of(0))
        _finish(engine, engine.send(root, b"", place.rank, CONTEXT))
        return str(_finish(engine, engine.receive(root, 0, CONTEXT)).data, "ascii").split()
    contacts = {0: engine.contact(place.name)}
    while len(contacts) < place.size:
        hello = _finish(engine, engine.receive(None, -1, CONTEXT))
        contacts[hello.tag] = hello.contact
    addresses = [contacts[rank].address for rank in range(place.size)]
    table = " ".join(addresses).encode()
    for request in [engine.send(contacts[rank], table, 0, CONTEXT) for rank in range(1, place.size)]:
        _finish(engine, request)
    return addresses


def _finish(engine: Any, request: Any) -> Any:
    engine.wait(request)
    if request.error is not None:
        raise request.error
    return request
