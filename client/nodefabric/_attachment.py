"""One endpoint's tie to its daemon: the socket, the shared memory, and the thread that watches both."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import signal
import socket as sockets
import threading
from queue import SimpleQueue

from fabric_core.addresses import check_name
from fabric_core.client.errors import DaemonUnavailable, FabricError
from fabric_core.client.requests import ECHOING, SENDING, Request
from fabric_core.client.session import Session
from fabric_core.control import Body
from fabric_core.limits import MAX_MESSAGE, NEVER, RING_VERSION, SECOND
from fabric_core.native.memory import Memory, borrow
from fabric_core.native.system import hush_bell
from nodefabric._control import Connection, SocketPath, needing_fds, unwrap
from nodefabric._engine import Engine
from nodefabric._heap import Heap
from nodefabric._progress import Bells, RealClock

MIN_PATIENCE = 10.0  # seconds for the daemon's own answer, however short `connect_timeout` is

_attached: set[Attachment] = set()


def _map(fd: int) -> Memory:
    try:
        with needing_fds():  # `mmap` keeps a copy of the descriptor
            return borrow(mmap.mmap(fd, 0), True)
    finally:
        os.close(fd)


class Attachment:
    """Opens the endpoint. Its thread sleeps until the daemon finds that the program has left work lying."""

    ABORT_TIMEOUT = 5.0  # seconds that an aborting close waits for the daemon

    def __init__(self, name: str | None, socket: SocketPath, connect_timeout: float | None) -> None:
        if name is not None:
            check_name(name, "endpoint name")
        if connect_timeout is not None and not connect_timeout >= 0:
            raise ValueError(
                f"connect_timeout is None or a number of seconds from 0, not {connect_timeout!r}"
            )
        patience = NEVER if connect_timeout is None else int(min(connect_timeout, 1e12) * SECOND)
        self._connection = Connection(socket, min(max(patience / SECOND, MIN_PATIENCE), 1e6))
        with contextlib.ExitStack() as undo, needing_fds():
            undo.callback(self._connection.close)
            poke = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            undo.callback(os.close, poke)
            welcome = self._connection.ask({"op": "open", "name": name, "ring_version": RING_VERSION})
            arena, *shared = self._connection.take_fds(4)
            for fd in shared:
                undo.callback(os.close, fd)
            session = Session(_map(arena), RealClock(), welcome["node"], welcome["eager_limit"], patience)
            undo.pop_all()
        self._connection.socket.settimeout(None)
        self.address = f"{welcome['node']}/{welcome['name']}"
        self._bells = Bells._make([*shared, poke])
        self.engine = Engine(session, self._connection.path, welcome["spin_us"], self._bells)
        self._heap = Heap(self.engine.drop_region, self.engine.wake_thread)
        self._replies: SimpleQueue[Body] = SimpleQueue()
        self._sending = threading.Lock()
        self.closed = False
        self._closing: list[Request] | None = None
        self._thread = threading.Thread(target=self._attend, name=f"nodefabric {self.address}", daemon=True)
        _attached.add(self)
        # The thread must take no signal, or Ctrl-C would not interrupt the program's own wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _attend(self) -> None:
        watched = select.poll()
        watched.register(self._bells.thread, select.POLLIN)
        watched.register(self._connection.socket, select.POLLIN)
        try:
            while True:
                for fd, _ in watched.poll():
                    if fd == self._bells.thread:
                        hush_bell(fd)
                        while self.engine.poll():
                            pass
                        self._heap.collect()
                    else:
                        self._connection.read()
                        while (message := self._connection.next()) is not None:
                            self._take(message)
        except DaemonUnavailable as error:
            self.engine.fail(DaemonUnavailable(*error.args))  # its traceback would keep the arena mapped
            self._replies.put({"error": "DaemonUnavailable", "message": str(error)})

    def _take(self, message: Body) -> None:
        if "fatal" in message:
            raise DaemonUnavailable(f"the daemon closed {self.address}: {message['fatal']}")
        if "question" not in message:
            self._replies.put(message)
        elif message["question"] == "why":
            from nodefabric._testifying import testify

            self._send({"op": "testify", "testimony": testify(self.engine)})

    def _send(self, body: Body) -> None:
        with self._sending:
            self._connection.send(body)

    # Shared memory.

    def alloc(self, size: int) -> memoryview:
        if not 0 <= size <= MAX_MESSAGE:
            raise ValueError(f"cannot allocate {size} bytes")
        self.engine.check()
        return self._heap.allocate(size, self._grow)

    def _grow(self, size: int) -> tuple[int, Memory]:
        self.engine.synchronise()  # so that regions just given back no longer count against the user
        self._send({"op": "region", "size": size})
        while True:
            reply = unwrap(self._replies.get())
            try:
                memory = _map(*self._connection.take_fds(1))
            except BaseException:
                self.engine.drop_region(reply["number"])
                raise
            if memory.size == size:
                self.engine.add_region(reply["number"], memory)
                return reply["number"], memory
            self.engine.drop_region(reply["number"])  # the answer to a call that was interrupted

    # Closing.

    def begin_close(self, abort: bool) -> list[Request]:
        """Stop receiving and end the life. Returns what to wait for before `detach`."""
        engine = self.engine
        if engine.inherited:
            return []
        self.closed = True
        engine.failure = engine.failure or FabricError(f"the endpoint {self.address} is closed")
        for request in engine.pending():
            if request.kind < ECHOING and (abort or request.kind != SENDING):
                engine.abandon(request)
        if self._closing is None:
            self._closing = [engine.end_life(), *engine.pending()]
        return self._closing

    def detach(self) -> None:
        if self.engine.inherited or self not in _attached:
            return
        _attached.discard(self)
        self.engine.fail(FabricError(f"the endpoint {self.address} is closed"))
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(sockets.SHUT_RDWR)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._connection.close()
        for fd in self.engine.unplug():
            os.close(fd)

    def _disown(self) -> None:
        """In a forked child. Its copy of the socket would keep the endpoint alive after the parent."""
        self.engine.failure = FabricError(f"{self.address} belongs to the parent process")
        self.engine.inherited = True
        self._connection.close()


def _after_fork() -> None:
    while _attached:
        _attached.pop()._disown()


os.register_at_fork(after_in_child=_after_fork)
