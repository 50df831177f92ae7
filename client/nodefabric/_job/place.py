"""A rank's place in its job, from whichever launcher started it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from nodefabric._libnf.attaching import rank_variables, read_place

Environment = Mapping[str, str]

RANK_VARIABLES = rank_variables()
JOB_VARIABLES = ("FABRIC_JOB", "WORLD_SIZE", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_STEP_ID")


class Place(NamedTuple):
    """Which rank of which job a process is, and where to find rank 0."""

    job: str
    rank: int
    size: int
    root: str  # the node of rank 0; empty for this node
    # `root` is a launcher's host name or IP address, which may not be the node's name.
    root_is_host: bool = False
    spread: bool = False  # the launcher has ranks on other machines

    @property
    def name(self) -> str:
        """This rank's endpoint name."""
        return self.name_of(self.rank)

    def name_of(self, rank: int) -> str:
        return f"{self.job}.{rank}"


def find_place(env: Environment = os.environ) -> Place:
    """The place that libnf reads from these variables. Raises `ValueError` if they are incomplete."""
    found = read_place(os.fsencode("".join(f"{name}={value}\0" for name, value in env.items())))
    return alone() if found is None else Place(*found)


def needs_other_nodes(env: Environment = os.environ) -> bool:
    """Whether this process is known to be part of a job that spans machines."""
    # Torch and Dask need no complete place, since they meet in their own ways.
    with contextlib.suppress(ValueError):
        return bool(env.get("FABRIC_ROOT")) or find_place(env).spread
    return False


def alone() -> Place:
    """The place of a process with no launcher: rank 0 of a new job of one."""
    return Place(f"solo-{os.urandom(6).hex()}", 0, 1, "")
