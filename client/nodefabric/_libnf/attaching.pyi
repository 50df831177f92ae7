"""The parts of the C library that come before an endpoint: a rank's place, and the daemon's socket."""

import os
from collections import deque
from queue import SimpleQueue
from typing import final

from fabric_core.control import Body
from nodefabric._libnf.core import Core

def read_place(environment: bytes) -> tuple[str, int, int, str, bool, bool] | None:
    """The fields of a `Place`, or None for a process alone. Each `NAME=VALUE` ends in a NUL."""

def rank_variables() -> tuple[str, ...]: ...
def unwrap(reply: Body) -> Body:
    """The answer in a reply. A refusal is raised, as the error that it names."""

def named_socket(socket: str | os.PathLike[str] | None) -> str:
    """The argument, else $FABRIC_SOCKET, else nothing."""

def find_socket(socket: str | os.PathLike[str] | None = None) -> str:
    """The `named_socket`, else the user's own daemon if it runs, else the system's."""

@final
class Connection:
    """A blocking connection to the daemon, which no forked child keeps. A failure is `DaemonUnavailable`."""

    path: str
    fds: deque[int]  # received, and not yet taken
    def __init__(self, socket: str | os.PathLike[str] | None, timeout: float | None) -> None: ...
    def fileno(self) -> int: ...
    def send(self, body: Body) -> None:
        """If it cannot be sent, the next receive says why."""
    def receive(self) -> Body: ...
    def ask(self, body: Body) -> Body: ...
    def take_fd(self) -> int: ...
    def hang_up(self) -> None:
        """End the connection, and with it the receive of another thread."""
    def close(self) -> None:
        """If it has an endpoint, only after `Core.stop`."""

    # With an endpoint.
    def open(self, name: str | None, connect_timeout: int, notify: int, job: str, size: int) -> Core:
        """The numbers are those of `nf_config`. From here on, the connection has no time-out.

        The endpoint's traffic counts for `job`, of `size` ranks; or with none, for the launcher's job.
        """
    address: str
    def hear(self, replies: SimpleQueue[Body]) -> bool:
        """Take the daemon's next message. Returns whether it asks `why`."""
