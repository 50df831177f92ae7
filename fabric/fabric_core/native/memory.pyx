"""A span of raw memory whose every access is checked against its bounds."""

cimport cython
from cpython.buffer cimport (
    PyBUF_FORMAT, PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release,
    PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_CheckExact, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.exc cimport PyErr_Clear
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

cdef extern from "Python.h":
    int try_buffer "PyObject_GetBuffer"(object, Py_buffer*, int)  # does not raise, but sets the error
    bint PyMemoryView_Check(object)
    void* PyMemoryView_GET_BASE(object)

cdef enum:
    FOREIGN, HEAP, LENT, ADOPTED


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Memory:
    def __dealloc__(self):
        if self.origin == HEAP:
            PyMem_Free(self.base)
        elif self.origin == LENT:
            PyBuffer_Release(&self.view)
        elif self.origin == ADOPTED:
            free(self.base)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.base, self.size, 0, flags)

    cdef int refuse(self, int64_t offset, int64_t length) except -1:
        raise IndexError(f"{length} bytes at {offset} lie outside a memory of {self.size}")

    cpdef bint is_heap(self) noexcept:
        return self.origin == HEAP

    cpdef Memory clone(self, int64_t offset, int64_t length):
        cdef char* start = self.at(offset, length)
        cdef Memory twin = allocate(length)
        memcpy(twin.base, start, length)
        return twin

    cpdef Memory part(self, int64_t offset, int64_t length, object keep=None):
        cdef Memory span = Memory.__new__(Memory)
        span.base = self.at(offset, length)
        span.size = length
        span.owner = (self, keep)
        return span

    cpdef bytes read(self, int64_t offset, int64_t length):
        return PyBytes_FromStringAndSize(self.at(offset, length), length)


cdef Memory _owning(void* base, int64_t size):
    if base == NULL:
        raise MemoryError(f"cannot allocate {size} bytes")
    cdef Memory memory = Memory.__new__(Memory)
    memory.base = <char*>base
    memory.size = size
    memory.origin = HEAP
    return memory


cdef Memory adopt(char* base, int64_t size):
    """Take over what came from `malloc`."""
    cdef Memory memory = _owning(base, size)
    memory.origin = ADOPTED
    return memory


cpdef Memory allocate(int64_t size):
    cdef Memory memory
    if 0 <= size <= <int64_t>sizeof(Py_buffer):
        memory = Memory.__new__(Memory)
        if <size_t>&memory.view % 16 == 0:
            memory.base = <char*>&memory.view
            memory.size = size
            return memory
    return _owning(PyMem_Malloc(size), size)


cpdef Memory zeroed(int64_t size):
    return _owning(PyMem_Calloc(size, 1), size)


cdef bint _names_objects(const char* format) noexcept:
    """Whether a buffer's format has the code O. The names of fields stand between colons."""
    cdef bint in_name = False
    while format != NULL and format[0]:
        if format[0] == b"O" and not in_name:
            return True
        in_name ^= format[0] == b":"
        format += 1
    return False


cdef Memory exported(object exporter, int flags):
    """Get the buffer that `flags` ask for. Raises `TypeError` if it holds references to Python objects."""
    cdef Memory memory = Memory.__new__(Memory)
    cdef Py_buffer* view = &memory.view
    cdef bint objects
    if try_buffer(exporter, view, flags | PyBUF_FORMAT) == 0:
        objects = _names_objects(view.format)
    else:  # NumPy has no format for dates or variable-length strings. Any other error is raised again below.
        PyErr_Clear()
        objects = getattr(getattr(exporter, "dtype", None), "hasobject", False)
        PyObject_GetBuffer(exporter, view, flags)
    memory.origin = LENT
    if objects:
        raise TypeError(
            "the buffer holds Python objects, whose addresses mean nothing to another process; "
            "pickle them, or use an array of numbers"
        )
    if PyMemoryView_Check(exporter) and PyMemoryView_GET_BASE(exporter) != NULL:
        behind = <object>PyMemoryView_GET_BASE(exporter)
        if PyObject_CheckBuffer(behind) and type(behind) not in (Memory, bytes, bytearray):
            exported(behind, PyBUF_STRIDES)  # check the original, since a cast hides its format
    memory.base = <char*>view.buf if view.len else <char*>view
    memory.size = view.len
    return memory


cdef inline bint _is_contiguous(Py_buffer* view) noexcept:
    if view.ndim == 1 and view.strides != NULL and view.strides[0] == view.itemsize:
        return True
    return PyBuffer_IsContiguous(view, b"C")


cpdef Memory borrow(object buffer, bint writable=False):
    if type(buffer) is Memory:
        return <Memory>buffer
    cdef Memory memory
    if PyBytes_CheckExact(buffer) and not writable:
        memory = Memory.__new__(Memory)
        memory.base = PyBytes_AS_STRING(buffer)
        memory.size = PyBytes_GET_SIZE(buffer)
        memory.owner = buffer
        return memory
    memory = exported(buffer, PyBUF_STRIDES)
    if writable and memory.view.readonly:
        raise TypeError(f"the buffer is read-only ({type(buffer).__name__}); use a bytearray or an array")
    if not _is_contiguous(&memory.view):
        raise ValueError("the buffer is not C-contiguous; copy it first, as numpy.ascontiguousarray() does")
    return memory


cpdef int fence() noexcept:
    atomic_thread_fence(memory_order_seq_cst)
    return 0
