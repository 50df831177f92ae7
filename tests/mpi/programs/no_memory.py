"""Receives that run out of memory while they unpickle. In nodefabric.MPI they can be tried again."""

import contextlib
import itertools

from mpi4py import MPI

ATTEMPTS = itertools.count()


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
