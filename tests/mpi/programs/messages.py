"""Point to point."""

import threading

import numpy as np
from common import pattern, raises, ring
from mpi4py import MPI


def check_messages_of_any_size_keep_their_order(comm):
    before, after = ring(comm)
    sizes = [0, 1, 70_000, 8, 3_000_000, 65_536, 2]
    sends = [comm.Isend(pattern(size, comm.rank), after, tag) for tag, size in enumerate(sizes)]
    status, room = MPI.Status(), bytearray(max(sizes))
    for tag, size in enumerate(sizes):
        comm.Recv(room, status=status)
        assert (status.source, status.tag, status.count) == (before, tag, size)
        assert room[:size] == pattern(size, before)
    MPI.Request.Waitall(sends)


def check_allocated_memory_carries_messages(comm):
    before, after = ring(comm)
    out, into = MPI.Alloc_mem(1 << 20), MPI.Alloc_mem(1 << 20)
    out[:] = pattern(len(out), comm.rank)
    comm.Sendrecv(out, after, 0, into, before)
    assert into.tobytes() == pattern(len(into), before)
    MPI.Free_mem(out)


def check_a_status_counts_ranks_in_its_own_communicator(comm):
    backwards = comm.Split(0, -comm.rank)
    before, after = ring(backwards)
    status = MPI.Status()
    assert backwards.sendrecv(backwards.rank, after, status=status) == before == status.source


def check_communicators_never_see_each_others_messages(comm):
    before, after = ring(comm)
    others = [comm.Dup(), comm.Dup(), comm.Split(), comm.Create(comm.group), comm.Create_cart([comm.size])]
    others += [comm.Create_group(comm.group), comm.Create_group(comm.group), others[0].Dup(), comm]
    sends = [other.isend(number, after) for number, other in enumerate(others)]
    comm.Barrier()
    assert [other.recv(source=before) for other in reversed(others)] == list(reversed(range(len(others))))
    MPI.Request.waitall(sends)


def check_what_a_rank_sends_itself_is_there_at_the_first_test(comm):
    for size in (0, 1, 100_000) * 20:
        send = comm.Isend(bytes(size), comm.rank)
        assert comm.Iprobe(comm.rank)
        assert comm.Irecv(bytearray(size), comm.rank).Test()
        send.Wait()
        requests = [comm.Irecv(bytearray(size), comm.rank), comm.Isend(bytes(size), comm.rank)]
        assert MPI.Request.Testsome(requests) == [0, 1]


def check_a_synchronous_send_waits_for_its_receive(comm):
    before, after = ring(comm)
    send = comm.Issend(b"x", after)
    comm.Probe(before)
    assert not send.Test()
    comm.Barrier()
    comm.Recv(bytearray(1), before)
    send.Wait()


def check_a_buffered_send_returns_at_once_with_a_copy(comm):
    before, after = ring(comm)
    data = bytearray(pattern(1 << 20, comm.rank))
    MPI.Attach_buffer(bytearray(len(data) + MPI.BSEND_OVERHEAD))
    comm.Bsend(data, after)
    with raises(MPI.ERR_BUFFER):
        comm.Bsend(data, after)
    data[:] = bytes(len(data))
    comm.Barrier()
    comm.Recv(data, before)
    assert data == pattern(1 << 20, before)
    MPI.Detach_buffer()


def check_a_cancelled_receive_takes_no_message(comm):
    before, after = ring(comm)
    status, request = MPI.Status(), comm.Irecv(bytearray(100), before)
    request.Cancel()
    request.Wait(status)
    assert status.Is_cancelled()
    comm.Barrier()
    assert comm.sendrecv("kept", after, source=before) == "kept"


def check_persistent_requests_read_their_buffers_at_each_start(comm):
    before, after = ring(comm)
    every_other = MPI.LONG.Create_vector(2, 1, 2).Commit()
    out, into = np.zeros(3, "l"), np.zeros(3, "l")
    requests = [comm.Send_init([out, 1, every_other], after), comm.Recv_init([into, 1, every_other], before)]
    every_other.Free()
    for step in range(3):
        out[:] = step * 10 + comm.rank
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        assert into.tolist() == [step * 10 + before, 0, step * 10 + before]


def check_a_matched_probe_hides_its_message(comm):
    before, after = ring(comm)
    sends = [comm.isend(word, after) for word in ("first", "second")]
    message = comm.mprobe(before)
    assert (comm.recv(source=before), message.recv()) == ("second", "first")
    MPI.Request.waitall(sends)


def check_upper_case_calls_never_unpickle(comm):
    send, receive = comm.Isend(b"not a pickle", comm.rank), comm.irecv(source=comm.rank)
    assert MPI.Request.Waitall([send, receive])


def check_errors_have_their_classes(comm):
    with raises(MPI.ERR_RANK):
        comm.Send(b"", comm.size)
    with raises(MPI.ERR_TAG):
        comm.Send(b"", 0, -5)
    with raises(MPI.ERR_ROOT):
        comm.Bcast(bytearray(1), comm.size)
    with raises(MPI.ERR_TYPE):
        comm.Send([bytes(8), 1, MPI.INT.Create_contiguous(2)], 0)
    with raises(MPI.ERR_OP):
        comm.Allreduce(np.zeros(1), np.zeros(1), MPI.BAND)
    with raises(MPI.ERR_COMM):
        MPI.COMM_NULL.Barrier()
    before, after = ring(comm)
    sends = [comm.Isend(bytes(9), after) for _ in range(2)]
    with raises(MPI.ERR_TRUNCATE):
        comm.Recv(bytearray(8), before)
    statuses = [MPI.Status()]
    with raises(MPI.ERR_IN_STATUS):
        MPI.Request.Waitall([comm.Irecv(bytearray(8), before)], statuses)
    MPI.Request.Waitall(sends)


def check_threads_share_a_communicator_and_run_collectives_on_their_own(comm):
    before, after = ring(comm)
    done = []

    def converse(tag, own):
        for step in range(50):
            assert comm.sendrecv((tag, step), after, tag, source=before, recvtag=tag) == (tag, step)
            assert own.allreduce(step) == step * comm.size
        done.append(tag)

    threads = [threading.Thread(target=converse, args=(tag, comm.Dup())) for tag in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == len(threads)
