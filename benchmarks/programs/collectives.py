"""Times collectives under any MPI. `collectives.py CORES SECONDS NAME:BYTES...` prints their times as JSON.

The first half of the ranks runs on one core and the second on the other, as the two nodes do.
"""

import json
import os
import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
cores = [int(core) for core in sys.argv[1].split(",")]
os.sched_setaffinity(0, {cores[comm.rank * len(cores) // comm.size]})


def prepared(name, size):
    """For Alltoall, `size` is that of each block."""
    count = size // 8 * (comm.size if name == "Alltoall" else 1)
    source, target = np.ones(count), np.ones(count)
    return getattr(comm, name), (source,) if name == "Bcast" else (source, target)


def timed(call, arguments, repeats):
    """Until the last rank has finished, so that a root which runs ahead gains nothing."""
    comm.Barrier()
    start = MPI.Wtime()
    for _ in range(repeats):
        call(*arguments)
    return comm.allreduce(MPI.Wtime() - start, MPI.MAX) / repeats


results = {}
for work in sys.argv[3:]:
    name, size = work.split(":")
    call, arguments = prepared(name, int(size))
    estimate = timed(call, arguments, 1)  # connects, and touches the memory
    if estimate < 0.1:
        estimate = timed(call, arguments, 5)
    repeats = max(int(float(sys.argv[2]) / estimate), 1)
    results[work] = sorted(timed(call, arguments, repeats) for _ in range(3))[1]
if comm.rank == 0:
    print(json.dumps(results))
