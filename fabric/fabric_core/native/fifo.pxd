# cython: boundscheck=False, wraparound=False, nonecheck=False
# The common calls are defined here so that every module inlines them.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object)

cdef enum:
    SMALL = 4
    LARGE = 4096


@cython.final
cdef class Fifo:
    cdef list _slots
    cdef PyObject** _items  # the items of `_slots`; unused slots hold None
    cdef Py_ssize_t _head, _mask
    cdef readonly Py_ssize_t count

    cdef int _hold(self, list slots) except -1
    cdef int _grow(self) except -1
    cdef int _refuse(self) except -1

    cpdef inline int push(self, object item) except -1:
        if self.count > self._mask:
            self._grow()
        cdef PyObject** slot = self._items + ((self._head + self.count) & self._mask)
        Py_XDECREF(slot[0])
        Py_INCREF(item)
        slot[0] = <PyObject*>item
        self.count += 1
        return 0

    cpdef inline object peek(self):
        if not self.count:
            self._refuse()
        return <object>self._items[self._head]

    cpdef inline object last(self):
        if not self.count:
            self._refuse()
        return <object>self._items[(self._head + self.count - 1) & self._mask]

    cpdef inline object pop(self):
        item = self.peek()
        Py_XDECREF(<PyObject*>item)
        Py_INCREF(None)
        self._items[self._head] = <PyObject*>None
        self._head = (self._head + 1) & self._mask
        self.count -= 1
        if not self.count and self._mask > LARGE:
            self.drain()  # frees the large list that a burst has left
        return item

    cpdef list items(self)
    cpdef list drain(self)
