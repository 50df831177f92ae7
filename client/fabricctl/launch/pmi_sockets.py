"""The sockets between an agent's PMI server and its ranks."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from fabricctl import provider
from fabricctl.launch import messages
from fabricctl.launch.pmi import MAX_LINE, PmiServer

_CREDENTIALS = struct.Struct("iII")


class Sender(NamedTuple):
    pid: int
    uid: int
    gid: int


def receive_with_sender(source: socket.socket, limit: int) -> tuple[bytes, Sender | None]:
    """The next data on `source`, which must have SO_PASSCRED set, and the process that sent it."""
    data, extras, _, _ = source.recvmsg(limit, socket.CMSG_SPACE(_CREDENTIALS.size))
    return data, Sender(*_CREDENTIALS.unpack(extras[0][2])) if extras else None


class PmiSockets:
    def __init__(self, order: messages.Start, tell: Callable[[messages.Event], None]) -> None:
        self.server = PmiServer(order, self._reply, tell)
        self._tell = tell
        self._sockets: dict[int, socket.socket] = {}
        self._unread: dict[int, bytes] = {}
        self._longest_line = MAX_LINE + order.size * len(f"{order.size},")
        self._program_of = order.program_of
        # For each program, why its MPI library cannot use the fabric, or "".
        self._troubles: dict[int, str] = {}

    def open(self, rank: int) -> socket.socket:
        """Make a rank's socket pair, and return the rank's end."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._sockets[rank], self._unread[rank] = ours, b""
        asyncio.get_running_loop().add_reader(ours, self.read, rank)
        return theirs

    def read(self, rank: int) -> None:
        if rank not in self._sockets:
            return
        try:
            data, sender = receive_with_sender(self._sockets[rank], MAX_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or len(self._unread[rank]) > self._longest_line:
            asyncio.get_running_loop().remove_reader(self._sockets[rank])
            self._sockets.pop(rank).close()
            return
        # Check the library only now, since a wrapper script hides the real program until it speaks PMI. A
        # library without libfabric would ignore our variables and silently use its own sockets.
        program = self._program_of(rank)
        if program not in self._troubles and sender:
            self._troubles[program] = provider.trouble_with_process(sender.pid)
            if provider.needs_every_rank(sender.pid):
                self._tell(messages.InMpi())
        if trouble := self._troubles.get(program):
            self._tell(messages.Refused(rank, trouble))
            return
        *lines, self._unread[rank] = (self._unread[rank] + data).split(b"\n")
        for line in lines:
            self.server.handle(rank, line.decode("latin-1"))

    def _reply(self, rank: int, line: str) -> None:
        """A rank waits for each reply before its next request, so the socket's buffer always has room."""
        with contextlib.suppress(KeyError, OSError):
            self._sockets[rank].send(line.encode("latin-1") + b"\n")
