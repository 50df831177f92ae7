"""Reads what the kernel knows of a TCP socket."""

import socket
import struct
from typing import Final, NamedTuple

LAYOUT: Final = struct.Struct("=16xI4xI40xI48xQQ8xIII72xI")  # these fields of `struct tcp_info`


class TcpInfo(NamedTuple):
    snd_mss: int
    unacked: int  # segments
    rtt: int  # µs
    bytes_acked: int
    bytes_received: int
    notsent_bytes: int
    min_rtt: int  # µs
    data_segs_in: int
    snd_wnd: int  # the peer's receive window


def parse(info: bytes) -> TcpInfo:
    return TcpInfo(*LAYOUT.unpack(info.ljust(LAYOUT.size, b"\0")))  # qemu-user gives only its start


def read(sock: socket.socket) -> TcpInfo:
    """Not for a socket that is lent to a client, on which the call may block."""
    return parse(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, LAYOUT.size))
