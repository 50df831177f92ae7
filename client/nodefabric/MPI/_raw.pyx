"""Memory named by its address, as MPI names it. Callers check bounds: nothing here does."""

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE,
    PyBuffer_FillInfo, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fabric_core.native.memory cimport Memory, allocate


cpdef bint exports_buffer(object candidate) noexcept:
    return PyObject_CheckBuffer(candidate)


cdef class Region:
    def __dealloc__(self):
        PyBuffer_Release(&self.lent)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.address, self.nbytes, self.readonly, flags)

    cpdef int lend(self, object exporter, bint writable, bint typed) except -1:
        cdef int flags = PyBUF_ANY_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0) | (PyBUF_FORMAT if typed else 0)
        PyBuffer_Release(&self.lent)
        PyObject_GetBuffer(exporter, &self.lent, flags)
        self.address, self.nbytes, self.readonly = <int64_t>self.lent.buf, self.lent.len, self.lent.readonly
        self.obj = exporter
        self.code = <bytes>self.lent.format if typed and self.lent.format != NULL else b"B"
        return 0

    cpdef int point(self, int64_t address, int64_t nbytes, bint readonly, object obj, bytes code=b"B") except -1:
        if obj is not self.obj:
            PyBuffer_Release(&self.lent)
        self.address, self.nbytes, self.readonly, self.obj, self.code = address, nbytes, readonly, obj, code
        return 0

    cpdef Memory span(self, int64_t address, int64_t nbytes):
        if nbytes == 0:
            return allocate(0)
        cdef Memory memory = Memory.__new__(Memory)
        memory.base = <char*>address
        memory.size = nbytes
        memory.owner = self
        return memory


cdef struct Cursor:
    char* packed
    int64_t left
    bint packing


cdef inline void _strided(
    char* target, int64_t target_stride, char* source, int64_t source_stride, int64_t count, size_t length
) noexcept nogil:
    for _ in range(count):
        memcpy(target, source, length)
        target += target_stride
        source += source_stride


cdef void _blocks(Cursor* cursor, char* at, int64_t count, int64_t stride, int64_t length) noexcept nogil:
    cdef char* target = cursor.packed if cursor.packing else at
    cdef char* source = at if cursor.packing else cursor.packed
    cdef int64_t target_stride = length if cursor.packing else stride
    cdef int64_t source_stride = stride if cursor.packing else length
    # With a constant length, the compiler turns memcpy into one move.
    if length == 8:
        _strided(target, target_stride, source, source_stride, count, 8)
    elif length == 4:
        _strided(target, target_stride, source, source_stride, count, 4)
    else:
        _strided(target, target_stride, source, source_stride, count, length)
    cursor.packed += count * length
    cursor.left -= count * length


cdef void _walk(Cursor* cursor, char* origin, Step* step) noexcept nogil:
    cdef char* at = origin + step.offset
    cdef int64_t whole, index
    if step.inner != NULL:
        for _ in range(step.count):
            for index in range(step.inner_steps):
                if cursor.left == 0:
                    return
                _walk(cursor, at, step.inner + index)
            at += step.stride
    elif step.count * step.length <= cursor.left:
        _blocks(cursor, at, step.count, step.stride, step.length)
    else:  # a message may end anywhere, even within a block
        whole = cursor.left // step.length
        _blocks(cursor, at, whole, step.stride, step.length)
        _blocks(cursor, at + whole * step.stride, 1, 0, cursor.left)


@cython.final
cdef class Plan:
    def __cinit__(self, list steps):
        cdef Step* step
        self.steps = <Step*>PyMem_Calloc(len(steps) + 1, sizeof(Step))
        if self.steps == NULL:
            raise MemoryError()
        self.keep = []
        for offset, count, stride, body in steps:
            step = self.steps + self.count
            step.offset, step.count, step.stride = offset, count, stride
            if isinstance(body, Plan):
                step.inner, step.inner_steps = (<Plan>body).steps, (<Plan>body).count
                self.keep.append(body)
            else:
                step.length = body
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.steps)

    cpdef int copy(self, int64_t address, int64_t count, int64_t extent, Memory packed, bint packing) except -1:
        cdef Cursor cursor = Cursor(packed.base, packed.size, packing)
        cdef Step items = Step(0, count, extent, 0, self.steps, self.count)
        if self.count == 1 and self.steps.count == 1 and self.steps.inner == NULL:
            items = Step(self.steps.offset, count, extent, self.steps.length, NULL, 0)
        _walk(&cursor, <char*>address, &items)
        return 0
