cimport cython
from libc.stdint cimport int64_t

from fabric_core.native.memory cimport Memory


@cython.final
cdef class Session:
    # Each points to a `struct cipher`. They are `void*` so that other modules need not include its header.
    cdef void* _sending
    cdef void* _receiving
    cdef object _keyring

    cpdef int64_t counter(self) noexcept
    cpdef int seal(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length, Memory header) except -1
    cpdef bint open(
        self, int64_t counter, Memory out, int64_t at, Memory data, int64_t start, int64_t length, Memory header
    ) except -1
    cpdef int64_t seal_record(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length) except -1
    cpdef bint open_record(self, Memory out, int64_t at, Memory data, int64_t start, int64_t length) except -1
    cpdef int count_failure(self) except -1
