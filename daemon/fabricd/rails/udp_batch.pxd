cimport cython
from libc.stdint cimport int64_t

from fabric_core.native.memory cimport Memory


@cython.final
cdef class SendBatch:
    cdef Memory _storage
    cdef int _first, _messages, _datagrams
    cdef public int most_segments
    cdef readonly int error

    cpdef bint has_room(self) noexcept
    cpdef int add(self, Memory address, Memory data, int64_t start, int64_t length) except -1
    cpdef int send(self, int fd) noexcept


@cython.final
cdef class ReceiveBatch:
    cdef Memory _storage
    cdef int _used
    cdef int64_t _wall_time
    cdef readonly Memory data
    cdef readonly int64_t start, length, segment, waited

    cpdef int receive(self, int fd) noexcept
    cpdef int select(self, int index) except -1
    cpdef bytes source(self)
