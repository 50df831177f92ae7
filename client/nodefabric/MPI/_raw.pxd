cimport cython
from libc.stdint cimport int64_t

from fabric_core.native.memory cimport Memory


cdef class SessionBase:
    cdef public bint finalized


cdef class HandleBase:
    cdef public object _state


cdef class Region:
    cdef object keeper  # keeps the memory alive
    cdef bint viewed
    cdef readonly int64_t address
    cdef readonly int64_t nbytes
    cdef readonly bint readonly
    cdef readonly object obj
    cdef readonly bytes code

    cdef void keep(self, object keeper)
    cpdef int lend(self, object exporter, bint writable, bint typed) except -1
    cpdef int point(self, int64_t address, int64_t nbytes, bint readonly, object obj, bytes code=*) except -1
    cpdef Memory span(self, int64_t address, int64_t nbytes)


cdef struct Step:
    int64_t offset, count, stride, length
    Step* inner
    int64_t inner_steps


@cython.final
cdef class CopyPlan:
    cdef Step* steps
    cdef int64_t count
    cdef list keep

    cdef Step repeated(self, int64_t count, int64_t extent) noexcept
    cpdef int copy(self, int64_t address, int64_t count, int64_t extent, Memory packed, bint packing) except -1
    cpdef bint reaches(self, int64_t address, int64_t count, int64_t extent, bint writable) noexcept


cpdef HandleBase new_handle(type kind, object state)
cpdef Memory lent(object exporter, bint writable)
cpdef int64_t plain_format(Memory loan) noexcept
cpdef bint exports_buffer(object candidate) noexcept
cpdef bint accessible(int64_t address, int64_t nbytes, bint writable) noexcept
