"""Communicators between two groups: here the even ranks and the odd ones."""

import numpy as np
from common import raises, refused
from mpi4py import MPI


def halves(comm):
    """The intercommunicator, and the other half's ranks in `comm`."""
    side = comm.rank % 2
    own = comm.Split(side)
    return own.Create_intercomm(0, comm, 1 - side, tag=5), list(range(1 - side, comm.size, 2))


def check_an_intercommunicator_knows_both_groups(comm):
    inter, others = halves(comm)
    assert inter.is_inter and MPI.Comm(inter).is_inter and not comm.is_inter
    assert (inter.rank, inter.size + inter.remote_size) == (comm.rank // 2, comm.size)
    assert inter.remote_group.Translate_ranks(None, comm.group) == others
    assert [inter.Compare(other) for other in (inter, inter.Dup(), comm)] == [
        MPI.IDENT,
        MPI.CONGRUENT,
        MPI.UNEQUAL,
    ]
    with refused(TypeError, "not a Intracomm"):
        MPI.Intracomm(inter)


def check_a_rank_in_a_message_is_one_of_the_other_group(comm):
    inter, others = halves(comm)
    twin, status = inter.Dup(), MPI.Status()
    sends = [twin.isend("on the twin", rank) for rank in range(len(others))]
    sends += [inter.Isend(np.array(comm.rank), rank) for rank in range(len(others))]
    for _ in others:
        inter.Recv(sender := np.array(-1), status=status)
        assert sender == others[status.source]
        assert twin.recv(source=status.source) == "on the twin"
    MPI.Request.Waitall(sends)
    with raises(MPI.ERR_RANK):
        inter.send(None, len(others))


def check_collectives_bring_what_the_other_group_has(comm):
    inter, others = halves(comm)
    inter.Barrier()
    assert inter.allreduce(comm.rank) == sum(others)
    inter.Allreduce(np.array([comm.rank]), total := np.array([-1]))
    assert total == sum(others)
    last_odd = comm.size // 2 - 1
    root = last_odd if comm.rank % 2 == 0 else MPI.ROOT if inter.rank == last_odd else MPI.PROC_NULL
    assert inter.bcast(comm.rank, root) == (None if comm.rank % 2 else others[-1])
    inter.Bcast(data := np.array([comm.rank]), root)
    assert data == (comm.rank if comm.rank % 2 else others[-1])
    for missing in (inter.allgather, inter.Iallreduce, inter.Barrier_init, inter.Split):
        with refused(NotImplementedError, "on an intercommunicator"):
            missing()


def check_merging_puts_the_high_group_last(comm):
    inter, _ = halves(comm)
    merged = inter.Merge(high=comm.rank % 2 == 0)
    assert merged.allgather(comm.rank) == [*range(1, comm.size, 2), *range(0, comm.size, 2)]
    inter.Disconnect()
    assert not inter


def check_the_groups_may_share_no_rank(comm):
    with raises(MPI.ERR_ARG):
        comm.Create_intercomm(0, comm, 0)
