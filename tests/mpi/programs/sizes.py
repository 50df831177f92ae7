"""Collectives whose ranks disagree on the size. The standard forbids them, and nodefabric.MPI raises."""

import numpy as np
from mpi4py import MPI

# Bytes: none, small ones, as many as a notice has, and both sides of each threshold between algorithms.
PAIRS = [(0, 8), (8, 16), (181, 80_000), (8, 4000), (8, 80_000), (1 << 20, 2 << 20)]
SUM_IN_ORDER = MPI.Op.Create(lambda left, right, _: MPI.SUM.Reduce_local(left, right), commute=False)


def calls(comm, size):
    """By name: the arguments, and what the last array must hold if the call returns."""
    count, rank = comm.size, comm.rank

    def arrays(sent, received):
        return np.ones(sent * size, np.uint8), np.zeros(received * size, np.uint8)

    return {
        "Bcast": (arrays(1, 1)[rank > 0 :][:1], 1),
        "Allreduce": (arrays(1, 1), count),
        "Reduce": (arrays(1, 1), 0 if rank else count),
        "Allgather": (arrays(1, count), 1),
        "Gather": (arrays(1, count), 0 if rank else 1),
        "Scatter": (arrays(count, 1), 1),
        "Alltoall": (arrays(count, count), 1),
        "Scan": (arrays(1, 1), rank + 1),
        "Reduce_scatter_block": (arrays(count, 1), count),
    }


def raised(call, arguments, expected):
    try:
        call(*arguments)
    except MPI.Exception as error:
        assert error.Get_error_class() == MPI.ERR_TRUNCATE and "must agree on sizes" in str(error), error
        return True
    assert (arguments[-1] == expected).all()
    return False


def try_all(comm, form, pairs):
    """The rank that differs may be the root or the last, and have the smaller size or the larger."""
    for number, pair in enumerate(pairs):
        for usual, other in pair, pair[::-1]:
            odd = (number + (usual > other)) % 2 * (comm.size - 1)
            for name, (arguments, expected) in calls(comm, other if comm.rank == odd else usual).items():
                assert any(comm.allgather(raised(form(name), arguments, expected))), (name, usual, other)
    for name, (arguments, expected) in calls(comm, 181).items():
        assert not raised(form(name), arguments, expected)


def check_blocking_collectives_raise_and_the_next_ones_work(comm):
    try_all(comm, lambda name: getattr(comm, name), PAIRS)


def check_non_blocking_collectives_raise(comm):
    try_all(comm, lambda name: lambda *arrays: getattr(comm, f"I{name.lower()}")(*arrays).Wait(), PAIRS)


def check_a_collective_with_a_cached_plan_raises(comm):
    for name in "Bcast", "Allreduce", "Reduce", "Allgather", "Alltoall":
        for size in 8, 80_000:
            assert not raised(getattr(comm, name), *calls(comm, size)[name])
        failed = raised(getattr(comm, name), *calls(comm, 8 if comm.rank else 80_000)[name])
        assert any(comm.allgather(failed))


def check_a_block_that_is_too_short_raises_in_the_v_forms(comm):
    def blocks(size):
        return [np.ones(size * comm.size, np.uint8), [size] * comm.size]

    size = 8 if comm.rank else 16
    for call in (
        lambda own: comm.Gatherv(own, blocks(size)),
        lambda own: comm.Scatterv(blocks(8), np.ones(24 - size, np.uint8)),
        lambda own: comm.Allgatherv(own, blocks(size)),
        lambda own: comm.Alltoallv(blocks(size), blocks(size)),
    ):
        assert any(comm.allgather(raised(call, [np.ones(size, np.uint8)], 1)))


def check_a_reduction_in_python_raises(comm):
    for other in 16, 80_000:
        arguments, _ = calls(comm, other if comm.rank == 1 else 8)["Allreduce"]
        assert raised(lambda *arrays: comm.Allreduce(*arrays, SUM_IN_ORDER), arguments, None)
    comm.Barrier()
