"""Stale handles, wrong arguments, and calls that do not exist here."""

from common import raises, refused
from mpi4py import MPI


def check_a_stale_handle_is_refused(comm):
    datatype, twin = MPI.INT.Create_contiguous(1).Commit(), comm.Dup()
    stale_datatype, stale_comm = MPI.Datatype(datatype), MPI.Comm(twin)
    datatype.Free()
    twin.Free()
    with raises(MPI.ERR_TYPE):
        comm.Send([bytes(4), 1, stale_datatype], 0)
    with raises(MPI.ERR_COMM):
        stale_comm.Send(b"", 0)


def check_what_is_missing_says_so(comm):
    with refused(NotImplementedError, "one-sided"):
        MPI.Win.Allocate(8, comm=comm)
    with refused(NotImplementedError, "MPI-IO"):
        MPI.File.Open(comm, "data", MPI.MODE_RDONLY)
    with refused(NotImplementedError, "spawning"):
        comm.Spawn("true")
    for missing in (MPI.Win.Create, MPI.File.Open, comm.Spawn):
        with refused(NotImplementedError, "`fabricctl exec mpiexec -n N python PROGRAM`"):
            missing()


def check_a_collective_with_a_wrong_argument_can_be_tried_again(comm):
    if comm.rank == 0:
        with refused(TypeError, "lower-case"):
            comm.Bcast({"not": "a buffer"})
    comm.Bcast(bytearray(1))


def check_a_float_is_no_rank_root_or_tag(comm):
    data = bytearray(1)
    for call, *arguments in (
        (comm.Bcast, data),
        (comm.Ibcast, data),
        (comm.bcast, None),
        (comm.gather, None),
        (comm.Isend, data),
        (comm.Isend, data, 0),
        (comm.Irecv, data),
        (comm.irecv, None, 0),
        (comm.Split,),
        (comm.Create_group, comm.group),
        (lambda rank: comm.group.Excl([rank]),),
    ):
        with refused(TypeError, "integer"):
            call(*arguments, 0.5)
