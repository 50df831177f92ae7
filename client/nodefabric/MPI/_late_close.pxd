cpdef bint close_unless_exit_fails(object endpoint, list watchers, int context, int farewell) except -1
