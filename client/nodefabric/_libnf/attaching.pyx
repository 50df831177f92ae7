"""Binds what libnf does before an endpoint is open. `attaching.pyi` documents the interface."""

cimport cython
from libc.errno cimport EADDRINUSE, ECONNREFUSED, EINTR, EIO, EMFILE, EPERM

from nodefabric._libnf.core cimport NF_NEVER, Core

import os
from collections import deque

import msgspec

from nodefabric._errors import DaemonUnavailable, FabricError, LimitExceeded, NameInUse

cdef extern from "Python.h":
    int run_handlers "PyErr_CheckSignals"()  # leaves a handler's exception set

cdef dict _REFUSALS = {error.__name__: error for error in (NameInUse, LimitExceeded, DaemonUnavailable)}
cdef dict _FAILURES = {ECONNREFUSED: DaemonUnavailable, EIO: DaemonUnavailable, EMFILE: LimitExceeded}


cdef bool _interrupted() noexcept with gil:
    return run_handlers() < 0


cdef int _check(control* connection, int error) except -1:
    if error == EINTR:  # a signal handler has raised, and its exception is already set
        return -1
    if error:
        cause = os.fsdecode(<bytes>connection.cause)
        raise _FAILURES[error](cause) if error in _FAILURES else OSError(error, cause)
    return 0


def read_place(bytes environment):
    cdef rank_info found
    rank_info_find(&found, strings(environment, len(environment)), False)
    if found.problem[0]:
        raise ValueError(os.fsdecode(<bytes>found.problem))
    if found.alone:
        return None
    root = os.fsdecode(<bytes>found.root)
    return found.job.decode(), found.rank, found.size, root, found.root_is_host, found.spread


def rank_variables():
    names = []
    while rank_variable(len(names)) != NULL:
        names.append(rank_variable(len(names)).decode())
    return tuple(dict.fromkeys(names))


def unwrap(reply):
    if "ok" not in reply:
        raise _REFUSALS.get(reply.get("error", ""), FabricError)(reply.get("message", "the daemon refused"))
    return reply["ok"]


def named_socket(socket):
    return os.fsdecode(<bytes>control_named_socket()) if socket is None else os.fspath(socket)


def find_socket(socket=None):
    cdef control finder
    if path := named_socket(socket):
        return path
    control_init(&finder, 0, NULL)
    _check(&finder, control_find(&finder))
    return os.fsdecode(<bytes>finder.path)


@cython.final
cdef class Connection:
    cdef attachment c
    cdef readonly object path, fds

    def __cinit__(self, socket, timeout):
        attachment_init(&self.c, NF_NEVER, _interrupted)
        self.fds = deque()

    def __init__(self, socket, timeout):
        cdef int error
        if timeout is not None:
            self.c.control.patience = int(min(timeout, 1e12) * 1e6)
        self.path = find_socket(socket)
        encoded = os.fsencode(self.path)
        cdef const char* path = encoded
        with nogil:
            error = control_connect(&self.c.control, path)
        if error:
            control_close(&self.c.control)
        _check(&self.c.control, error)

    def __dealloc__(self):
        # Leave the doorbells open: in a forked child, their numbers may be other files' by now.
        control_close(&self.c.control)
        attachment_free(&self.c)

    def fileno(self):
        return self.c.control.socket

    def send(self, body):
        cdef bytes data = msgspec.msgpack.encode(body)
        cdef const char* start = data
        cdef size_t size = len(data)
        cdef int error
        with nogil:
            error = control_send(&self.c.control, start, size)
        _check(&self.c.control, error)

    def receive(self):
        cdef int error
        with nogil:
            error = control_receive(&self.c.control)
        _check(&self.c.control, error)
        return self._message()

    cdef object _message(self):
        cdef packed_ message = self.c.control.message
        while (fd := control_take_fd(&self.c.control)) >= 0:
            self.fds.append(fd)
        try:
            return msgspec.msgpack.decode(message.at[:message.end - message.at], type=dict)
        except (ValueError, TypeError, OverflowError, RecursionError, msgspec.DecodeError):
            raise DaemonUnavailable(f"the answer of the daemon at {self.path} makes no sense") from None

    def ask(self, body):
        self.send(body)
        return unwrap(self.receive())

    def take_fd(self):
        if not self.fds:
            _check(&self.c.control, control_lacks_fds(&self.c.control))
        return self.fds.popleft()

    def open(self, name, int64_t connect_timeout, int notify, job, int64_t size):
        # Keep the GIL, so that no other thread changes the environment meanwhile.
        membership_find(&self.c.membership, job.encode(), size)
        encoded = None if name is None else name.encode()
        cdef const char* wanted = NULL if name is None else <const char*>encoded
        cdef int error
        with nogil:
            error = attachment_open(&self.c, wanted)
        if error == EPERM or error == EADDRINUSE:
            unwrap(self._message())
        _check(&self.c.control, error)
        self.c.config.connect_timeout, self.c.config.notify = connect_timeout, notify
        cdef Core core = Core.__new__(Core)
        core._open(&self.c.config, self.address.partition("/")[0], self.path, self)
        return core

    @property
    def address(self):
        return self.c.address.decode()

    def hear(self, replies):
        cdef control_event heard
        cdef int error
        with nogil:
            error = attachment_receive(&self.c, &heard)
        _check(&self.c.control, error)
        if heard == CONTROL_REPLY:
            replies.put(self._message())
        return heard == CONTROL_WHY

    def hang_up(self):
        control_hang_up(&self.c.control)

    def close(self):
        attachment_close(&self.c)
        while self.fds:
            os.close(self.fds.pop())
