# cython: nonecheck=False
"""Binds the client library's clock, spinner and time slices for drivers. The protocol uses none of them."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

cdef extern from "<sched.h>" nogil:
    int sched_getcpu()

cdef extern from "base/spin.h" nogil:
    struct spinner:
        int64_t least, limit, lent
    int64_t monotonic()
    bint spin_willing(const spinner* state, int64_t now)
    void spin_learn(spinner* state, int64_t idle)
    int64_t spin_pause(spinner* state, int64_t now)

cdef extern from "base/time_slice.h":
    int c_use_short_slices "use_short_slices"(bint wanted)


cpdef int64_t clock() noexcept nogil:
    return monotonic()


cpdef int current_core() noexcept:
    return sched_getcpu() + 1


cpdef int use_short_slices(bint wanted) except -1:
    if c_use_short_slices(wanted) < 0:
        PyErr_SetFromErrno(OSError)
    return 0


@cython.final
cdef class Spinner:
    def __cinit__(self, int64_t limit):
        cdef spinner* state = <spinner*>calloc(1, sizeof(spinner))
        if state == NULL:
            raise MemoryError
        state.least = state.limit = limit
        self._state = state

    def __dealloc__(self):
        free(self._state)

    cpdef bint willing(self, int64_t now, int64_t idle) noexcept:
        cdef spinner* state = <spinner*>self._state
        return idle < state.limit and spin_willing(state, now)

    cpdef int64_t pause(self, int64_t now) noexcept:
        return spin_pause(<spinner*>self._state, now)

    cpdef int64_t lent(self) noexcept:
        return (<spinner*>self._state).lent

    cpdef int learn(self, int64_t idle) noexcept:
        spin_learn(<spinner*>self._state, idle)
        return 0
