"""Buffers that crash other MPIs or corrupt memory there."""

import contextlib
import ctypes
import gc
import mmap
import types

import numpy as np
from common import pattern, raises, refused, ring
from mpi4py import MPI

SELF = MPI.COMM_SELF
PAGE = mmap.PAGESIZE
LARGE = 80 << 20  # more than an endpoint keeps in reserve, so that freeing it unmaps it


def sends_of(buffer):
    """A call for each way in which a buffer is read."""
    return [
        lambda: SELF.Isend(buffer, 0),
        lambda: SELF.Isend([buffer, MPI.BYTE], 0),
        lambda: SELF.Bsend([buffer, MPI.BYTE], 0),
        lambda: SELF.Send_init([buffer, MPI.BYTE], 0),
        lambda: SELF.Bcast([buffer, MPI.BYTE]),
        lambda: SELF.Scatterv([buffer, MPI.BYTE], bytearray(99)),
        lambda: SELF.Alltoallw([buffer, [MPI.BYTE]], [bytearray(99), [MPI.BYTE]]),
        lambda: MPI.BYTE.Pack(buffer, bytearray(99), 0, SELF),
        lambda: MPI.BYTE.Unpack(buffer, 0, bytearray(1), SELF),
        lambda: MPI.buffer(buffer),
    ]


def receives_into(buffer):
    return [
        lambda: SELF.Irecv(buffer, 0),
        lambda: SELF.Irecv([buffer, MPI.BYTE], 0),
        lambda: SELF.Recv_init([buffer, MPI.BYTE], 0),
        lambda: SELF.Gatherv(b"x", [buffer, MPI.BYTE]),
        lambda: SELF.Allreduce(MPI.IN_PLACE, [buffer, MPI.BYTE], MPI.BOR),
        lambda: SELF.Alltoallw([b"x", [MPI.BYTE]], [buffer, [MPI.BYTE]]),
        lambda: MPI.BYTE.Pack(b"x", buffer, 0, SELF),
        lambda: MPI.BYTE.Unpack(bytes(99), 0, buffer, SELF),
        lambda: MPI.buffer.frombuffer(buffer),
    ]


def refuse_all(calls, kind, words):
    for call in calls:
        with refused(kind, words):
            call()


def claimed(address, size, typestr="|u1"):
    interface = {"data": (address, False), "typestr": typestr, "shape": (size,)}
    return types.SimpleNamespace(__cuda_array_interface__=interface)


def at(*addresses):
    """A byte at each of these absolute addresses."""
    return MPI.BYTE.Create_hindexed_block(1, addresses).Commit()


@contextlib.contextmanager
def pages(*protections):
    """Yields the address of each page. They are in a row."""
    with mmap.mmap(-1, PAGE * len(protections)) as memory:
        addresses = [MPI.Get_address(memory) + PAGE * index for index in range(len(protections))]
        for address, protection in zip(addresses, protections, strict=True):
            assert (
                ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), protection) == 0
            )
        yield addresses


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


def check_a_count_or_displacement_outside_the_buffer_is_refused(comm):
    room = np.zeros(4)
    for count, displacement in [(-1, 0), (1, -1), (1, 5)]:
        with refused(ValueError, ""):
            SELF.Isend([room, count, displacement, MPI.DOUBLE], 0)
    with refused(ValueError, "-1 items"):
        SELF.Gatherv(room, [room, [-1], [0], MPI.DOUBLE])
    for displacement in (-1, 4, 1 << 40):
        with raises(MPI.ERR_BUFFER):
            SELF.Scatterv([room, [1], [displacement], MPI.DOUBLE], np.zeros(1))
        with raises(MPI.ERR_BUFFER):
            SELF.Alltoallw([room, [MPI.DOUBLE]], [room, [1], [8 * displacement], [MPI.DOUBLE]])
    with raises(MPI.ERR_ARG):
        MPI.DOUBLE.Pack(room, room, -8, SELF)
    with raises(MPI.ERR_TRUNCATE):
        MPI.DOUBLE.Unpack(room, 8, room, SELF)


def check_offsets_cannot_add_up_to_wrap_around(comm):
    datatype = MPI.BYTE
    with refused(OverflowError, "2**60"):
        for _ in range(32):
            datatype = datatype.Create_hindexed([1], [1 << 59]).Create_resized(0, 1)


def check_references_to_objects_are_no_buffer(comm):
    objects = np.array([{}, []], object)
    for buffer in (
        objects,
        np.zeros(2, [("number", "f8"), ("inner", [("object", "O")])]),
        np.zeros(2, [("date", "M8[s]"), ("object", "O")]),
        memoryview(objects),
        memoryview(objects).cast("B"),
        (ctypes.py_object * 2)({}, []),
        claimed(objects.ctypes.data, 2, "|O8"),
    ):
        refuse_all(sends_of(buffer) + receives_into(buffer), (TypeError, ValueError), "")
        with refused(TypeError, "Python objects"):
            SELF.Irecv([buffer, MPI.BYTE], 0)
    beside_an_object = np.zeros(1, [("number", "f8"), ("object", "O")])["number"]
    with refused(TypeError, "Python objects"):
        SELF.Irecv([beside_an_object, 2, MPI.DOUBLE], 0)


