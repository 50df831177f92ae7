"""Reads what the kernel knows of a socket that the daemon has not lent, and so can read without blocking."""

import socket
import struct
from typing import Final, NamedTuple

LAYOUT: Final = struct.Struct("=24xI40xI56xQ8xIII")  # these fields of `struct tcp_info`


class TcpInfo(NamedTuple):
    unacked: int
    rtt: int  # µs
    bytes_received: int
    notsent_bytes: int
    min_rtt: int  # µs
    data_segs_in: int


def read(sock: socket.socket) -> TcpInfo:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, LAYOUT.size)
    return TcpInfo(*LAYOUT.unpack(info.ljust(LAYOUT.size, b"\0")))  # qemu-user gives only its start
