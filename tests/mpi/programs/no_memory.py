"""Receives that run out of memory. In nodefabric.MPI they can be tried again."""

import contextlib
import itertools
import pickle

from mpi4py import MPI

ATTEMPTS = itertools.count()
SHORTAGES = [range(first, first + length) for first in range(25) for length in (1, 2, 4, 12)]


def load():
    if next(ATTEMPTS) % 2 == 0:
        raise MemoryError
    return "large"


class Large:
    """Fails to load at every other attempt."""

    def __reduce__(self):
        return load, ()


def at_the_second_attempt(call):
    with contextlib.suppress(MemoryError):
        raise AssertionError(f"the first attempt returned {call()}")
    return call()


def check_a_blocking_receive_leaves_its_message_first_in_the_queue(comm):
    comm.send(Large(), comm.rank)
    comm.send("next", comm.rank)
    assert at_the_second_attempt(comm.recv) == "large"
    assert comm.recv() == "next"


def starved(failing, call, *arguments):
    """The call's result, or `MemoryError` if it raised that because its allocations in `failing` failed."""
    from _testcapi import remove_mem_hooks, set_nomemory

    set_nomemory(failing.start, failing.stop)
    try:
        return call(*arguments)
    except MemoryError:
        return MemoryError
    finally:
        remove_mem_hooks()


def check_no_allocation_that_fails_in_a_receive_loses_its_message(comm):
    payload, anyone = pickle.dumps(bytes(1000)), MPI.ANY_SOURCE
    receives = {
        "Recv": lambda room, status: comm.Recv(room, anyone, 1000, status),
        "Irecv": lambda room, status: comm.Irecv(room, anyone, 1000),
        "irecv": lambda room, status: comm.irecv(None, anyone, 1000),
        "Sendrecv": lambda room, status: comm.Sendrecv(b"", MPI.PROC_NULL, 0, room, anyone, 1000, status),
        "Isendrecv": lambda room, status: comm.Isendrecv(b"", MPI.PROC_NULL, 0, room, anyone, 1000),
    }
    for (name, receive), failing, queued in itertools.product(receives.items(), SHORTAGES, (False, True)):
        room, status = bytearray(len(payload)), MPI.Status()
        comm.Send(payload, comm.rank, 1000)
        if queued:
            comm.Probe()
        result = starved(failing, receive, room, status)
        if result is MemoryError:
            comm.Send(b"next", comm.rank, 1000)
            comm.Recv(room, status=status)
            assert status.count == len(payload), f"{name} lost its message in {failing}"
            comm.Recv(bytearray(4))
        elif result is not None and starved(failing, result.Wait, status) is MemoryError:
            result.Wait(status)
        assert (status.source, status.tag, status.count) == (comm.rank, 1000, len(payload)), (name, failing)
        assert name == "irecv" or room == payload
        assert not comm.Iprobe()


def check_a_matched_probe_keeps_its_message_or_queues_it_again(comm):
    payload = pickle.dumps(bytes(1000))
    receives = {
        "Recv": lambda message, room: message.Recv(room, MPI.Status()),
        "Irecv": lambda message, room: message.Irecv(room),
        "recv": lambda message, room: message.recv(),
        "irecv": lambda message, room: message.irecv(),
    }
    for name, probe, failing in itertools.product(receives, (comm.Mprobe, comm.Improbe), SHORTAGES):
        room = bytearray(len(payload))
        comm.Send(payload, comm.rank, 1000)
        comm.Send(b"next", comm.rank, 1000)
        comm.Probe()
        message = starved(failing, probe, MPI.ANY_SOURCE, 1000, MPI.Status())
        if message is MemoryError:
            message = probe()
        result = starved(failing, receives[name], message, room)
        if result is MemoryError:
            result = receives[name](message or probe(), room)
        if isinstance(result, MPI.Request):
            result = result.wait()
        assert room == payload or result == bytes(1000), (name, failing)
        comm.Recv(bytearray(4))
        assert not comm.Iprobe()


def check_an_isendrecv_needs_no_memory_between_its_halves(comm):
    def finish_the_receive(request):
        comm.Send(b"half", comm.rank, 2)
        for _ in range(100):
            request.Test()

    large = bytes(300_000)
    for failing in SHORTAGES:
        room = bytearray(4)
        request = comm.Isendrecv(large, comm.rank, 1, room, comm.rank, 2)
        starved(failing, finish_the_receive, request)
        comm.Send(b"half", comm.rank, 2)  # in case that one was never sent
        comm.Send(b"last", comm.rank, 2)
        comm.Recv(bytearray(len(large)), comm.rank, 1)
        MPI.Request.Waitany([request])
        assert room == b"half"
        while room != b"last":
            comm.Recv(room, comm.rank, 2)


def check_a_request_keeps_its_message(comm):
    request = comm.irecv()
    comm.send(Large(), comm.rank)
    assert at_the_second_attempt(request.wait) == "large"
    assert not request


def check_a_wait_for_several_keeps_those_that_it_had_loaded(comm):
    requests = [comm.irecv() for _ in range(3)]
    for each in "first", Large(), "last":
        comm.send(each, comm.rank)
    assert at_the_second_attempt(lambda: MPI.Request.waitall(requests)) == ["first", "large", "last"]
    assert not any(requests)
