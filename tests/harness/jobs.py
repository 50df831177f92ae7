"""Starts the ranks of an MPI job on given daemons. With no launcher, nothing ends a rank but itself."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from typing import NamedTuple

SHIM = str(files("nodefabric") / "_mpi4py_shim")


class Ending(NamedTuple):
    status: int
    output: str


def environment(daemons, job, rank, ranks, cyclic=False):
    """Ranks fill node after node, or if `cyclic` take turns."""
    daemon = daemons[rank % len(daemons) if cyclic else rank * len(daemons) // ranks]
    place = {"JOB": job, "RANK": rank, "SIZE": ranks, "ROOT": daemons[0].name, "SOCKET": daemon.socket}
    return {f"FABRIC_{name}": str(value) for name, value in place.items()} | {"PYTHONPATH": SHIM}


@contextlib.contextmanager
def started(daemons, ranks, *arguments, cyclic=False, cwd=None):
    """Yields each rank's process and the file of its output."""
    job = f"job-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        running = []
        for rank in range(ranks):
            env = os.environ | environment(daemons, job, rank, ranks, cyclic)
            output = stack.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=env, cwd=cwd, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            running.append((process, output))
        yield running


def endings(daemons, ranks, *arguments, timeout=150, **options):
    """How each rank of `python ARGUMENTS` ended. One that outlasts the time-out has the status None."""
    deadline = time.monotonic() + timeout
    with started(daemons, ranks, *arguments, **options) as running:
        for process, _ in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        return [
            Ending(process.poll(), os.pread(output.fileno(), 1 << 24, 0).decode())
            for process, output in running
        ]


def succeed(daemons, ranks, *arguments, **options):
    """Rank 0's output, if every rank exits with 0."""
    ended = endings(daemons, ranks, *arguments, **options)
    failed = [
        f"rank {rank} ended with {status}:\n{output[-3000:]}"
        for rank, (status, output) in enumerate(ended)
        if status != 0
    ]
    assert not failed, "\n".join(failed)
    return ended[0].output