def check_dates_and_fields_named_like_objects_are_buffers(comm):
    for dtype in ("M8[s]", [("O", "i8")]):
        sent, room = np.arange(3).view(dtype), np.zeros(3, dtype)
        SELF.Sendrecv([sent, MPI.BYTE], 0, 0, [room, MPI.BYTE])
        assert (room == sent).all()


def check_none_is_no_buffer_for_items(comm):
    for displacement in (0, 2, 600_000, 1 << 40):
        blocks = [None, [2], [displacement], MPI.DOUBLE]
        with refused(ValueError, "needs a buffer"):
            SELF.Gatherv(np.ones(2), blocks)
        with refused(ValueError, "needs a buffer"):
            SELF.Scatterv(blocks, np.ones(2))
    with refused(ValueError, "no buffer"):
        SELF.Irecv([None, 2, MPI.DOUBLE], 0)
    with raises(MPI.ERR_BUFFER):
        SELF.Alltoallw([b"x", [MPI.BYTE]], [None, [1], [1 << 59], [MPI.BYTE]])
    SELF.Gatherv(np.ones(0), [None, [0], [0], MPI.DOUBLE])


def check_absolute_addresses_must_be_of_memory_that_allows_the_access(comm):
    with pages(mmap.PROT_READ | mmap.PROT_WRITE, 0, mmap.PROT_READ) as (usable, forbidden, readable):
        SELF.Sendrecv(
            [MPI.BOTTOM, 1, at(usable, readable)], 0, 0, [MPI.BOTTOM, 1, at(usable + 1, usable + 9)]
        )
        for count, datatype in [(1, at(usable, forbidden, readable)), (2 * PAGE + 1, at(usable))]:
            with raises(MPI.ERR_BUFFER):
                SELF.Isend([MPI.BOTTOM, count, datatype], 0)
        with raises(MPI.ERR_BUFFER):
            SELF.Irecv([MPI.BOTTOM, 1, at(usable, readable)], 0)
        for address, size in [(0, 1), (-8, 1), (forbidden, 1), (usable, 3 * PAGE)]:
            with refused(ValueError, "cannot read"):
                MPI.buffer.fromaddress(address, size)
        refuse_all(receives_into(MPI.buffer.fromaddress(readable, 8)), BufferError, "")


def check_an_array_that_claims_memory_it_lacks_is_refused(comm):
    with pages(mmap.PROT_READ, 0) as (readable, forbidden):
        for array in (claimed(forbidden, 4), claimed(readable, PAGE + 1), claimed(0, 4)):
            refuse_all(sends_of(array) + receives_into(array), BufferError, "GPU")
        refuse_all(receives_into(claimed(readable, 4)), BufferError, "read-only")


def check_a_dlpack_array_is_held_to_its_bounds(comm):
    array = np.arange(4.0)
    tensor = types.SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)
    with raises(MPI.ERR_BUFFER):
        SELF.Isend([tensor, 5, MPI.DOUBLE], 0)
    array.flags.writeable = False
    refuse_all(receives_into(tensor), BufferError, "only")


def check_memory_that_is_gone_is_refused(comm):
    freed, released = MPI.Alloc_mem(8), memoryview(bytearray(8))
    MPI.Free_mem(freed)
    released.release()
    with raises(MPI.ERR_BUFFER):
        SELF.Isend([freed, 8, MPI.BYTE], 0)
    refuse_all(sends_of(released) + receives_into(released), ValueError, "released")


def check_memory_that_is_freed_in_use_lasts_as_long_as_the_use(comm):
    before, after = ring(comm)
    for view in (lambda memory: memory, memoryview, lambda memory: np.ndarray(LARGE, "B", memory)):
        source, target = MPI.Alloc_mem(LARGE), MPI.Alloc_mem(LARGE)
        source[-999:] = pattern(999, comm.rank)
        room = view(target)
        requests = [comm.Irecv(room, before), comm.Send_init(view(source), after)]
        MPI.Free_mem(source)
        MPI.Free_mem(target)
        MPI.Alloc_mem(LARGE)[-999:] = 0  # would be given the same memory
        requests[1].Start()
        MPI.Request.Waitall(requests)
        assert room is target or bytes(room[-999:]) == pattern(999, before)


def check_a_released_buffer_holds_its_array_only_while_in_use(comm):
    array = bytearray(8)
    buffer = MPI.buffer(array)
    buffer[0] = 1
    request = SELF.Irecv(buffer, 0)
    buffer.release()
    with refused(BufferError, "re-sized"):
        array.clear()
    SELF.Send(b"12345678", 0)
    request.Wait()
    assert array == b"12345678"
    gc.collect()
    array.clear()


def check_a_buffer_may_be_garbage_in_a_cycle(comm):
    cycle = [MPI.buffer(memoryview(array := bytearray(8)))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    array.clear()  # raises while anything holds it
