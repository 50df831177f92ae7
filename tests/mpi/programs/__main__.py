"""`python programs MODULE [PROMISE...]` checks each promise in a module on every rank, under any MPI."""

import importlib
import sys

from mpi4py import MPI

module = importlib.import_module(sys.argv[1])
for name in sys.argv[2:] or [name for name in vars(module) if name.startswith("check_")]:
    comm = MPI.COMM_WORLD.Dup()
    getattr(module, name)(comm)
    comm.Free()
    if MPI.COMM_WORLD.rank == 0:
        print(name, flush=True)
