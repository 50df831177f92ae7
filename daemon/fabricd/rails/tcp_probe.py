"""Carries handshake messages over TCP in full-sized packets, and finds the size that a path lets through.

Each message goes out as one full segment and a short one. So a path that drops large packets is found before
it has a link. Three signs tell such a path from a slow peer: the peer's kernel acknowledges nothing, our
kernel gets the short segment without the full one, or the peer answers a later call in small packets first.
"""

import asyncio
import ipaddress
import socket
import struct
import time
from collections.abc import Callable
from typing import Final

from fabric_core.limits import MAX_HANDSHAKE_MESSAGE, SECOND
from fabric_core.wire.handshake import PREFIX, Dialler, body_length, padded
from fabricd.rails import tcp_info

MTUS: Final = (8900, 4000, 1500, 1450, 1400, 1280, 1000, 576)  # what switches and tunnels tend to leave
TAIL: Final = 32
LARGEST_SEGMENT: Final = MAX_HANDSHAKE_MESSAGE - 2 * TAIL
PATIENCE: Final = 0.4  # seconds beyond four round trips; by then the kernel has resent a lost segment twice
POLL: Final = 0.1
SILENCE: Final = 1.5  # seconds without an answer, after which the smallest packets are tried too


async def send(sock: socket.socket, message: bytes) -> None:
    loop = asyncio.get_running_loop()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(sock.getsockname()[0]).is_loopback:
        segment = min(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG), LARGEST_SEGMENT)
        message = padded(message, segment + TAIL)
        await loop.sock_sendall(sock, message[:segment])  # alone: an offloaded batch may pass whole
        message = message[segment:]
    await loop.sock_sendall(sock, message)


async def receive(sock: socket.socket) -> bytes:
    """One handshake message and not a byte more, since frames follow it."""
    message = b""
    size = PREFIX.size
    while len(message) < size:
        part = await asyncio.get_running_loop().sock_recv(sock, size - len(message))
        if not part:
            raise ConnectionError("the other side hung up during the handshake")
        message += part
        if len(message) == PREFIX.size:
            size += body_length(message)
    return message


class Probe:
    """One connection, up to its welcome. Packets both ways have at most `mtu` bytes; 0 means no limit."""

    def __init__(self, sock: socket.socket, host_port: tuple[str, int], dialler: Dialler, mtu: int) -> None:
        self.sock = sock
        self.dialler = dialler
        self.mtu = mtu
        self._sent_at = 0.0
        self.welcome = asyncio.create_task(self._run(host_port))

    async def _run(self, host_port: tuple[str, int]) -> bytes:
        if self.mtu:
            headers = 40 if self.sock.family == socket.AF_INET else 60
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, self.mtu - headers)
        await asyncio.get_running_loop().sock_connect(self.sock, host_port)
        if self.sock.getsockname() == self.sock.getpeername():  # TCP can connect a socket to itself
            raise ConnectionRefusedError
        await send(self.sock, self.dialler.hello)
        self._sent_at = time.monotonic()
        return await receive(self.sock)

    @property
    def waited(self) -> float:
        """Seconds since the hello, while there is no answer."""
        return time.monotonic() - self._sent_at if self._sent_at and not self.welcome.done() else 0

    @property
    def answered(self) -> bool:
        return self.welcome.done() and not self.welcome.exception()

    def is_stuck(self, peer_is_quick: bool) -> bool:
        if self.waited < PATIENCE:
            return False
        info = tcp_info.read(self.sock)
        has_gap = info.data_segs_in and not info.bytes_received
        lost = info.unacked or info.notsent_bytes or has_gap or peer_is_quick
        return bool(lost) and self.waited > PATIENCE + 4 * info.rtt / SECOND

    def close(self) -> None:
        if self.waited:  # reset it, since a FIN would wait behind a lost segment
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.welcome.cancel()
        self.welcome.add_done_callback(self._ended)

    def _ended(self, welcome: asyncio.Task[bytes]) -> None:
        if not welcome.cancelled():
            welcome.exception()  # mark it as seen: it has been reported, or another probe has won
        self.sock.close()


async def widest(start: Callable[[int], Probe], nic_mtu: int) -> Probe:
    """Return the probe with the largest packets that is not stuck, once it ends. The caller closes it."""
    probes = [start(0)]
    smallest: list[Probe] = []  # at most one, so that a peer that is only busy gets little extra work
    try:
        while True:
            peer_is_quick = any(small.answered for small in smallest)
            best = next((probe for probe in probes if not probe.is_stuck(peer_is_quick)), None)
            if best is None and len(probes) > 1:
                raise OSError(
                    f"the path carries small packets, and loses those of {probes[-1].mtu or nic_mtu} bytes "
                    "or more. Raise the MTU of its switches and tunnels"
                )
            if best is None:  # try full size once more too, in case the loss was bad luck
                probes.extend(start(mtu) for mtu in (0, *MTUS) if mtu < nic_mtu)
            elif best.welcome.done():
                probes.remove(best)
                return best
            elif best.waited > SILENCE and not smallest:
                smallest.append(start(MTUS[-1]))
            else:
                await asyncio.wait([best.welcome], timeout=POLL)
    finally:
        for probe in probes + smallest:
            probe.close()
