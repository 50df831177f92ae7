"""Heat spreads through a square plate whose top edge is held hot: a Jacobi solver with halo exchange.

    fabricctl run -n 4 --mpi4py python examples/heat.py
    mpirun -n 4 python examples/heat.py

It is an ordinary mpi4py program. Its output is the same under any MPI and on any number of ranks.
"""

import argparse
import hashlib

import numpy as np
from mpi4py import MPI

parser = argparse.ArgumentParser(description="Solve the heat equation on a square plate.")
parser.add_argument("--size", type=int, default=240, help="cells along each edge")
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

grid = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2))
if options.size < max(grid.dims):
    parser.error(f"--size must be at least {max(grid.dims)}, so that every rank has a cell")


def patch(rank):
    """The rows and the columns of the plate that a rank owns."""
    return tuple(
        slice(options.size * place // parts, options.size * (place + 1) // parts)
        for place, parts in zip(grid.Get_coords(rank), grid.dims, strict=True)
    )


# This rank's patch, within a border of its neighbours' cells: the halo.
rows, columns = (span.stop - span.start for span in patch(grid.rank))
plate = np.zeros((rows + 2, columns + 2))
inside = plate[1:-1, 1:-1]
above, below = grid.Shift(0, 1)
left, right = grid.Shift(1, 1)
if above == MPI.PROC_NULL:
    plate[0] = 100.0


def strip(shape, start):
    """A part of the plate as a message, so that the program copies nothing."""
    return [plate, 1, MPI.DOUBLE.Create_subarray(plate.shape, shape, start).Commit()]


halo = []
for neighbour, shape, edge, border in (
    (above, (1, columns), (1, 1), (0, 1)),
    (below, (1, columns), (rows, 1), (rows + 1, 1)),
    (left, (rows, 1), (1, 1), (1, 0)),
    (right, (rows, 1), (1, columns), (1, columns + 1)),
):
    halo += [grid.Recv_init(strip(shape, border), neighbour), grid.Send_init(strip(shape, edge), neighbour)]

for step in range(1, options.steps + 1):
    MPI.Prequest.Startall(halo)
    MPI.Request.Waitall(halo)
    relaxed = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
    if step % max(options.steps // 5, 1) == 0:
        change = np.array(np.abs(relaxed - inside).max())
        grid.Allreduce(MPI.IN_PLACE, change, MPI.MAX)
        if grid.rank == 0:
            print(f"step {step}: the largest change is {change:.12f}")
    inside[:] = relaxed

patches = grid.gather(inside)
if grid.rank == 0:
    whole = np.empty((options.size, options.size))
    for rank, part in enumerate(patches):
        whole[patch(rank)] = part
    print(f"mean temperature {whole.mean():.9f}, digest {hashlib.sha256(whole).hexdigest()[:16]}")
