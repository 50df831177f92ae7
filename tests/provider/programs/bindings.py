"""The real mpi4py sends objects and arrays round a ring, reduces, and counts in a window."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size

# An object's size is not known beforehand, so mpi4py receives it with a matched probe.
assert world.sendrecv({"from": [rank] * 50_000}, after) == {"from": [before] * 50_000}
assert world.allgather(str(rank)) == [str(each) for each in range(size)]

array = np.arange(1 << 18) + rank
world.Sendrecv_replace(array, after, source=before)
assert (array == np.arange(1 << 18) + before).all()
world.Iallreduce(MPI.IN_PLACE, array, MPI.MAX).Wait()
assert (array == np.arange(1 << 18) + size - 1).all()

counter, ticket = np.zeros(1, int), np.zeros(1, int)
window = MPI.Win.Create(counter, comm=world)
window.Lock(0, MPI.LOCK_SHARED)
window.Fetch_and_op(np.ones(1, int), ticket, 0)
window.Unlock(0)
assert sorted(world.allgather(ticket[0])) == list(range(size))
window.Free()
if not rank:
    print(f"agreed on {size} ranks")
