cimport cython
from libc.stdint cimport int64_t

cpdef int64_t clock() noexcept nogil
cpdef int current_core() noexcept
cpdef int ask_for_slice(int64_t length) except -1


@cython.final
cdef class Spinner:
    cdef readonly int64_t limit, lent
    cdef int64_t _least, _shy_until, _penalty, _calm

    cpdef bint willing(self, int64_t now) noexcept nogil
    cpdef int64_t pause(self, int64_t now) noexcept nogil
    cpdef int learn(self, int64_t idle) noexcept
