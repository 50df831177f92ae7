"""A span of raw memory whose every access is checked against its bounds."""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_CheckExact, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memmove

cdef extern from "<endian.h>" nogil:
    uint64_t htole64(uint64_t)
    uint64_t le64toh(uint64_t)

cdef extern from * nogil:
    enum: __ATOMIC_ACQUIRE, __ATOMIC_RELEASE, __ATOMIC_SEQ_CST
    int64_t __atomic_load_n(int64_t*, int)
    void __atomic_store_n(int64_t*, int64_t, int)
    int64_t __atomic_exchange_n(int64_t*, int64_t, int)
    void __atomic_thread_fence(int)

cdef enum:
    FOREIGN, HEAP


cdef char* _outside(Memory memory, int64_t offset, int64_t length) except NULL:
    raise IndexError(f"{length} bytes at {offset} lie outside a memory of {memory.size}")


@cython.nonecheck(False)
cdef inline char* _at(Memory memory, int64_t offset, int64_t length) except NULL:
    if <uint64_t>offset > <uint64_t>memory.size or <uint64_t>length > <uint64_t>(memory.size - offset):
        return _outside(memory, offset, length)
    return memory.base + offset


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Memory:
    def __dealloc__(self):
        if self.origin == HEAP:
            PyMem_Free(self.base)
        if self.lent != NULL:
            PyBuffer_Release(self.lent)
            PyMem_Free(self.lent)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.base, self.size, 0, flags)

    cdef char* at(self, int64_t offset, int64_t length) except NULL:
        return _at(self, offset, length)

    cpdef int64_t address(self) noexcept:
        return <int64_t>self.base

    cpdef bint is_heap(self) noexcept:
        return self.origin == HEAP

    cpdef int64_t get(self, int64_t offset) except? -1:
        cdef uint64_t value
        memcpy(&value, _at(self, offset, 8), 8)
        return <int64_t>le64toh(value)

    cpdef int put(self, int64_t offset, int64_t value) except -1:
        cdef uint64_t little = htole64(<uint64_t>value)
        memcpy(_at(self, offset, 8), &little, 8)
        return 0

    cpdef int64_t acquire(self, int64_t offset) except? -1:
        return __atomic_load_n(<int64_t*>_at(self, offset, 8), __ATOMIC_ACQUIRE)

    cpdef int publish(self, int64_t offset, int64_t value) except -1:
        __atomic_store_n(<int64_t*>_at(self, offset, 8), value, __ATOMIC_RELEASE)
        return 0

    cpdef int64_t exchange(self, int64_t offset, int64_t value) except? -1:
        return __atomic_exchange_n(<int64_t*>_at(self, offset, 8), value, __ATOMIC_SEQ_CST)

    cpdef int put4(self, int64_t offset, int64_t a, int64_t b, int64_t c, int64_t d) except -1:
        cdef uint64_t[4] little = [htole64(a), htole64(b), htole64(c), htole64(d)]
        memcpy(_at(self, offset, 32), little, 32)
        return 0

    cpdef int copy(self, int64_t offset, Memory source, int64_t start, int64_t length) except -1:
        memmove(_at(self, offset, length), source.at(start, length), length)
        return 0

    cpdef Memory clone(self, int64_t offset, int64_t length):
        cdef char* start = _at(self, offset, length)
        cdef Memory twin = allocate(length)
        memcpy(twin.base, start, length)
        return twin

    cpdef Memory part(self, int64_t offset, int64_t length, object keep=None):
        cdef Memory span = Memory.__new__(Memory)
        span.base = _at(self, offset, length)
        span.size = length
        span.owner = (self, keep)
        return span

    cpdef bytes read(self, int64_t offset, int64_t length):
        return PyBytes_FromStringAndSize(_at(self, offset, length), length)


cdef Memory _owning(void* base, int64_t size):
    if base == NULL:
        raise MemoryError(f"cannot allocate {size} bytes")
    cdef Memory memory = Memory.__new__(Memory)
    memory.base = <char*>base
    memory.size = size
    memory.origin = HEAP
    return memory


cpdef Memory allocate(int64_t size):
    cdef Memory memory
    if 0 <= size <= 16:
        memory = Memory.__new__(Memory)
        if <size_t>memory.small % 16 == 0:
            memory.base = <char*>memory.small
            memory.size = size
            return memory
    return _owning(PyMem_Malloc(size), size)


cpdef Memory zeroed(int64_t size):
    return _owning(PyMem_Calloc(size, 1), size)


cdef bint _holds_objects(object buffer) except -1:
    return getattr(getattr(buffer, "dtype", None), "hasobject", False)


cpdef Memory borrow(object buffer, bint writable=False):
    cdef Memory memory = Memory.__new__(Memory)
    if PyBytes_CheckExact(buffer) and not writable:
        memory.base = PyBytes_AS_STRING(buffer)
        memory.size = PyBytes_GET_SIZE(buffer)
        memory.owner = buffer
        return memory
    cdef Py_buffer* view = <Py_buffer*>PyMem_Calloc(1, sizeof(Py_buffer))
    if view == NULL:
        raise MemoryError()
    memory.lent = view
    PyObject_GetBuffer(buffer, view, PyBUF_STRIDES)
    if view.itemsize == sizeof(void*) and _holds_objects(buffer):
        raise TypeError("the array holds Python objects, whose addresses mean nothing to another process")
    if writable and view.readonly:
        raise TypeError(f"the buffer is read-only ({type(buffer).__name__}); use a bytearray or an array")
    if not PyBuffer_IsContiguous(view, b"C"):
        raise ValueError("the buffer is not C-contiguous; copy it first, as numpy.ascontiguousarray() does")
    memory.base = <char*>view.buf if view.len else <char*>memory.small
    memory.size = view.len
    return memory


cpdef int fence() noexcept:
    __atomic_thread_fence(__ATOMIC_SEQ_CST)
    return 0
