"""Tells a rank from the processes that it starts, such as a pool's workers, which inherit its variables."""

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
    """This process's place, to be held for as long as its endpoint is open."""
    env = os.environ
    if not any(name in env for name in RANK_VARIABLES) or _is_helper(env):
        yield alone()
        return
    place, claim = find_place(), f"{_digest(env)} {os.getpid()}"
    if env.get(VARIABLE) == f"{claim} held":  # by an endpoint that is open, or by the program before an exec
        yield place
        return
    env[VARIABLE] = f"{claim} held"
    try:
        yield place
    finally:
        env[VARIABLE] = f"{claim} left"


def _is_helper(env: Environment) -> bool:
    module = sys.modules.get("multiprocessing.process")
    process = module and module.current_process()
    match env.get(VARIABLE, "").split():
        case [digest, pid, state] if digest == _digest(env):
            # A rank that has left may run its next step as a program of its own.
            return pid != str(os.getpid()) and (
                state == "held" or bool(process and process.name != "MainProcess")
            )
    if getattr(getattr(process, "_target", None), "__module__", "") not in _POOLS:
        return False
    import psutil

    return _digest(env) == _digest(psutil.Process().environ())  # or else the program made this worker a rank


def _digest(env: Environment) -> str:
    """A launcher that the rank starts changes this, and so gives out new places."""
    return f"{zlib.crc32(ascii([env.get(name) for name in RANK_VARIABLES + JOB_VARIABLES]).encode()):08x}"
