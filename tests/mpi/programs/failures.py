"""Programs that exposed five public bugs of other transports. They leave NumPy out, to start fast."""

import os
from array import array

from common import pattern, ring
from mpi4py import MPI


def check_every_pair_talks_at_once_in_ialltoallw(comm):
    """openucx/ucx 10423. Sizes lie on both sides of a NIC's inline limit of 64 bytes."""
    sizes = [56 + (comm.rank + other) % 17 for other in range(comm.size)]
    datatypes = [MPI.BYTE.Create_contiguous(size).Commit() for size in sizes]
    for step in range(3):
        out = b"".join(pattern(size, step + comm.rank * 7 + other) for other, size in enumerate(sizes))
        into = bytearray(len(out))
        comm.Ialltoallw([out, datatypes], [into, datatypes]).Wait()
        assert into == b"".join(
            pattern(size, step + other * 7 + comm.rank) for other, size in enumerate(sizes)
        )


def check_probe_finds_every_unexpected_message(comm):
    """openucx/ucx 1462."""
    sends = [comm.Isend(pattern(other + 1, comm.rank), other, comm.rank) for other in range(comm.size)]
    status, heard = MPI.Status(), []
    while len(heard) < comm.size:
        comm.Probe(status=status)
        data = bytearray(status.count)
        comm.Recv(data, status.source, status.tag)
        assert data == pattern(comm.rank + 1, status.source)
        heard.append(status.tag)
    assert sorted(heard) == list(range(comm.size))
    MPI.Request.Waitall(sends)


def check_all_ranks_start_together(comm):
    """openucx/ucx 6525. The bug showed in `MPI_Init`."""
    assert comm.allgather(comm.rank) == list(range(comm.size))


def check_hundreds_of_live_datatypes_do_not_disturb_one_more(comm):
    """pmodels/mpich 6341."""
    alive = [MPI.DOUBLE.Create_contiguous(count).Commit() for count in range(1, 1025)]
    four = MPI.DOUBLE.Create_contiguous(4).Commit()
    _exchange_128_of(four, comm)
    out = array("d", [comm.rank * 1000 + index // 512 for index in range(512 * comm.size)])
    into, layout = array("d", bytes(8 * len(out))), ([128] * comm.size, range(0, 8 * len(out), 4096))
    comm.Alltoallw([out, *layout, [four] * comm.size], [into, *layout, [four] * comm.size])
    assert list(into) == [index // 512 * 1000 + comm.rank for index in range(len(out))]

    pair = comm.Split(0 if comm.rank < 2 else MPI.UNDEFINED)
    if pair:
        alive += [MPI.DOUBLE.Create_vector(2, 1, count).Commit() for count in range(100_000 - len(alive))]
        _exchange_128_of(MPI.DOUBLE.Create_contiguous(4).Commit(), pair)
        assert [datatype.size for datatype in alive[:1024]] == list(range(8, 8200, 8))


def _exchange_128_of(four, comm):
    for other in (comm.rank, comm.rank ^ 1):
        into = bytearray(4096)
        receive = comm.Irecv([into, 128, four], other)
        MPI.Request.Waitall([comm.Isend([pattern(4096, comm.rank), 128, four], other), receive])
        assert into == pattern(4096, other)


def check_gather_bcast_and_ping_pong_cross_the_eager_limit(comm):
    """open-mpi/ompi 4795."""
    limit = int(os.environ["EAGER_LIMIT"])
    for root, size in enumerate((limit - 1, limit, limit + 1, 2 * limit)):
        whole, data = bytearray(size * comm.size), bytearray(pattern(size, comm.rank))
        comm.Gather(data, whole, root)
        assert comm.rank != root or whole == b"".join(pattern(size, rank) for rank in range(comm.size))
        comm.Bcast(data, root)
        assert data == pattern(size, root)
        across = (comm.rank + comm.size // 2) % comm.size
        for sender in (min(comm.rank, across), max(comm.rank, across)):
            if comm.rank == sender:
                comm.Send(pattern(size, sender), across)
            else:
                comm.Recv(data, across)
                assert data == pattern(size, sender)


def check_order_holds_past_65536_messages(comm):
    """open-mpi/ompi 4795, where a 16-bit sequence wrapped."""
    before, after = ring(comm)
    number = array("l", [0])
    for expected in range(70_000):
        if comm.rank == comm.size - 1:
            comm.Send(array("l", [expected]), after)
        elif comm.rank == 0:
            comm.Recv(number, before)
            assert number[0] == expected
