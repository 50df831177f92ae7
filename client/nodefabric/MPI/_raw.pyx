"""Memory named by its address, as MPI names it. Callers check bounds: nothing here does."""

cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_WRITABLE, PyBuffer_FillInfo, PyObject_CheckBuffer,
)
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject, PyTypeObject
from libc.errno cimport EFAULT, errno
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fabric_core.native.memory cimport Memory, allocate, exported

cdef extern from "<unistd.h>" nogil:
    long syscall(long, ...)

cdef extern from "<sys/syscall.h>":
    enum: SYS_futex

cdef extern from "<linux/futex.h>":
    enum: FUTEX_CMP_REQUEUE_PRIVATE, FUTEX_WAKE_OP_PRIVATE, FUTEX_OP_OR

cdef enum:
    PAGE = 4096  # no machine has smaller pages

cdef tuple NO_ARGUMENTS = ()


cpdef bint exports_buffer(object candidate) noexcept:
    return PyObject_CheckBuffer(candidate)


cpdef Memory lent(object exporter, bint writable):
    if not PyObject_CheckBuffer(exporter) or isinstance(exporter, Region):
        return None
    return exported(exporter, PyBUF_ANY_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0))


cpdef int64_t plain_format(Memory loan) noexcept:
    cdef const char* format = loan.view.format
    if format == NULL:
        return 0
    cdef bint paired = format[0] == b"Z"  # a complex number
    if format[paired] in b"bBhHiIlLqQfd?" and not format[paired + 1]:
        return paired << 8 | format[paired]
    return 0


cpdef bint accessible(int64_t address, int64_t nbytes, bint writable) noexcept:
    """Have the kernel touch a word of each page. It returns EFAULT where this process would crash.

    These futex calls wake nobody. One reads the word, and the other ORs it with 0, atomically.
    """
    cdef int unused = 0
    cdef long operation = FUTEX_WAKE_OP_PRIVATE if writable else FUTEX_CMP_REQUEUE_PRIVATE
    cdef uint64_t at = address & ~3
    cdef void* read
    if nbytes <= 0 or address <= 0:
        return nbytes == 0
    while at < <uint64_t>address + <uint64_t>nbytes:
        read = <void*>&unused if writable else <void*>at
        if syscall(SYS_futex, read, operation, 0L, 0L, at, <long>FUTEX_OP_OR << 28) < 0 and errno == EFAULT:
            return False
        at += PAGE - at % PAGE
    return True


cdef class SessionBase:
    pass


cdef class HandleBase:
    pass


cpdef HandleBase new_handle(type kind, object state):
    cdef HandleBase handle = (<PyTypeObject*>HandleBase).tp_new(kind, <PyObject*>NO_ARGUMENTS, NULL)
    handle._state = state
    return handle


cdef class Region:
    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.address, self.nbytes, self.readonly, flags)
        self.viewed = True

    cdef void keep(self, object keeper):
        # Some views, such as numpy.ndarray(buffer=...), hold only this object and never say when they go.
        self.keeper = (keeper, self.keeper) if self.viewed else keeper

    cpdef int lend(self, object exporter, bint writable, bint typed) except -1:
        cdef int flags = PyBUF_ANY_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0) | (PyBUF_FORMAT if typed else 0)
        cdef Region other
        cdef Memory loan
        if isinstance(exporter, Region) and not (writable and (<Region>exporter).readonly):
            other = <Region>exporter
            self.keep(other.keeper)
            self.address, self.nbytes, self.readonly, self.code = other.address, other.nbytes, other.readonly, b"B"
        else:
            loan = exported(exporter, flags)
            self.keep(loan)
            self.address, self.nbytes, self.readonly = <int64_t>loan.view.buf, loan.size, loan.view.readonly
            self.code = <bytes>loan.view.format if typed and loan.view.format != NULL else b"B"
        self.obj = exporter
        return 0

    cpdef int point(self, int64_t address, int64_t nbytes, bint readonly, object obj, bytes code=b"B") except -1:
        if obj is not self.obj:
            self.keep(obj)
        self.address, self.nbytes, self.readonly, self.obj, self.code = address, nbytes, readonly, obj, code
        return 0

    cpdef Memory span(self, int64_t address, int64_t nbytes):
        if nbytes == 0:
            return allocate(0)
        cdef Memory memory = Memory.__new__(Memory)
        memory.base = <char*>address
        memory.size = nbytes
        memory.owner = self.keeper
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


cdef bint _reaches(int64_t origin, Step* step, bint writable) noexcept:
    cdef int64_t at = origin + step.offset
    cdef int64_t index
    # A gap smaller than a page cannot skip a page, so such blocks are checked as one range.
    if step.inner == NULL and 0 <= step.stride < step.length + PAGE:
        return accessible(at, (step.count - 1) * step.stride + step.length, writable)
    for _ in range(step.count):
        if step.inner == NULL and not accessible(at, step.length, writable):
            return False
        for index in range(step.inner_steps):
            if not _reaches(at, step.inner + index, writable):
                return False
        at += step.stride
    return True


@cython.final
cdef class CopyPlan:
    def __cinit__(self, list steps):
        cdef Step* step
        self.steps = <Step*>PyMem_Calloc(len(steps) + 1, sizeof(Step))
        if self.steps == NULL:
            raise MemoryError()
        self.keep = []
        for offset, count, stride, body in steps:
            step = self.steps + self.count
            step.offset, step.count, step.stride = offset, count, stride
            if isinstance(body, CopyPlan):
                step.inner, step.inner_steps = (<CopyPlan>body).steps, (<CopyPlan>body).count
                self.keep.append(body)
            else:
                step.length = body
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.steps)

    cdef Step repeated(self, int64_t count, int64_t extent) noexcept:
        if self.count == 1 and self.steps.count == 1 and self.steps.inner == NULL:
            return Step(self.steps.offset, count, extent, self.steps.length, NULL, 0)
        return Step(0, count, extent, 0, self.steps, self.count)

    cpdef int copy(self, int64_t address, int64_t count, int64_t extent, Memory packed, bint packing) except -1:
        cdef Cursor cursor = Cursor(packed.base, packed.size, packing)
        cdef Step items = self.repeated(count, extent)
        _walk(&cursor, <char*>address, &items)
        return 0

    cpdef bint reaches(self, int64_t address, int64_t count, int64_t extent, bint writable) noexcept:
        cdef Step items = self.repeated(count, extent)
        return _reaches(address, &items, writable)
