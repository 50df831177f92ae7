# cython: boundscheck=False, wraparound=False, nonecheck=False
"""A queue that compiled code calls directly; `collections.deque` costs a method look-up per item."""

cimport cython

cdef enum:
    SMALL = 4
    LARGE = 4096


@cython.final
cdef class Fifo:
    def __cinit__(self):
        self._slots = [None] * SMALL
        self._mask = SMALL - 1

    cpdef int push(self, object item) except -1:
        if self.count > self._mask:
            self._slots = self.items() + [None] * self.count
            self._head = 0
            self._mask = 2 * self.count - 1
        self._slots[(self._head + self.count) & self._mask] = item
        self.count += 1
        return 0

    cpdef object peek(self):
        if not self.count:
            raise IndexError("the queue is empty")
        return self._slots[self._head]

    cpdef object pop(self):
        item = self.peek()
        self._slots[self._head] = None
        self._head = (self._head + 1) & self._mask
        self.count -= 1
        if not self.count and self._mask > LARGE:
            self.drain()  # gives back what a burst took
        return item

    cpdef list items(self):
        cdef Py_ssize_t i
        return [self._slots[(self._head + i) & self._mask] for i in range(self.count)]

    cpdef list drain(self):
        items = self.items()
        self._slots = [None] * SMALL
        self._head = self.count = 0
        self._mask = SMALL - 1
        return items
