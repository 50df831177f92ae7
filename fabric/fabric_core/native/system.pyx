# cython: nonecheck=False
"""The clock, bells and spinning that the daemon and the SDK share. The protocol itself uses none of it."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<sched.h>" nogil:
    int sched_getcpu()
    int sched_yield()

cdef extern from "<sys/syscall.h>" nogil:
    enum: SYS_sched_getattr, SYS_sched_setattr
    long syscall(long, ...)

cdef struct Scheduling:  # the kernel's sched_attr, which glibc declares only from 2.41
    uint32_t size, policy
    uint64_t flags
    int32_t nice
    uint32_t priority
    uint64_t runtime, deadline, period

cdef enum:
    SLICE = 1000  # a yield this long gave a whole time slice away
    SWITCH = 2  # what a yield costs when nobody else has work
    STRETCH = 8
    MIN_PENALTY = 2000
    MAX_PENALTY = 256000
    FORGIVEN = 64  # quick yields in a row that end a penalty's growth


cpdef int64_t clock() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1000000 + now.tv_nsec // 1000


cpdef int current_core() noexcept:
    return sched_getcpu() + 1


cpdef int ask_for_slice(int64_t length) except -1:
    cdef Scheduling scheduling
    if syscall(SYS_sched_getattr, 0, &scheduling, sizeof(scheduling), 0) < 0:
        PyErr_SetFromErrno(OSError)
    scheduling.runtime = length * 1000
    if syscall(SYS_sched_setattr, 0, &scheduling, 0) < 0:
        PyErr_SetFromErrno(OSError)
    return 0


@cython.final
cdef class Spinner:
    def __init__(self, int64_t limit):
        self.limit = self._least = limit

    cpdef int learn(self, int64_t idle) noexcept:
        # Waking costs tens of microseconds, which makes the other side's gap longer, so that it sleeps too.
        self.limit = self._least * (STRETCH if idle < STRETCH * self._least else 1)
        return 0

    cpdef bint willing(self, int64_t now) noexcept nogil:
        return self.limit > 0 and now >= self._shy_until

    cpdef int64_t pause(self, int64_t now) noexcept nogil:
        sched_yield()
        cdef int64_t after = clock()
        self.lent = 0
        if after - now < SLICE:
            self.lent = max(after - now - SWITCH, 0)
            self._calm += 1
            return after
        # One slow yield is an accident. A second soon after means that a busy process shares the core.
        self._penalty = 0 if self._calm >= FORGIVEN else min(max(4 * self._penalty, MIN_PENALTY), MAX_PENALTY)
        self._shy_until = after + self._penalty
        self._calm = 0
        return after
