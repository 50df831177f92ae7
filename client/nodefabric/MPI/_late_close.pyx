"""Closes a rank's endpoint after Python has shut down, when the exit status is known at last.

A rank that exits with sends that nobody has received yet must wait for them if it has succeeded, since their
receivers may only be slow. If it has failed, it must not: they may never come. Python tells an `atexit` hook
nothing of the status, but the C library's `on_exit` passes it to its handlers. By then no Python object may be
touched, so the handler calls libnf itself.
"""

from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.stdio cimport fprintf, stderr
from libc.stdlib cimport calloc
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport getpid

from nodefabric._libnf.core cimport NF_CLOSE, NF_SEND, Contact, Core, bool, nf_endpoint, nf_request

import os

from nodefabric._libnf import core as binding

cdef extern from "<dlfcn.h>":
    void* RTLD_DEFAULT

cdef extern from "<poll.h>" nogil:
    enum: POLLRDHUP
    struct pollfd:
        int fd
        short events
    int poll(pollfd*, unsigned long, int)

cdef enum:
    DAEMON_CHECK_INTERVAL = 100_000  # µs

ctypedef void (*exit_handler)(int status, void* argument) noexcept nogil
ctypedef int (*on_exit_function)(exit_handler, void* argument) noexcept nogil
ctypedef bool (*start_function)(nf_endpoint*, nf_request*) noexcept nogil
ctypedef nf_request* (*reap_function)(nf_endpoint*, int64_t* count) noexcept nogil
ctypedef int (*wait_function)(nf_endpoint*, int64_t count, int64_t deadline) noexcept nogil


cdef struct LateClose:
    nf_endpoint* ep
    int pid, rank, control_socket
    nf_request* farewells
    int64_t farewell_count
    nf_request close
    start_function nf_start
    reap_function nf_reap
    wait_function nf_wait


cdef LateClose planned  # a process is at most one rank


cpdef bint close_unless_exit_fails(object endpoint, list watchers, int context, int farewell) except -1:
    cdef on_exit_function on_exit = <on_exit_function>dlsym(RTLD_DEFAULT, "on_exit")  # musl lacks it
    cdef Contact watcher
    cdef nf_request* send
    if on_exit == NULL:
        return False
    planned.nf_start = <start_function>_in_libnf("nf_start")
    planned.nf_reap = <reap_function>_in_libnf("nf_reap")
    planned.nf_wait = <wait_function>_in_libnf("nf_wait")
    planned.ep, planned.control_socket = (<Core?>endpoint._core).ep, endpoint._attachment._connection.fileno()
    planned.pid, planned.rank = getpid(), endpoint.rank
    planned.close.kind = NF_CLOSE
    planned.farewells = <nf_request*>calloc(len(watchers) + 1, sizeof(nf_request))
    if planned.farewells == NULL:
        raise MemoryError()
    for watcher in watchers:
        send = &planned.farewells[planned.farewell_count]
        send.kind = NF_SEND
        send.envelope.source, send.envelope.context, send.envelope.tag = watcher.c, context, farewell
        planned.farewell_count += 1
    # The endpoint must outlive the interpreter. A pending send already holds its own buffer.
    Py_INCREF(endpoint)
    return on_exit(_at_exit, &planned) == 0


cdef void* _in_libnf(const char* name) except NULL:
    """Only the binding has libnf linked in, and Python loads it without making its symbols global."""
    path = os.fsencode(binding.__file__)
    cdef void* library = dlopen(path, RTLD_NOW)
    cdef void* function = NULL if library == NULL else dlsym(library, name)
    if function == NULL:
        raise OSError(os.fsdecode(dlerror()))
    return function


cdef void _at_exit(int status, void* argument) noexcept nogil:
    cdef LateClose* late = <LateClose*>argument
    cdef int64_t index
    if getpid() != late.pid:  # a forked child inherits the handler
        return
    if status & 0xFF:  # with no farewell and no close, the other ranks see this one die, and end too
        fprintf(stderr, "nodefabric.MPI: rank %d exited with status %d; ending the job\n", late.rank, status & 0xFF)
        return
    for index in range(late.farewell_count):
        late.nf_start(late.ep, &late.farewells[index])
    if not late.nf_start(late.ep, &late.close):
        _await_close(late)


cdef void _await_close(LateClose* late) noexcept nogil:
    """The Python thread that would notice the daemon's death has ended, so this watches the socket too."""
    cdef pollfd daemon = pollfd(late.control_socket, POLLRDHUP)
    cdef nf_request* done
    cdef int64_t completions
    cdef timespec now
    while poll(&daemon, 1, 0) <= 0:
        done = late.nf_reap(late.ep, &completions)
        while done != NULL:
            if done == &late.close:
                return
            done = done.next
        clock_gettime(CLOCK_MONOTONIC, &now)
        late.nf_wait(late.ep, completions, now.tv_sec * 1_000_000 + now.tv_nsec // 1000 + DAEMON_CHECK_INTERVAL)
    fprintf(stderr, "nodefabric.MPI: the daemon ended before rank %d's last sends were received\n", late.rank)
