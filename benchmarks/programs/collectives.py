"""Times collectives under any MPI. `collectives.py CORE,CORE SOCKET` takes orders from that socket.

An order is a line of `NAME BYTES REPEATS`, which each rank answers with the seconds that it took.
The first half of the ranks runs on one core and the second on the other, as the two nodes do.
"""

import functools
import os
import socket
import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
cores = [int(core) for core in sys.argv[1].split(",")]
os.sched_setaffinity(0, {cores[comm.rank * len(cores) // comm.size]})


@functools.lru_cache(1)
def prepared(name, size):
    """For Alltoall, `size` is that of each block."""
    count = size // 8 * (comm.size if name == "Alltoall" else 1)
    source, target = np.ones(count), np.ones(count)
    call, arguments = getattr(comm, name), (source,) if name == "Bcast" else (source, target)
    call(*arguments)  # connects, and touches the memory
    return call, arguments


def timed(call, arguments, repeats):
    comm.Barrier()
    start = MPI.Wtime()
    for _ in range(repeats):
        call(*arguments)
    seconds = MPI.Wtime() - start
    comm.Barrier()  # a rank that slept now might hold back what it has yet to send
    return seconds


with socket.socket(socket.AF_UNIX) as orders:
    orders.connect(sys.argv[2])
    for line in orders.makefile():
        name, size, repeats = line.split()
        orders.sendall(f"{timed(*prepared(name, int(size)), int(repeats))}\n".encode())
