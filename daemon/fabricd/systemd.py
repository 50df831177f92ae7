"""The service manager's protocols: readiness, the watchdog and socket activation. Idle without one."""

import asyncio
import contextlib
import os
import socket
from typing import Final

from fabricd.errors import StartupError

FIRST_PASSED_FD: Final = 3
FEEDS: Final = 4  # in each period of the watchdog


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A manager that is busy or being replaced must not stall the daemon.
    kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as manager:
        manager.sendto("\n".join(assignments).encode(), address)


def feed_watchdog() -> None:
    """From now on, and from the event loop, so that the feeding stops if the loop does."""
    period = os.environ.get("WATCHDOG_USEC", "")
    if period.isdecimal() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(int(period) / 1e6 / FEEDS, feed_watchdog)


def passed_socket() -> socket.socket | None:
    """The listener from a socket unit. Raises `StartupError`."""
    owner, count = (os.environ.pop(name, "") for name in ("LISTEN_PID", "LISTEN_FDS"))
    if owner != str(os.getpid()):
        return None
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=FIRST_PASSED_FD)
        stream = (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        if count == "1" and stream and isinstance(listener.getsockname(), str):
            listener.set_inheritable(False)
            return listener
    raise StartupError("the socket unit must have exactly one ListenStream=, and that must be a path")
