"""What a daemon leaves for its successor: one record in a memfd, and the descriptors that it names."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Final

import msgspec

from fabric_core.control import Body
from fabric_core.limits import OLDEST_STATE_VERSION, STATE_VERSION
from fabric_core.native.system import clock
from fabric_core.node.driver import Settings
from fabric_core.node.node import Node
from fabric_core.snapshot import SnapshotError, restore, snapshot
from fabricd.accounting import Accounts
from fabricd.clients import Clients, map_shared
from fabricd.errors import StartupError
from fabricd.listener import SocketFile
from fabricd.network import Network
from fabricd.server import Caller, Server

VARIABLE: Final = "FABRICD_HANDOVER"  # holds the memfd's number


class Endpoint(msgspec.Struct):
    life: int
    doorbells: tuple[int, int, int] = msgspec.field(name="bells")
    memfds: dict[int, int]
    lender: int | None = None


class Connection(msgspec.Struct):
    fd: int
    uid: int
    unread: bytes
    serving: Body | None
    unsent: bytes
    endpoint: Endpoint | None


class Handover(msgspec.Struct):
    """The state to hand over. A new field needs a default; any other change a new `STATE_VERSION`."""

    version: int
    config: str  # the text that was checked, even if the file has changed since
    socket: str
    listener: int
    lock: int | None
    connections: list[Connection]
    children: dict[int, int] = msgspec.field(name="deputies")
    node: memoryview
    network: dict[str, Any]
    restarts: int
    accounts: Accounts | None = None

    def descriptors(self) -> Iterator[int]:
        yield self.listener
        if self.lock is not None:
            yield self.lock
        for connection in self.connections:
            yield connection.fd
            if connection.endpoint is not None:
                yield from connection.endpoint.doorbells
                yield from connection.endpoint.memfds.values()
                if connection.endpoint.lender is not None:
                    yield connection.endpoint.lender

    def socket_file(self) -> SocketFile:
        return SocketFile(self.socket, socket.socket(fileno=self.listener), self.lock)

    def restore_node(self, settings: Settings) -> Node:
        memories = {
            endpoint.life: {number: map_shared(fd) for number, fd in endpoint.memfds.items()}
            for connection in self.connections
            if (endpoint := connection.endpoint)
        }
        try:
            return restore(self.node, settings, memories, clock())
        except SnapshotError as error:
            raise StartupError(f"cannot take over from the last daemon: {error}") from None

    def restore_callers(self, server: Server, clients: Clients) -> list[Caller]:
        """Rebuild the connections and their clients, before the pump's first pass. `Server.adopt` is next."""
        callers = []
        for connection in self.connections:
            caller = Caller(socket.socket(fileno=connection.fd))
            caller.uid, caller.serving, caller.unsent = connection.uid, connection.serving, connection.unsent
            caller.unpacker.feed(connection.unread)
            if endpoint := connection.endpoint:
                mailbox = clients.node.mailboxes.by_life[endpoint.life]
                lender = None if endpoint.lender is None else socket.socket(fileno=endpoint.lender)
                clients.attach(caller, mailbox, endpoint.doorbells, endpoint.memfds, lender)
            callers.append(caller)
        for pid, uid in self.children.items():  # still our children, and they need reaping
            server.run_as(pid, uid, partial(os.waitpid, pid, 0))
        return callers


def capture(config: str, server: Server, clients: Clients, network: Network, restarts: int) -> Handover:
    """Make a handover. It is valid only until the event loop runs again."""
    node = snapshot(clients.node)
    clients.close_freed()
    return Handover(
        STATE_VERSION,
        config,
        server.socket_file.path,
        server.socket_file.socket.fileno(),
        server.socket_file.lock,
        [_connection(clients, caller) for caller in server.callers],
        server.children,
        node,
        network.snapshot(),
        restarts + 1,
        clients.ledger.final_accounts(),
    )


def _connection(clients: Clients, caller: Caller) -> Connection:
    client = clients.by_caller.get(caller)
    lender = client.lender.fileno() if client and client.lender else None
    endpoint = Endpoint(client.mailbox.life, client.doorbells, client.memfds, lender) if client else None
    unread = bytes(caller.unpacker.buffer)
    return Connection(caller.socket.fileno(), caller.uid, unread, caller.serving, caller.unsent, endpoint)


@contextlib.contextmanager
def recorded(record: msgspec.Struct) -> Iterator[IO[bytes]]:
    """Write `record` to a memfd, for another program to read."""
    with open(os.memfd_create("nodefabric-handover"), "wb") as file:
        file.write(msgspec.msgpack.encode(record))
        file.seek(0)
        yield file


def execute(command: list[str], handover: Handover) -> None:
    """Replace this process with `command`. On failure, raises `OSError` with the descriptors unchanged."""
    with recorded(handover) as file, contextlib.ExitStack() as undo:
        for fd in (file.fileno(), *handover.descriptors()):
            os.set_inheritable(fd, True)
            undo.callback(os.set_inheritable, fd, False)
        os.execve(command[0], command, os.environ | {VARIABLE: str(file.fileno())})


def inherit() -> Handover | None:
    """The handover that this process was executed with, if any. Raises `StartupError`."""
    if VARIABLE not in os.environ:
        return None
    try:
        with open(int(os.environ.pop(VARIABLE)), "rb") as file:
            record = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        handover = msgspec.msgpack.decode(record, type=Handover)
        if not OLDEST_STATE_VERSION <= handover.version <= STATE_VERSION:
            raise ValueError(
                f"its state has format {handover.version}, and this release reads formats "
                f"{OLDEST_STATE_VERSION} to {STATE_VERSION}"
            )
        for fd in handover.descriptors():
            os.set_inheritable(fd, False)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot take over from the last daemon: {error}") from None
    return handover
