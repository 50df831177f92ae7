"""Decides whether this process is the rank that its variables describe.

A process that a rank starts, such as a pool's worker, inherits the rank's variables but must not take its
place. So a rank sets $FABRIC_CLAIM, which those processes inherit too.
"""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator

from nodefabric._job.place import JOB_VARIABLES, RANK_VARIABLES, Environment, Place, alone, find_place

VARIABLE = "FABRIC_CLAIM"  # `DIGEST PID held` or `DIGEST PID left`
_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


@contextlib.contextmanager
def claim_place() -> Iterator[Place]:
    """Yield this process's place, and claim it for as long as the block lasts."""
    env = os.environ
    if not any(name in env for name in RANK_VARIABLES) or _is_helper(env):
        yield alone()
        return
    place, claim = find_place(), f"{_digest(env)} {os.getpid()}"
    # This process holds the place already, through an open endpoint or from before an exec.
    if env.get(VARIABLE) == f"{claim} held":
        yield place
        return
    env[VARIABLE] = f"{claim} held"
    try:
        yield place
    finally:
        env[VARIABLE] = f"{claim} left"


def _is_helper(env: Environment) -> bool:
    """Whether a rank started this process, which is then a job of its own."""
    module = sys.modules.get("multiprocessing.process")
    process = module and module.current_process()
    match env.get(VARIABLE, "").split():
        case [digest, pid, state] if digest == _digest(env):
            # Once the rank has closed its endpoint, a program that it starts may take its place. A worker of
            # `multiprocessing` never may.
            return pid != str(os.getpid()) and (
                state == "held" or bool(process and process.name != "MainProcess")
            )
    # Nobody has claimed the place, but a rank may start a pool before it joins.
    if getattr(getattr(process, "_target", None), "__module__", "") not in _POOLS:
        return False
    import psutil

    # A worker whose variables have changed since it started was made a rank on purpose.
    return _digest(env) == _digest(psutil.Process().environ())


def _digest(env: Environment) -> str:
    """A hash of the launcher's variables. A launcher that a rank starts changes them, voiding the claim."""
    return f"{zlib.crc32(ascii([env.get(name) for name in RANK_VARIABLES + JOB_VARIABLES]).encode()):08x}"
