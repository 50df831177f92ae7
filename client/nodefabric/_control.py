"""Finds the daemon's socket, and asks questions on it."""

from __future__ import annotations

import contextlib
import errno
import os
import socket as sockets
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from fabric_core.control import SYSTEM_SOCKET, Body, Unpacker, pack, user_socket
from fabric_core.errors import ProtocolError
from fabric_core.limits import MAX_CONTROL_MESSAGE
from nodefabric._errors import DaemonUnavailable, FabricError, LimitExceeded, NameInUse

SocketPath = str | os.PathLike[str] | None

_ERRORS = {error.__name__: error for error in (NameInUse, LimitExceeded, DaemonUnavailable)}
_MOST_FDS = 5
_NO_FDS = "this process has no file descriptors left; raise `ulimit -n`"

# A forked child's copy of a connection would keep its endpoint alive after the parent.
_sockets: weakref.WeakSet[sockets.socket] = weakref.WeakSet()
_forking = threading.RLock()


def _after_fork() -> None:
    _forking.release()
    while _sockets:
        _sockets.pop().close()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_after_fork)


@contextlib.contextmanager
def needing_fds() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise LimitExceeded(_NO_FDS) from None


def named_socket(socket: SocketPath) -> str:
    return os.environ.get("FABRIC_SOCKET", "") if socket is None else os.fspath(socket)


def find_socket(socket: SocketPath = None) -> str:
    """The argument, else $FABRIC_SOCKET, else the user's own daemon if it runs, else the system's."""
    if path := named_socket(socket):
        return path
    own = user_socket(os.environ, os.geteuid())
    with sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM | sockets.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(own) == 0:
            # Anyone can make a socket under /tmp.
            credentials = probe.getsockopt(sockets.SOL_SOCKET, sockets.SO_PEERCRED, 12)
            if struct.unpack("3I", credentials)[1] in (0, os.geteuid()):
                return own
    return SYSTEM_SOCKET


def is_served(path: str) -> bool:
    """A daemon that is busy, or closed to us, still counts."""
    with sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM | sockets.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path) not in (errno.ENOENT, errno.ENOTDIR, errno.ECONNREFUSED)


class Connection:
    """A blocking connection to the daemon. Every failure is `DaemonUnavailable`."""

    def __init__(self, socket: SocketPath, timeout: float | None) -> None:
        with needing_fds():
            self.path = find_socket(socket)
            with _forking:
                self.socket = sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM)
                _sockets.add(self.socket)
        self.fds: deque[int] = deque()  # received, and not yet claimed
        self._unpacker = Unpacker(MAX_CONTROL_MESSAGE)
        try:
            # With Python's own time-out, a full backlog would fail at once instead of waiting.
            limit = struct.pack("ll", int(timeout or 0), int((timeout or 0) % 1 * 1e6))
            self.socket.setsockopt(sockets.SOL_SOCKET, sockets.SO_SNDTIMEO, limit)
            self.socket.connect(self.path)
            self.socket.settimeout(timeout)
        except OSError as error:
            self.socket.close()
            raise DaemonUnavailable(
                f"no daemon answers at {self.path}: {error.strerror or error}. "
                "Start `fabricd`, or name its socket in $FABRIC_SOCKET"
            ) from None

    def _gone(self, cause: object) -> DaemonUnavailable:
        return DaemonUnavailable(f"the daemon at {self.path} is unavailable: {cause}")

    def send(self, body: Body) -> None:
        try:
            self.socket.sendall(pack(body), sockets.MSG_NOSIGNAL)
        except OSError as error:
            raise self._gone(error.strerror or error) from None

    def read(self) -> None:
        """Wait for some bytes."""
        try:
            data, fds, _, _ = sockets.recv_fds(self.socket, 1 << 16, _MOST_FDS)
        except OSError as error:
            raise self._gone(error.strerror or "it does not answer") from None
        for fd in fds:
            os.set_inheritable(fd, False)
        self.fds += fds
        if not data:
            raise self._gone("it has stopped")
        self._unpacker.feed(data)

    def next(self) -> Body | None:
        """A message that has been read whole."""
        try:
            return self._unpacker.next()
        except ProtocolError as error:
            raise self._gone(f"it sent {error}") from None

    def ask(self, body: Body) -> Body:
        try:
            self.send(body)
        except DaemonUnavailable as error:
            # A daemon that has hung up may have refused us, and left its reason to be read.
            if not isinstance(error.__context__, BrokenPipeError):
                raise
        while (reply := self.next()) is None:
            self.read()
        return unwrap(reply)

    def take_fds(self, count: int) -> list[int]:
        if len(self.fds) < count:
            raise LimitExceeded(_NO_FDS)
        return [self.fds.popleft() for _ in range(count)]

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())


def unwrap(reply: Body) -> Body:
    if "ok" not in reply:
        raise _ERRORS.get(reply.get("error", ""), FabricError)(reply.get("message", "the daemon refused"))
    answer: Body = reply["ok"]
    return answer


def request(op: str, *, socket: SocketPath = None, timeout: float | None = 10.0, **arguments: Any) -> Body:
    """Ask the daemon one question."""
    connection = Connection(socket, timeout)
    try:
        return connection.ask({"op": op, **arguments})
    finally:
        connection.close()
