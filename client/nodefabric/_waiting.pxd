cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Guard:
    cdef unsigned long _owner

    cpdef int enter(self) except -1
    cpdef int leave(self) noexcept


cpdef int sleep_on(int one, int other, int64_t timeout) except -1
cpdef int run_signal_handlers() except -1
