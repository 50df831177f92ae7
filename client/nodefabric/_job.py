"""A rank's place in its job, from whichever launcher started it, and how the ranks find each other."""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from fabric_core.addresses import check_name, is_name
from nodefabric._control import request
from nodefabric._core import ANY, Contact, Core, Request
from nodefabric._errors import FabricError, PeerLost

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


def gather_addresses(core: Core, place: Place, timeout: float | None = None) -> list[str]:
    """Every rank's address. Each rank writes to rank 0, which answers once it has heard from all.

    Raises `PeerLost` if `timeout` seconds pass in which no missing rank turns up.
    """
    root = place.root
    if place.root_is_host and place.size > 1:
        root = request("locate", socket=core.socket, timeout=60, host=root)["node"]
    if place.rank:
        return _report(core, place, f"{root}/{place.name_of(0)}" if root else place.name_of(0), timeout)
    own = core.contact(place.name)
    node = own.address.partition("/")[0]
    if place.size > 1 and root not in ("", node):
        raise FabricError(
            f'rank 0 is on node "{node}", but the other ranks will look for it on "{root}". '
            f"Give every rank FABRIC_ROOT={node}"
        )
    others = _hear_all(core, place, timeout)
    addresses = [own.address, *(contact.address for contact in others)]
    table = zlib.compress(" ".join(addresses).encode())
    for sent in [core.send(contact, table, 0, CONTEXT) for contact in others]:
        _finish(core, sent, "join(): answering a rank")
    return addresses


def _report(core: Core, place: Place, address: str, timeout: float | None) -> list[str]:
    root, began = core.contact(address), time.monotonic()
    while True:
        hello = core.send(root, b"%d" % place.size, place.rank, CONTEXT, synchronous=True)
        try:
            _finish(core, hello, "join(): waiting for rank 0")
            break
        except PeerLost:
            # When a job joins twice, the endpoint that ended may have been rank 0's first.
            if timeout is not None and time.monotonic() - began >= timeout:
                raise
            time.sleep(0.02)
    table = _finish(core, core.receive(root, 0, CONTEXT), "join(): waiting for rank 0 to hear from all")
    return zlib.decompress(table.data).decode().split()


def _hear_all(core: Core, place: Place, timeout: float | None) -> list[Contact]:
    """The other ranks, in order."""
    heard: dict[int, Contact] = {}
    while len(heard) < place.size - 1:
        hello = core.receive(None, ANY, CONTEXT)
        label = hello.label = f"join(): {len(heard) + 1} of {place.size} ranks are here"
        if not core.wait(hello, timeout) and core.cancel(hello):
            missing = list(islice((rank for rank in range(1, place.size) if rank not in heard), 8))
            raise PeerLost(
                f"only {len(heard) + 1} of the {place.size} ranks of job {place.job} have joined, and "
                f"no more came in {timeout} s. Among the missing: {', '.join(map(str, missing))}",
                place.name_of(missing[0]),
            )
        size = bytes(_finish(core, hello, label).data).decode(errors="replace")
        assert hello.contact is not None
        if size != str(place.size) or hello.tag in heard or not 0 < hello.tag < place.size:
            raise FabricError(
                f"{hello.contact.address} joins as rank {hello.tag} of {size:.20}, which does not fit "
                f"this job of {place.size} ranks. Do two jobs have the name {place.job}?"
            )
        heard[hello.tag] = hello.contact
    return [heard[rank] for rank in range(1, place.size)]


def _finish(core: Core, started: Request, label: str) -> Request:
    started.label = label
    core.wait(started)
    if started.error is not None:
        raise started.error
    return started
