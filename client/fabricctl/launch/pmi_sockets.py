"""The sockets between an agent's PMI server and its ranks."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable

from fabricctl import provider
from fabricctl.launch import messages
from fabricctl.launch.pmi import MAX_LINE, PmiServer

_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid


class PmiSockets:
    def __init__(self, order: messages.Start, tell: Callable[[messages.Event], None]) -> None:
        self.server = PmiServer(order, self._reply, tell)
        self._tell = tell
        self._sockets: dict[int, socket.socket] = {}
        self._unread: dict[int, bytes] = {}
        self._trouble: str | None = None  # with the library of the first rank to speak

    def open(self, rank: int) -> socket.socket:
        """Returns the rank's end."""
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
            data, extras, _, _ = self._sockets[rank].recvmsg(MAX_LINE, socket.CMSG_SPACE(_CREDENTIALS.size))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or len(self._unread[rank]) > MAX_LINE:
            asyncio.get_running_loop().remove_reader(self._sockets[rank])
            self._sockets.pop(rank).close()
            return
        # A script may hide its MPI library until now. Some ignore our variables, and use their own sockets.
        if self._trouble is None and extras:
            self._trouble = provider.trouble_with_process(_CREDENTIALS.unpack(extras[0][2])[0])
        if self._trouble:
            self._tell(messages.Refused(rank, self._trouble))
            return
        *lines, self._unread[rank] = (self._unread[rank] + data).split(b"\n")
        for line in lines:
            self.server.handle(rank, line.decode("latin-1"))

    def _reply(self, rank: int, line: str) -> None:
        """A rank waits for each reply, so there is room for it."""
        with contextlib.suppress(KeyError, OSError):
            self._sockets[rank].send(line.encode("latin-1") + b"\n")
