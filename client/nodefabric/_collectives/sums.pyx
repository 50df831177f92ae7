"""Sums of a few numbers, on which NumPy would spend far longer than the network does."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fabric_core.native.memory cimport Memory

ctypedef fused number:
    double
    float
    uint64_t
    uint32_t


cdef inline void _add(char* left, char* right, int64_t size, number kind) noexcept:
    cdef number one, other
    cdef int64_t at
    for at in range(0, size - <int64_t>sizeof(number) + 1, sizeof(number)):
        memcpy(&one, left + at, sizeof(number))
        memcpy(&other, right + at, sizeof(number))
        other = one + other
        memcpy(right + at, &other, sizeof(number))


def add(Memory left not None, Memory right not None, bint floating, int itemsize):
    cdef char* addends = left.at(0, right.size)
    if floating and itemsize == 8:
        _add(addends, right.base, right.size, <double>0)
    elif floating:
        _add(addends, right.base, right.size, <float>0)
    elif itemsize == 8:
        _add(addends, right.base, right.size, <uint64_t>0)
    else:
        _add(addends, right.base, right.size, <uint32_t>0)
    return right
