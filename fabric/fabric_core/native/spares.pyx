"""Free lists by size. Cython's own do not serve subclasses, and CPython's allocator costs 200 instructions."""

from cpython.object cimport PyObject, Py_TPFLAGS_HAVE_GC, Py_TPFLAGS_HEAPTYPE
from libc.string cimport memset

cdef extern from "Python.h":
    """
    #ifdef __SANITIZE_ADDRESS__
    #define KEPT 0  /* so that it sees every use after a free */
    #else
    #define KEPT 256
    #endif
    """
    const int KEPT
    ctypedef struct PyTypeObject:
        Py_ssize_t tp_basicsize
        unsigned long tp_flags
        PyObject* (*tp_alloc)(PyTypeObject*, Py_ssize_t) noexcept
        void (*tp_free)(void*) noexcept
    PyTypeObject* Py_TYPE(void*)
    PyObject* PyType_GenericAlloc(PyTypeObject*, Py_ssize_t)
    PyObject* PyObject_Init(PyObject*, PyTypeObject*)
    void PyObject_GC_Track(void*)
    void PyObject_GC_Del(void*)

cdef enum:
    WORD = 8
    SIZES = 64

cdef struct Spare:
    Spare* next

cdef struct Pile:
    Spare* top
    int count

cdef Pile _piles[SIZES]


cdef PyObject* _allocate(PyTypeObject* kind, Py_ssize_t items) noexcept:
    cdef size_t size = kind.tp_basicsize
    if size >= SIZES * WORD or not _piles[size // WORD].count:
        return PyType_GenericAlloc(kind, items)
    cdef Pile* pile = &_piles[size // WORD]
    cdef Spare* spare = pile.top
    pile.top = spare.next
    pile.count -= 1
    memset(spare, 0, size)
    PyObject_Init(<PyObject*>spare, kind)
    PyObject_GC_Track(spare)
    return <PyObject*>spare


cdef void _free(void* dead) noexcept:
    cdef size_t size = Py_TYPE(dead).tp_basicsize
    if size >= SIZES * WORD or _piles[size // WORD].count >= KEPT:
        PyObject_GC_Del(dead)
        return
    cdef Pile* pile = &_piles[size // WORD]
    (<Spare*>dead).next = pile.top
    pile.top = <Spare*>dead
    pile.count += 1


cpdef int recycle(type kind) except -1:
    cdef PyTypeObject* slots = <PyTypeObject*>kind
    # Only objects with the collector's header, and no other, can take each other's place.
    if slots.tp_flags & (Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HEAPTYPE) == Py_TPFLAGS_HAVE_GC:
        slots.tp_alloc = _allocate
        slots.tp_free = _free
    return 0
