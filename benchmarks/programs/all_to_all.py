"""Every rank sends to every other, often enough to fill their direct rings. Then all sleep until killed."""

import signal

from mpi4py import MPI

BLOCK, ROUNDS = 2048, 40

comm = MPI.COMM_WORLD
source, target = bytes(BLOCK * comm.size), bytearray(BLOCK * comm.size)
for _ in range(ROUNDS):
    comm.Alltoallv(source, target)
comm.Barrier()
print("done", flush=True)
signal.pause()
