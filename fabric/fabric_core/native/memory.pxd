cimport cython
from libc.stdint cimport int64_t


@cython.final
@cython.no_gc
cdef class Memory:
    cdef char* base
    cdef readonly int64_t size
    cdef object owner
    cdef int origin
    cdef Py_buffer* lent
    cdef int64_t small[2]

    cdef char* at(self, int64_t offset, int64_t length) except NULL
    cpdef int64_t address(self) noexcept
    cpdef bint is_heap(self) noexcept
    cpdef int64_t get(self, int64_t offset) except? -1
    cpdef int put(self, int64_t offset, int64_t value) except -1
    cpdef int64_t acquire(self, int64_t offset) except? -1
    cpdef int publish(self, int64_t offset, int64_t value) except -1
    cpdef int64_t exchange(self, int64_t offset, int64_t value) except? -1
    cpdef int put4(self, int64_t offset, int64_t a, int64_t b, int64_t c, int64_t d) except -1
    cpdef int copy(self, int64_t offset, Memory source, int64_t start, int64_t length) except -1
    cpdef Memory clone(self, int64_t offset, int64_t length)
    cpdef Memory part(self, int64_t offset, int64_t length, object keep=*)
    cpdef bytes read(self, int64_t offset, int64_t length)


cpdef Memory allocate(int64_t size)
cpdef Memory zeroed(int64_t size)
cpdef Memory borrow(object buffer, bint writable=*)
cpdef int fence() noexcept
