cpdef int recycle(type kind) except -1
