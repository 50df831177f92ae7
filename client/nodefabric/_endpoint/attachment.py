"""Opens and closes an endpoint, and owns its control socket, shared memory and background thread."""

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

MIN_DAEMON_TIMEOUT = 10.0  # seconds to wait for the daemon's own answer, however short `connect_timeout` is
ABORT_TIMEOUT = 5.0  # seconds that an aborting close waits for the daemon

_attached: set[Attachment] = set()


def _map(fd: int) -> Memory:
    try:
        with needing_fds():  # `mmap` keeps a copy of the descriptor
            return borrow(mmap.mmap(fd, 0), True)
    finally:
        os.close(fd)


class Attachment:
    """One endpoint's resources. Its thread reads the control socket, and runs callbacks in the background."""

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
        timeout_us = NEVER if connect_timeout is None else int(min(connect_timeout, 1e12) * SECOND)
        self.closed = False
        self.loop: AbstractEventLoop | None = None  # the loop whose tasks `fabricctl why` shows
        self._replies: SimpleQueue[Body] = SimpleQueue()
        self._overdue = False  # the daemon did not answer the last `alloc` in time
        self._sending = threading.Lock()
        self._detaching = threading.RLock()
        with contextlib.ExitStack() as undo, needing_fds():
            self._connection = Connection(socket, max(timeout_us / SECOND, MIN_DAEMON_TIMEOUT))
            undo.callback(self._connection.close)
            self._notify = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            undo.callback(os.close, self._notify)
            self.core = self._connection.open(name, timeout_us, self._notify, job, size)
            undo.callback(self.core.stop)
            self.address = self._connection.address
            self._heap = Heap(self.core, self._notify)
            undo.callback(self._hang_up, self._start_thread())
            undo.callback(_attached.discard, self)
            _attached.add(self)
            self._undo = undo.pop_all()

    def hold(self, resources: contextlib.ExitStack) -> None:
        """Keep `resources` open until `detach`."""
        self._undo.push(resources)

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._run_thread, name=f"nodefabric {self.address}", daemon=True)
        # The thread inherits a mask that blocks every signal. If it took SIGINT, Ctrl-C would not interrupt
        # the wait of the program's own thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return thread

    def _run_thread(self) -> None:
        watched = select.poll()
        watched.register(self._notify, select.POLLIN)
        watched.register(self._connection, select.POLLIN)
        try:
            while self.core.doorbell >= 0:
                try:  # noqa: SIM105 (`suppress` needs memory itself)
                    self._handle(watched.poll()[0][0])
                except MemoryError:
                    pass  # each step can be tried again
        except (DaemonUnavailable, OSError) as error:
            # A copy, since the traceback of `error` would keep the arena mapped.
            self.core.fail(DaemonUnavailable(str(error)))
            self._replies.put({"error": "DaemonUnavailable", "message": str(error)})

    def _handle(self, fd: int) -> None:
        if fd == self._notify:
            os.eventfd_read(fd)
            self.core.poll()
            self._heap.collect()
        elif self._connection.hear(self._replies):  # the daemon asks on behalf of `fabricctl why`
            from nodefabric._diagnostics.waits import describe

            self._send({"op": "testify", "testimony": describe(self.core, self.loop)})

    def _send(self, body: Body) -> None:
        with self._sending:
            self._connection.send(body)

    # Shared memory.

    def alloc(self, size: int, timeout: float | None) -> memoryview:
        """Allocate shared memory or, if the daemon does not answer within `timeout`, ordinary memory."""
        if not 0 <= size <= MAX_MESSAGE:
            raise ValueError(f"cannot allocate {size} bytes")
        self.core.check()
        try:
            return self._heap.allocate(size, lambda span: self._grow(span, timeout))
        except Empty:
            return memoryview(zeroed(size))

    def _grow(self, size: int, timeout: float | None) -> tuple[int, Memory]:
        """Have the daemon make a region, and map it. Raises `Empty` if the daemon does not answer in time."""
        # First let the daemon see the regions that were just freed, or they would count against the user's
        # limit. A daemon that was late last time is given almost no time.
        if not self.core.synchronise(0.001 if self._overdue else timeout):
            self._overdue = True
            raise Empty
        self._overdue = False
        self._send({"op": "region", "size": size})
        self.core.check()  # if the daemon has already gone, no reply will ever come
        while True:
            number = unwrap(self._replies.get(timeout=timeout))["number"]
            try:
                memory = _map(self._connection.take_fd())
            except BaseException:
                self.core.set_region(number, None)
                raise
            fits = memory.size == size  # otherwise this reply is to an earlier call, which was interrupted
            self.core.set_region(number, memory if fits else None)
            if fits:
                return number, memory

    # Closing. Any number of threads and tasks may close at once.

    def begin_close(self, abort: bool) -> Request:
        """Stop receiving, and tell the daemon. Returns the request to wait for before `detach`."""
        if self.core.inherited:
            return self.core.sent
        self.closed = True
        self.core.failure = self.core.failure or FabricError(f"the endpoint {self.address} is closed")
        return self.core.close(abort)

    def fail_pending(self) -> None:
        """End every request, that of `begin_close` too, without waiting for the daemon."""
        self.core.fail(FabricError(f"the endpoint {self.address} is closed"))

    def detach(self) -> None:
        """Fail whatever is still pending, and release the resources. In a forked child this does nothing."""
        if not self.core.inherited:
            self.fail_pending()
            with self._detaching:
                self._undo.close()

    def _hang_up(self, thread: threading.Thread) -> None:
        self._connection.hang_up()
        if threading.current_thread() is not thread:
            thread.join()


def _after_fork() -> None:
    """Make the parent's endpoints raise in a forked child, which must not touch their rings."""
    while _attached:
        attachment = _attached.pop()
        attachment.core.disown(FabricError(f"{attachment.address} belongs to the parent process"))


os.register_at_fork(after_in_child=_after_fork)
