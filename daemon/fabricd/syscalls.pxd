cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.uio cimport iovec

from fabric_core.native.memory cimport Memory

cdef extern from "<sys/epoll.h>" nogil:
    union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data


@cython.final
cdef class Poller:
    cdef readonly int fd, timer
    cdef epoll_event _events[128]

    cpdef int watch(self, int fd, bint known, bint writable, bint edge) except -1
    cpdef int unwatch(self, int fd) noexcept
    cpdef int poll(self, bint wait) noexcept
    cpdef int ready(self, int index) noexcept
    cpdef bint readable(self, int index) noexcept
    cpdef bint writable(self, int index) noexcept
    cpdef int set_timer(self, int64_t when) noexcept


@cython.final
cdef class Gather:
    cdef iovec _spans[64]
    cdef int _count
    cdef readonly int64_t size

    cpdef bint full(self) noexcept
    cpdef int add(self, Memory memory, int64_t start, int64_t length) except -1
    cpdef int64_t send(self, int fd) except -1
    cpdef Memory take(self)


cpdef int64_t scatter(
    int fd, Memory first, int64_t first_at, int64_t first_length, Memory rest, int64_t rest_at, int64_t rest_length
) except -2
cpdef int wake_client(int fd) noexcept
