cimport cython


@cython.final
cdef class Fifo:
    cdef list _slots
    cdef Py_ssize_t _head, _mask
    cdef readonly Py_ssize_t count

    cpdef int push(self, object item) except -1
    cpdef object peek(self)
    cpdef object pop(self)
    cpdef list items(self)
    cpdef list drain(self)
