"""Binds what libnf does before an endpoint is open: finding a rank's place, and reaching the daemon."""

import os
from collections import deque
from queue import SimpleQueue
from typing import final

from fabric_core.control import Body
from nodefabric._libnf.core import Core

def read_place(environment: bytes) -> tuple[str, int, int, str, bool, bool] | None:
    """The fields of a `Place`, or None if there is no launcher. Each `NAME=VALUE` ends in a NUL."""

def rank_variables() -> tuple[str, ...]:
    """The names of the variables in which launchers give a process its rank."""

def unwrap(reply: Body) -> Body:
    """The answer in a daemon's reply. If the reply is a refusal, raises the error that it names."""

def named_socket(socket: str | os.PathLike[str] | None) -> str:
    """`socket`, else $FABRIC_SOCKET, else an empty string."""

def find_socket(socket: str | os.PathLike[str] | None = None) -> str:
    """The `named_socket`, else the user's own daemon if it runs, else the system's."""

@final
class Connection:
    """A blocking connection to the daemon. A forked child does not keep it open.

    A failure raises `DaemonUnavailable`.
    """

    path: str
    fds: deque[int]  # descriptors that the daemon has sent, and `take_fd` has not yet taken
    def __init__(self, socket: str | os.PathLike[str] | None, timeout: float | None) -> None: ...
    def fileno(self) -> int: ...
    def send(self, body: Body) -> None:
        """Send a message. If the daemon has hung up, the next `receive` raises with the reason."""
    def receive(self) -> Body: ...
    def ask(self, body: Body) -> Body: ...
    def take_fd(self) -> int: ...
    def hang_up(self) -> None:
        """Shut the connection down, which also ends a `receive` on another thread."""
    def close(self) -> None:
        """Close the socket. If the connection has an endpoint, call `Core.stop` first."""

    # For a connection that carries an endpoint.
    def open(self, name: str | None, connect_timeout: int, notify: int, job: str, size: int) -> Core:
        """Open an endpoint. From here on, the connection has no time-out.

        `connect_timeout` is in microseconds. `notify` is an eventfd, which libnf's background thread writes
        when it has finished requests. The endpoint's traffic counts for `job`, of `size` ranks, or if `job`
        is empty, for the launcher's job.
        """
    address: str
    def hear(self, replies: SimpleQueue[Body]) -> bool:
        """Read the daemon's next message, and queue it if it is a reply. Returns True if it asks `why`."""
