cimport cython
from libc.stdint cimport int64_t

cpdef int64_t clock() noexcept nogil
cpdef int current_core() noexcept
cpdef int use_short_slices(bint wanted) except -1


@cython.final
cdef class Spinner:
    cdef void* _state  # a `struct spinner`; `void*` so that other modules need not include its header

    cpdef bint willing(self, int64_t now, int64_t idle) noexcept
    cpdef int64_t pause(self, int64_t now) noexcept
    cpdef int64_t lent(self) noexcept
    cpdef int learn(self, int64_t idle) noexcept
