"""Mistakes that crash other MPIs or corrupt memory there, and calls that do not exist here."""

import contextlib
import mmap
import types

import numpy as np
from common import raises
from mpi4py import MPI


@contextlib.contextmanager
def refused(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"expected {kind.__name__}")


def check_a_message_that_overruns_its_buffer_is_refused(comm):
    with raises(MPI.ERR_BUFFER):
        comm.Send([np.zeros(4), 5, MPI.DOUBLE], 0)
    with raises(MPI.ERR_BUFFER):
        comm.Recv([np.zeros(4), 1, MPI.DOUBLE.Create_vector(2, 1, -1).Commit()], 0)
    with raises(MPI.ERR_BUFFER):
        MPI.COMM_SELF.Gatherv(np.zeros(2), [np.zeros(4), [2], [3], MPI.DOUBLE])
    with raises(MPI.ERR_COUNT):
        comm.Send([np.zeros(4), 1 << 62, MPI.DOUBLE], 0)
    with refused(OverflowError, "2**60"):
        MPI.DOUBLE.Create_contiguous(1 << 40).Create_contiguous(1 << 40)


def check_a_receive_may_overstate_its_buffer_but_not_overrun_it(comm):
    room = np.zeros(2)
    MPI.COMM_SELF.Sendrecv(np.ones(2), 0, 0, [room, 99, MPI.DOUBLE])
    assert room.all()
    with raises(MPI.ERR_TRUNCATE):
        MPI.COMM_SELF.Sendrecv(np.ones(3), 0, 0, [room, 99, MPI.DOUBLE])


def check_a_stale_handle_is_refused(comm):
    datatype, twin = MPI.INT.Create_contiguous(1).Commit(), comm.Dup()
    stale_datatype, stale_comm = MPI.Datatype(datatype), MPI.Comm(twin)
    datatype.Free()
    twin.Free()
    with raises(MPI.ERR_TYPE):
        comm.Send([bytes(4), 1, stale_datatype], 0)
    with raises(MPI.ERR_COMM):
        stale_comm.Send(b"", 0)


def check_memory_that_the_host_cannot_read_is_refused(comm):
    with mmap.mmap(-1, 4096, prot=0) as unreadable:
        interface = {"data": (MPI.Get_address(unreadable), False), "typestr": "<f4", "shape": (4,)}
        with refused(BufferError, "GPU"):
            comm.Send(types.SimpleNamespace(__cuda_array_interface__=interface), 0)


def check_what_is_missing_says_so(comm):
    with refused(NotImplementedError, "one-sided"):
        MPI.Win.Allocate(8, comm=comm)
    with refused(NotImplementedError, "MPI-IO"):
        MPI.File.Open(comm, "data", MPI.MODE_RDONLY)
    with refused(NotImplementedError, "spawning"):
        comm.Spawn("true")
    with refused(NotImplementedError, "intercommunicators"):
        comm.Create_intercomm(0, comm, 0)


def check_a_collective_with_a_wrong_argument_can_be_tried_again(comm):
    if comm.rank == 0:
        with refused(TypeError, "lower-case"):
            comm.Bcast({"not": "a buffer"})
    comm.Bcast(bytearray(1))
