"""In mpi4py these classes lift the limits on a pickle's size. Here the ordinary ones have none."""

from nodefabric.MPI import *  # noqa: F403
