"""Opens a rail's UDP socket, and reads and writes the kernel's addresses and error reports."""

import errno
import socket
import struct
from collections.abc import Iterator
from typing import Final

from fabric_core.config import HostPort
from fabric_core.limits import MIB
from fabricd.rails import nics
from fabricd.rails.base import NOT_LISTENING, UNROUTED

BUFFER: Final = 4 * MIB  # asked for in each direction; the kernel may grant less
MAX_REPORTS: Final = 64  # read in one go

# Linux's numbers, which the socket module lacks. The pairs are for IPv4 and IPv6.
UDP_GRO: Final = 104
SO_TIMESTAMP: Final = 29
IP_UNICAST_IF: Final = 50
MTU_DISCOVER: Final = (10, 23)
RECEIVE_ERRORS: Final = (11, 25)
PMTUDISC_PROBE: Final = 3  # never fragment, and leave the path's MTU to us

# The errors that end a link or a dial. Any other error counts as a lost datagram.
FATAL: Final = {errno.ECONNREFUSED: NOT_LISTENING, **UNROUTED}


def open_socket(address: str, port: int) -> socket.socket:
    six = ":" in address
    level = socket.IPPROTO_IPV6 if six else socket.IPPROTO_IP
    sock = socket.socket(nics.family_of(address), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER)
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMP, 1)
        sock.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        sock.setsockopt(level, MTU_DISCOVER[six], PMTUDISC_PROBE)
        sock.setsockopt(level, RECEIVE_ERRORS[six], 1)
        sock.bind((address, port))
    except BaseException:
        sock.close()
        raise
    return sock


def send_by(sock: socket.socket, interface: int) -> None:
    """Send by this interface, for IPv4. Unlike with a binding, the socket still receives on any."""
    sock.setsockopt(socket.IPPROTO_IP, IP_UNICAST_IF, struct.pack("!I", interface))


def intake(sock: socket.socket) -> int:
    """How many bytes can wait to be read. The kernel keeps half of the buffer for its own records."""
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2


def sizes(nic: nics.Nic) -> tuple[int, int]:
    """The size of datagram that every path of this IP version carries, and the largest that the NIC does."""
    least, headers = (1280, 48) if nic.ip.version == 6 else (576, 28)
    return least - headers, max(nic.mtu, least) - headers


def pack_address(address: str, port: int) -> bytes:
    family = nics.family_of(address)
    head, host = struct.pack("=H", family) + struct.pack("!H", port), socket.inet_pton(family, address)
    return head + host + bytes(8) if family == socket.AF_INET else head + bytes(4) + host + bytes(4)


def describe_address(packed: bytes) -> str:
    (family,), (port,) = struct.unpack_from("=H", packed), struct.unpack_from("!H", packed, 2)
    host = packed[4:8] if family == socket.AF_INET else packed[8:24]
    return str(HostPort(socket.inet_ntop(family, host), port))


def bounces(sock: socket.socket) -> Iterator[tuple[bytes, str]]:
    """The start of each datagram that the network has returned as undeliverable, and why."""
    for _ in range(MAX_REPORTS):
        try:
            data, reports, _, _ = sock.recvmsg(64, 256, socket.MSG_ERRQUEUE)
        except OSError:
            return
        for _, kind, report in reports:
            if kind in RECEIVE_ERRORS and (reason := FATAL.get(struct.unpack_from("=I", report)[0])):
                yield data, reason
