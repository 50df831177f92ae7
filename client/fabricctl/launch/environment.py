"""The variables that a rank starts with."""

import os
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import nodefabric
from fabricctl import provider
from fabricctl.common import ip_of
from fabricctl.launch import messages

# Inherited from another launcher, these would lead an MPI library away from our PMI server, and torch away
# from rank 0's store.
OUTER_LAUNCHERS = ("PMI_", "PMIX_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_", "MPI_LOCAL", "TORCHELASTIC_")
TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def set_for_host(order: messages.Prepare) -> None:
    """Set the variables that all of this agent's ranks, and its private daemons, inherit."""
    # `python` should be the one that has nodefabric, even though ssh activates no virtual environment.
    paths = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
    os.environ["PATH"] = os.pathsep.join(paths if order.remote else paths[::-1])
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.environ.update(provider.VARIABLES)
    for name in [name for name in os.environ if name.startswith(OUTER_LAUNCHERS) or name in TORCH]:
        del os.environ[name]
    os.environb.update(order.exports)
    # Each folder has a `sitecustomize`, which keeps a real MPI library from making N jobs of one rank.
    shim, guard = Path(nodefabric.__file__).with_name("_mpi4py_shim"), Path(__file__).with_name("startup")
    paths = [str(shim if order.mpi4py else guard), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def for_rank(order: messages.Start, node: int, local_rank: int) -> dict[str, str]:
    """One rank's variables. `node` numbers this host's nodes. Values from `-x` overrule those for torch."""
    rank = order.ranks[node][local_rank]
    torch = (rank, order.size, local_rank, len(order.ranks[node]), order.first_node + node)
    place = {"FABRIC_JOB": order.job, "FABRIC_ROOT": order.root, "FABRIC_LOCAL_RANK": local_rank}
    place |= {"FABRIC_APPNUM": order.program_of(rank)}
    place |= dict.fromkeys(("FABRIC_RANK", "PMI_RANK"), rank)
    place |= dict.fromkeys(("FABRIC_SIZE", "PMI_SIZE"), order.size)
    defaults = dict(zip(TORCH, (*torch, *order.master), strict=True))
    return {name: str(value) for name, value in (defaults | os.environ | place).items()}


def offer_master(status: dict[str, Any]) -> tuple[str, int]:
    """An address and a free port of this host, for torch's MASTER_ADDR and MASTER_PORT.

    The address is that of the rail with the most live links. The launcher's name for the host would not do,
    since it may be only an ssh alias.
    """
    used = Counter(
        link["rail"] for peer in status["peers"] for link in peer["links"] if link["state"] == "up"
    )
    rails = [rail for rail in status["rails"] if rail["state"] == "up" and rail["kind"] in ("tcp", "udp")]
    addresses = [(ip_of(rail["address"]), used[rail["name"]]) for rail in rails]
    addresses.sort(key=lambda entry: (entry[0].is_loopback, -entry[1]))
    with socket.socket() as trial:
        trial.bind(("", 0))
        return str(addresses[0][0]) if addresses else socket.gethostname(), trial.getsockname()[1]
