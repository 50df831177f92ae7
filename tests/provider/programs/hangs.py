"""Under the real mpi4py, rank 0 waits for a message and rank 1 computes. Rank 2 keeps the GIL as it waits."""

import ctypes
import os

from mpi4py import MPI

world = MPI.COMM_WORLD


def exchange():
    world.recv(source=1, tag=3)  # receive


world.Barrier()
print("waiting", flush=True)
if world.rank == 0:
    exchange()  # exchange
while world.rank == 1: pass  # loop  # fmt: skip  # noqa: E701
if world.rank == 2:
    ctypes.PyDLL(os.environ["MPI4PY_LIBMPI"]).MPI_Barrier(ctypes.c_void_p(world.handle))  # with the GIL
world.Barrier()  # barrier
