"""Every rank writes a column of one table, and reads it all. Collective I/O moves columns between ranks."""

import sys

import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
whole = np.arange(world.size << 18).reshape(-1, world.size)
with h5py.File(sys.argv[1], "w", driver="mpio", comm=world) as file:
    table = file.create_dataset("table", whole.shape, whole.dtype)
    with table.collective:
        table[:, world.rank] = whole[:, world.rank]
with h5py.File(sys.argv[1], "r", driver="mpio", comm=world) as file:
    assert (file["table"][:] == whole).all()
if not world.rank:
    print(f"read back on {world.size} ranks")
