"""Sends requests to the daemon over its control socket."""

from __future__ import annotations

import contextlib
import errno
import os
import socket as sockets
from collections.abc import Iterator
from typing import Any

from fabric_core.control import Body
from nodefabric._errors import LimitExceeded
from nodefabric._libnf.attaching import Connection, find_socket, named_socket, unwrap

__all__ = ["Connection", "find_socket", "is_served", "named_socket", "needing_fds", "request", "unwrap"]

SocketPath = str | os.PathLike[str] | None


@contextlib.contextmanager
def needing_fds() -> Iterator[None]:
    """Turn the kernel's "too many open files" into a `LimitExceeded` that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise LimitExceeded("this process has no file descriptors left; raise `ulimit -n`") from None


def is_served(path: str) -> bool:
    """Whether a daemon listens at `path`, even if it is too busy to accept or refuses this user."""
    with sockets.socket(sockets.AF_UNIX, sockets.SOCK_STREAM | sockets.SOCK_NONBLOCK) as probe:
        return probe.connect_ex(path) not in (errno.ENOENT, errno.ENOTDIR, errno.ECONNREFUSED)


def request(op: str, *, socket: SocketPath = None, timeout: float | None = 10.0, **arguments: Any) -> Body:
    """Send one request on a new connection, and return the answer. A refusal raises `FabricError`."""
    with contextlib.closing(Connection(socket, timeout)) as connection:
        return connection.ask({"op": op, **arguments})
