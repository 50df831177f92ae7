"""The TCP rail: listens, dials, and runs the handshake on each new connection."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any, Final

from fabric_core.config import Config, RailConfig
from fabric_core.wire.handshake import PREFIX, Agreement, Dialler, Listener, Refused, body_length
from fabricd.rails import nics
from fabricd.rails.base import HANDSHAKE_TIMEOUT, Call, ConnectionManager, PortTaken, Rail, is_introduction
from fabricd.rails.discovery import find_rails
from fabricd.rails.pending import PendingHandshakes
from fabricd.rails.tcp_link import TcpLink

BACKLOG: Final = 4096
IP_BIND_ADDRESS_NO_PORT: Final = 24  # the port is chosen at `connect`, so peers can share it
ACCEPT_PAUSE: Final = 0.1  # after `accept` found no descriptor free


class TcpRail(Rail):
    introduces = True

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        self._listeners: list[socket.socket] = []
        self._pending = PendingHandshakes(max(len(manager.config.rails), 1))
        self._nic: nics.Nic
        self._pinned = False  # its sockets name their NIC, because routing would choose another

    @classmethod
    def find(cls, config: Config, known: Container[str]) -> list[RailConfig]:
        return find_rails(config, nics.list_nics(), known)

    def open(self) -> None:
        nic = self._nic = nics.locate(self.config)
        self._pinned = nics.shares_subnet(nic)
        try:
            port = self._listen(self.config.port)
        except PortTaken:
            config = self.manager.config
            if config.port or config.key_file or config.rails:
                raise
            port = self._listen(0)  # nobody asked for this port, and another user's daemon may have it
        self.advert = self.describe(nic.address, port, nic.prefix, nic=nic.name)
        self.notice = _arp_notice(nic) if self._pinned else ""

    def check(self) -> None:
        self._nic = nics.confirm(self.config, self._nic)
        self.notice = _arp_notice(self._nic) if self._pinned else ""

    def close(self) -> None:
        self._pending.clear()
        while self._listeners:
            with self._listeners.pop() as listener:
                asyncio.get_running_loop().remove_reader(listener.fileno())

    def report(self) -> dict[str, Any]:
        return {} if self.failure else {"interface": self._nic.name, "mtu": self._nic.mtu}

    # Answering.

    def _listen(self, port: int) -> int:
        try:
            port = self._add_listener(port, pinned=False)
            if self._pinned:
                # The kernel prefers this one for what arrives on our NIC, and so answers by the same cable.
                # The first takes what ARP has sent to the other NIC, and it has shown the port to be free.
                self._listeners[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                self._add_listener(port, pinned=True)
        except OSError as error:
            self.close()
            raise nics.bind_failure(error, self.config, self._nic) from None
        return port

    def _add_listener(self, port: int, pinned: bool) -> int:
        listener = socket.socket(self._nic.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listeners.append(listener)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if pinned:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._pin(listener)
        listener.bind((self._nic.address, port))
        listener.listen(BACKLOG)
        self._watch(listener)
        return int(listener.getsockname()[1])

    def _pin(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._nic.name.encode())

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        # One for each turn of the loop, so that those already in get to speak before a flood evicts them.
        loop = asyncio.get_running_loop()
        try:
            sock, (source, *_) = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                self.manager.reject(self, "a caller", f"{error.strerror}. Raise the nofile limit")
                self._pending.evict()
                loop.remove_reader(listener.fileno())
                loop.call_later(ACCEPT_PAUSE, self._watch, listener)
            return
        sock.setblocking(False)
        handshake = loop.create_task(self._answer(sock, source))
        handshake.add_done_callback(lambda _: sock.close())
        if evicted := self._pending.enter(handshake, source):
            self.manager.reject(self, evicted, "too many handshakes are pending")

    async def _answer(self, sock: socket.socket, source: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                hello = await _receive(sock)
                generation = self.manager.node.generation
                listener = Listener(self.keyring, hello, partial(self.manager.greet, self))
                self._pending.has_spoken()
                await asyncio.get_running_loop().sock_sendall(sock, listener.welcome)
                agreement = listener.finish(await _receive(sock))
        except Refused as refusal:
            _refuse(sock, refusal)
            self.manager.reject(self, source, str(refusal))
        except TimeoutError:
            self.manager.reject(self, source, f"no handshake within {HANDSHAKE_TIMEOUT:g} s")
        except OSError:
            pass  # a health check, or a peer that no longer needs this link
        else:
            self._admit(sock, agreement, generation)

    # Dialling.

    async def dial(self, call: Call) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket(self._nic.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
            # Lets a daemon that starts later listen on the port that this connection happens to get.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if not is_introduction(call.greeting):
                sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
                sock.bind((self._nic.address, 0))
                # Where ARP sends the answers to the other NIC, only an unpinned socket hears them.
                if self._pinned and call.failures % 2 == 0:
                    self._pin(sock)
            await loop.sock_connect(sock, (call.target.address, call.target.port))
            if sock.getsockname() == sock.getpeername():  # TCP does that if nothing listens on a local port
                raise ConnectionRefusedError
            dialler = Dialler(self.keyring, call.greeting)
            await loop.sock_sendall(sock, dialler.hello)
            try:
                agreement, proof = dialler.finish(await _receive(sock))
            except Refused as refusal:
                _refuse(sock, refusal)
                raise
            if call.needed():
                # A few bytes into an empty buffer: nothing may come between them and `admit`.
                sock.sendall(proof)
                self._admit(sock, agreement, call.generation)

    def _admit(self, sock: socket.socket, agreement: Agreement, generation: int) -> None:
        if is_introduction(agreement.ours):
            self.manager.admit(self, agreement, None, generation)
            return
        owned = socket.socket(fileno=sock.detach())  # the handshake closes `sock`, however it ends
        owned.setblocking(False)
        link = TcpLink(owned, self.manager.pump, agreement.session)
        if not self.manager.admit(self, agreement, link, generation):
            link.start()


async def _receive(sock: socket.socket) -> bytes:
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


def _refuse(sock: socket.socket, refusal: Refused) -> None:
    with contextlib.suppress(OSError):
        sock.send(refusal.reply)


def _arp_notice(nic: nics.Nic) -> str:
    settings = (Path(f"/proc/sys/net/ipv4/conf/{name}/arp_ignore") for name in ("all", nic.name))
    with contextlib.suppress(OSError):
        if nic.ip.version == 4 and not any(int(path.read_text()) for path in settings):
            return (
                f"several NICs share {nic.ip.network}, and ARP may send all their traffic to one. "
                "Set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2"
            )
    return ""
