"""A queue that compiled code calls directly; `collections.deque` costs a method look-up per item."""

cimport cython


@cython.final
cdef class Fifo:
    def __cinit__(self):
        self._hold([None] * SMALL)

    cdef int _hold(self, list slots) except -1:
        self._items = PySequence_Fast_ITEMS(slots)
        self._head = 0
        self._mask = len(slots) - 1
        self._slots = slots
        return 0

    cdef int _grow(self) except -1:
        return self._hold(self.items() + [None] * self.count)

    cdef int _refuse(self) except -1:
        raise IndexError("the queue is empty")

    cpdef list items(self):
        cdef Py_ssize_t i
        return [self._slots[(self._head + i) & self._mask] for i in range(self.count)]

    cpdef list drain(self):
        items = self.items()
        self.count = 0
        self._hold([None] * SMALL)
        return items
