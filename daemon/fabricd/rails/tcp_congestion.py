"""Keeps BBR off the links within a cluster. Any other congestion control, such as DCTCP, is left alone.

BBR paces packets at the rate that it has lately seen, which suits long paths. A parallel program sends in
bursts between stretches of computation. So that rate is far below the network's, and bursts wait for timers.

A socket that has once had BBR stays paced. So every socket starts without it, and gets it back if its path
proves long. Only speed is at stake, so a kernel or a sandbox may refuse any of this.
"""

import contextlib
import socket
from typing import Final

from fabric_core.limits import MILLISECOND
from fabricd.rails import tcp_info

LONG_PATH: Final = 1 * MILLISECOND  # of round trip
UNPACED: Final = b"reno"  # every kernel has it, and lets any user choose it


def start_unpaced(sock: socket.socket) -> None:
    """Call this before `connect` or `listen`. Accepted sockets inherit the choice."""
    with contextlib.suppress(OSError):
        if _algorithm(sock).startswith(b"bbr"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, UNPACED)


def restore_on_a_long_path(sock: socket.socket) -> None:
    """Call this after the handshake, during which the kernel has timed the path."""
    with contextlib.suppress(OSError):
        if tcp_info.read(sock).min_rtt >= LONG_PATH and _algorithm(sock) == UNPACED:
            with socket.socket(sock.family) as untouched:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, _algorithm(untouched))


def _algorithm(sock: socket.socket) -> bytes:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")
