"""Private functions of `mpi4py.MPI` that mpi4py's own Python modules call."""

from __future__ import annotations

import atexit
import sys

from nodefabric.MPI._datatype import Datatype
from nodefabric.MPI._world import end_job_on_failing_exit


def _set_abort_status(status: int) -> None:
    """Abort now for a `SystemExit`. For any other exception, abort at exit, after the traceback."""
    if isinstance(ending := sys.exception(), SystemExit):
        end_job_on_failing_exit(ending.code)
    atexit.register(end_job_on_failing_exit, status)


def _typecode(datatype: Datatype) -> str | None:
    """What NumPy calls a basic datatype."""
    if datatype.typechar in ("", "V"):
        return None
    return datatype.typestr if datatype.typechar == "U" else datatype.typechar


def _typealign(datatype: Datatype) -> int | None:
    return datatype._live.alignment if datatype and datatype.is_predefined else None
