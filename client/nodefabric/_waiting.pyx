"""The two ways in which a client's thread waits: for the engine, and for a bell."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from posix.time cimport timespec
from posix.unistd cimport usleep

from fabric_core.native.system cimport hush_bell

cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident()

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events, revents
    int ppoll(pollfd*, unsigned long, const timespec*, const void*)

cdef enum:
    LONGEST_SLEEP = 500000  # a signal that lands just before the sleep, or on another thread, waits this long


@cython.final
cdef class Guard:
    cpdef int enter(self) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
        if self._owner == me:
            raise RuntimeError("the endpoint was called from a finalizer or signal handler that interrupted it")
        while self._owner:
            with nogil:
                usleep(20)
        self._owner = me
        return 0

    cpdef int leave(self) noexcept:
        self._owner = 0
        return 0


cpdef int sleep_on(int one, int other, int64_t timeout) except -1:
    cdef pollfd[2] bells = [pollfd(one, POLLIN, 0), pollfd(other, POLLIN, 0)]
    cdef timespec span = timespec(0, min(timeout, LONGEST_SLEEP) * 1000)
    with nogil:
        ppoll(bells, 2, &span, NULL)
    for i in range(2):
        if bells[i].revents & POLLIN:
            hush_bell(bells[i].fd)
    return 0


cpdef int run_signal_handlers() except -1:
    return PyErr_CheckSignals()
