"""The service manager's protocols: readiness, the watchdog, socket activation and the descriptor store."""

import array
import asyncio
import contextlib
import os
import socket
from typing import Final

from fabricd.errors import StartupError

FIRST_PASSED_FD: Final = 3
FEEDS: Final = 4  # notifications in each period of the watchdog
STORE_TIMEOUT: Final = 5.0


def manager_address() -> str:
    """The address of systemd's notification socket, or "" if there is none."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    return "\0" + address[1:] if address.startswith("@") else address


def notify(*assignments: str) -> None:
    if not (address := manager_address()):
        return
    # A manager that is busy or being replaced must not stall the daemon.
    kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as manager:
        manager.sendto("\n".join(assignments).encode(), address)


def store(name: str, fd: int) -> None:
    """Have the manager hold a descriptor for the next process of this service. Raises `OSError`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(STORE_TIMEOUT)
        manager.connect(manager_address())
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd])
        manager.sendmsg([f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}".encode()], [rights])


def take_stored(name: str) -> int | None:
    """Take a descriptor from the store. Call it before `passed_socket`.

    systemd passes a stored descriptor after those of a socket unit.
    """
    *others, last = os.environ.get("LISTEN_FDNAMES", "").split(":")
    if last != name or os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    del os.environ["LISTEN_FDNAMES"]
    os.environ["LISTEN_FDS"] = str(len(others))
    notify("FDSTOREREMOVE=1", f"FDNAME={name}")
    return FIRST_PASSED_FD + len(others)


def feed_watchdog() -> None:
    """Keep notifying the watchdog from the event loop, so that systemd notices if the loop hangs."""
    period = os.environ.get("WATCHDOG_USEC", "")
    if period.isdecimal() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(int(period) / 1e6 / FEEDS, feed_watchdog)


def passed_socket() -> socket.socket | None:
    """The listener from a socket unit. Raises `StartupError`."""
    owner, count = (os.environ.pop(name, "") for name in ("LISTEN_PID", "LISTEN_FDS"))
    if owner != str(os.getpid()) or count == "0":
        return None
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=FIRST_PASSED_FD)
        stream = (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        if count == "1" and stream and isinstance(listener.getsockname(), str):
            listener.set_inheritable(False)
            return listener
    raise StartupError("the socket unit must have exactly one ListenStream=, and that must be a path")
