# cython: nonecheck=False
# The accessors are defined here so that every module inlines them.

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memmove

cdef extern from "<endian.h>" nogil:
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef extern from "<stdatomic.h>" nogil:
    ctypedef int64_t atomic_word "_Atomic int64_t"
    enum: memory_order_acquire, memory_order_release, memory_order_seq_cst
    int64_t atomic_load_explicit(atomic_word*, int)
    void atomic_store_explicit(atomic_word*, int64_t, int)
    int64_t atomic_exchange(atomic_word*, int64_t)
    void atomic_thread_fence(int)

cdef extern from * nogil:
    bint unlikely(bint)


@cython.final
@cython.no_gc
cdef class Memory:
    cdef char* base
    cdef readonly int64_t size
    cdef object owner
    cdef Py_buffer view  # of a borrowed buffer; a small allocation keeps its bytes here instead
    cdef int origin
    cdef public bint is_region

    cdef int refuse(self, int64_t offset, int64_t length) except -1

    cdef inline int check(self, int64_t offset, int64_t length) except -1:
        """For a constant `length`, this is one comparison."""
        if unlikely(<uint64_t>offset >= <uint64_t>max(self.size - length + 1, 0)):
            self.refuse(offset, length)
            return -1
        return 0

    cdef inline char* at(self, int64_t offset, int64_t length) except NULL:
        if unlikely(<uint64_t>offset > <uint64_t>self.size or <uint64_t>length > <uint64_t>(self.size - offset)):
            self.refuse(offset, length)
            return NULL
        return self.base + offset

    cpdef inline int64_t address(self) noexcept:
        return <int64_t>self.base

    cpdef inline int64_t get(self, int64_t offset) except? -1:
        cdef uint64_t value
        self.check(offset, 8)
        memcpy(&value, self.base + offset, 8)
        return <int64_t>le64toh(value)

    cpdef inline int put(self, int64_t offset, int64_t value) except -1:
        cdef uint64_t little = htole64(<uint64_t>value)
        self.check(offset, 8)
        memcpy(self.base + offset, &little, 8)
        return 0

    cpdef inline int put4(self, int64_t offset, int64_t a, int64_t b, int64_t c, int64_t d) except -1:
        cdef uint64_t[4] little = [htole64(a), htole64(b), htole64(c), htole64(d)]
        self.check(offset, 32)
        memcpy(self.base + offset, little, 32)
        return 0

    cpdef inline int64_t acquire(self, int64_t offset) except? -1:
        self.check(offset, 8)
        return atomic_load_explicit(<atomic_word*>(self.base + offset), memory_order_acquire)

    cpdef inline int publish(self, int64_t offset, int64_t value) except -1:
        self.check(offset, 8)
        atomic_store_explicit(<atomic_word*>(self.base + offset), value, memory_order_release)
        return 0

    cpdef inline int64_t exchange(self, int64_t offset, int64_t value) except? -1:
        self.check(offset, 8)
        return atomic_exchange(<atomic_word*>(self.base + offset), value)

    cpdef inline int copy(self, int64_t offset, Memory source, int64_t start, int64_t length) except -1:
        memmove(self.at(offset, length), source.at(start, length), length)
        return 0

    cpdef bint is_heap(self) noexcept
    cpdef Memory clone(self, int64_t offset, int64_t length)
    cpdef Memory part(self, int64_t offset, int64_t length, object keep=*)
    cpdef bytes read(self, int64_t offset, int64_t length)


cdef Memory adopt(char* base, int64_t size)
cpdef Memory allocate(int64_t size)
cpdef Memory zeroed(int64_t size)
cdef Memory exported(object exporter, int flags)
cpdef Memory borrow(object buffer, bint writable=*)
cpdef int fence() noexcept
