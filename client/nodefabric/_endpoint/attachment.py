"""One endpoint's tie to its daemon: the socket, the shared memory, and the thread that watches the socket."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import signal
import threading
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from fabric_core.addresses import check_name
from fabric_core.control import Body
from fabric_core.limits import MAX_MESSAGE, NEVER, SECOND
from fabric_core.native.memory import Memory, borrow, zeroed
from nodefabric._daemon.control import Connection, SocketPath, needing_fds, unwrap
from nodefabric._endpoint.heap import Heap
from nodefabric._errors import DaemonUnavailable, FabricError
from nodefabric._libnf.core import Request

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

MIN_PATIENCE = 10.0  # seconds for the daemon's own answer, however short `connect_timeout` is
ABORT_TIMEOUT = 5.0  # seconds that an aborting close waits for the daemon

_attached: set[Attachment] = set()


def _map(fd: int) -> Memory:
    try:
        with needing_fds():  # `mmap` keeps a copy of the descriptor
            return borrow(mmap.mmap(fd, 0), True)
    finally:
        os.close(fd)


class Attachment:
    """Its thread hears the daemon, and runs callbacks while the program computes."""

    def __init__(
        self,
        name: str | None,
        socket: SocketPath,
        connect_timeout: float | None,
        job: str = "",
        size: int = 0,
    ) -> None:
        if name is not None:
            check_name(name, "endpoint name")
        if connect_timeout is not None and not connect_timeout >= 0:
            raise ValueError(
                f"connect_timeout is None or a number of seconds from 0, not {connect_timeout!r}"
            )
        patience = NEVER if connect_timeout is None else int(min(connect_timeout, 1e12) * SECOND)
        self.closed = False
        self.loop: AbstractEventLoop | None = None  # whose tasks `fabricctl why` shows
        self._replies: SimpleQueue[Body] = SimpleQueue()
        self._overdue = False  # a request for a region has outlasted its caller's patience
        self._sending = threading.Lock()
        self._detaching = threading.RLock()
        with contextlib.ExitStack() as undo, needing_fds():
            self._connection = Connection(socket, max(patience / SECOND, MIN_PATIENCE))
            undo.callback(self._connection.close)
            self._notify = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            undo.callback(os.close, self._notify)
            self.core = self._connection.open(name, patience, self._notify, job, size)
            undo.callback(self.core.stop)
            self.address = self._connection.address
            self._heap = Heap(self.core, self._notify)
            undo.callback(self._hang_up, self._start_thread())
            undo.callback(_attached.discard, self)
            _attached.add(self)
            self._undo = undo.pop_all()

    def hold(self, resources: contextlib.ExitStack) -> None:
        """Keep these until `detach`."""
        self._undo.push(resources)

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._attend, name=f"nodefabric {self.address}", daemon=True)
        # It must take no signal, or Ctrl-C would not interrupt the program's own wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return thread

    def _attend(self) -> None:
        watched = select.poll()
        watched.register(self._notify, select.POLLIN)
        watched.register(self._connection, select.POLLIN)
        try:
            while self.core.bell >= 0:
                try:  # noqa: SIM105 (`suppress` needs memory itself)
                    self._hear(watched.poll()[0][0])
                except MemoryError:
                    pass  # each step can be tried again
        except (DaemonUnavailable, OSError) as error:
            self.core.fail(DaemonUnavailable(str(error)))  # its traceback would keep the arena mapped
            self._replies.put({"error": "DaemonUnavailable", "message": str(error)})

    def _hear(self, fd: int) -> None:
        if fd == self._notify:
            os.eventfd_read(fd)
            self.core.poll()
            self._heap.collect()
        elif self._connection.hear(self._replies):
            from nodefabric._diagnostics.waits import describe

            self._send({"op": "testify", "testimony": describe(self.core, self.loop)})

    def _send(self, body: Body) -> None:
        with self._sending:
            self._connection.send(body)

    # Shared memory.

    def alloc(self, size: int, patience: float | None) -> memoryview:
        """If the daemon takes longer than `patience`, the memory is private, and is copied like any other."""
        if not 0 <= size <= MAX_MESSAGE:
            raise ValueError(f"cannot allocate {size} bytes")
        self.core.check()
        try:
            return self._heap.allocate(size, lambda span: self._grow(span, patience))
        except Empty:
            return memoryview(zeroed(size))

    def _grow(self, size: int, patience: float | None) -> tuple[int, Memory]:
        # The wait is so that regions just given back no longer count against the user.
        if not self.core.synchronise(0.001 if self._overdue else patience):
            self._overdue = True
            raise Empty
        self._overdue = False
        self._send({"op": "region", "size": size})
        self.core.check()  # if the daemon had gone already, no reply would say so
        while True:
            number = unwrap(self._replies.get(timeout=patience))["number"]
            try:
                memory = _map(self._connection.take_fd())
            except BaseException:
                self.core.set_region(number, None)
                raise
            fits = memory.size == size  # or else it answers a call that was interrupted
            self.core.set_region(number, memory if fits else None)
            if fits:
                return number, memory

    # Closing. Any number of threads and tasks may close at once.

    def begin_close(self, abort: bool) -> Request:
        """Stop receiving and end the life. Returns what to wait for before `detach`."""
        if self.core.inherited:
            return self.core.sent
        self.closed = True
        self.core.failure = self.core.failure or FabricError(f"the endpoint {self.address} is closed")
        return self.core.close(abort)

    def detach(self) -> None:
        if not self.core.inherited:
            self.core.fail(FabricError(f"the endpoint {self.address} is closed"))
            with self._detaching:
                self._undo.close()

    def _hang_up(self, thread: threading.Thread) -> None:
        self._connection.hang_up()
        if threading.current_thread() is not thread:
            thread.join()


def _after_fork() -> None:
    while _attached:
        attachment = _attached.pop()
        attachment.core.disown(FabricError(f"{attachment.address} belongs to the parent process"))


os.register_at_fork(after_in_child=_after_fork)
