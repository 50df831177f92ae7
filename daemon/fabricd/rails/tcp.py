"""The TCP rail: listens, dials, and runs the handshake on each new connection."""

import asyncio
import contextlib
import errno
import socket
import struct
from collections.abc import Mapping
from functools import partial
from typing import Final

from fabric_core.config import Config, RailConfig
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement, Dialler, Greeting, Listener, Refused
from fabricd.rails import nics, routing, tcp_congestion, tcp_probe
from fabricd.rails.base import HANDSHAKE_TIMEOUT, INNER, Call, ConnectionManager, LinkPath, is_introduction
from fabricd.rails.discovery import find_rails
from fabricd.rails.ip import IpRail
from fabricd.rails.pending import PendingHandshakes
from fabricd.rails.tcp_link import TcpLink

BACKLOG: Final = 4096
# Choose the port at `connect`, so that links to different peers can share it.
IP_BIND_ADDRESS_NO_PORT: Final = 24
IP_PKTINFO: Final = 8
IP_PKTOPTIONS: Final = 9
ACCEPT_PAUSE: Final = 0.1  # after `accept` found no descriptor free


class TcpRail(IpRail):
    lends = True

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        # By address: an unpinned one, perhaps a pinned one.
        self._listeners: dict[str, list[socket.socket]] = {}
        self._pending = PendingHandshakes(max(len(manager.config.rails), 1))

    @classmethod
    def find(cls, config: Config, known: Mapping[str, RailConfig]) -> list[RailConfig]:
        return find_rails(config, nics.list_nics(), known)

    def may_take_any_port(self) -> bool:
        """Only if the config asks for no port, since another user's daemon may have the default one."""
        config = self.manager.config
        return not (config.port or config.key_file or config.rails)

    def close(self) -> None:
        self._pending.clear()
        super().close()

    def path_of(self, link: Link) -> LinkPath:
        assert isinstance(link, TcpLink)
        if link.pinned:
            return LinkPath(link.remote, None, link.mtu)
        self.steer(link.remote)
        return LinkPath(link.remote, routing.detour(self.nic, link.remote), link.mtu)

    # Answering.

    def listen(self, address: str, port: int) -> int:
        listener = self._make_listener(address, port, pinned=False)
        self._listeners[address] = [listener]
        return int(listener.getsockname()[1])

    def pin(self, address: str) -> None:
        # Add a second listener, bound to the NIC. The kernel prefers it for connections that arrive on that
        # NIC, and answers by the same cable. The first listener stays, for connections that arrive on other
        # NICs; its bind has also shown that no other program has the port.
        free, *pinned = listeners = self._listeners[address]
        if not pinned:
            free.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listeners.append(self._make_listener(address, free.getsockname()[1], pinned=True))

    def unlisten(self, address: str) -> None:
        for listener in self._listeners.pop(address):
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()

    def _make_listener(self, address: str, port: int, pinned: bool) -> socket.socket:
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(self._make_socket())
            if pinned:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                self.bind_to_nic(listener)
            listener.bind((address, port))
            listener.listen(BACKLOG)
            undo.pop_all()
        self._watch(listener)
        return listener

    def _make_socket(self) -> socket.socket:
        sock = socket.socket(self.nic.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # A dialler needs this too, so that a daemon that starts later can listen on the dialler's random
        # port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp_congestion.start_unpaced(sock)
        return sock

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        # Accept one connection for each turn of the loop, so that earlier ones can send their hellos before a
        # flood evicts them.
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
                if (
                    self.steer(source).needs_pin
                    and not _is_pinned(sock)
                    and _arrival(sock) == self.nic.number
                ):
                    self.bind_to_nic(sock)  # it arrived before the pinned listener existed
                hello = await tcp_probe.receive(sock)
                generation = self.manager.node.generation
                listener = Listener(self.keyring, hello, partial(self.manager.greet, self))
                self._pending.has_spoken()
                await tcp_probe.send(sock, listener.welcome)
                agreement = listener.finish(await tcp_probe.receive(sock))
        except Refused as refusal:
            _refuse(sock, refusal)
            self.manager.reject(self, source, str(refusal))
        except TimeoutError:
            self.manager.reject(self, source, f"no handshake within {HANDSHAKE_TIMEOUT:g} s")
        except OSError:
            pass  # a health check, a probe of the MTU, or a peer that no longer needs this link
        else:
            if agreement.theirs.loan is None:
                self._admit(sock, source, agreement, generation, 0)
            else:
                self.manager.loans.accept(self, _take_over(sock), agreement)

    # Dialling.

    async def dial(self, call: Call) -> None:
        probe = await tcp_probe.widest(partial(self._probe, call), self.nic.mtu)
        try:
            agreement, proof = probe.dialler.finish(probe.welcome.result())
            if call.needed():
                # The proof fits the empty send buffer, so nothing else runs between it and `admit`.
                probe.sock.sendall(proof)
                self._admit(probe.sock, call.target.address, agreement, call.generation, probe.mtu)
        except Refused as refusal:
            _refuse(probe.sock, refusal)
            raise
        finally:
            probe.close()

    async def dial_beside(
        self, link: Link, target: Advert, greeting: Greeting
    ) -> tuple[socket.socket, Agreement]:
        """Dial a direct link that takes the same path as a live link. Raises `OSError` or `Refused`."""
        assert isinstance(link, TcpLink)
        probe = self._connect(target, greeting, link.pinned, link.mtu)
        try:
            agreement, proof = probe.dialler.finish(await asyncio.shield(probe.welcome))
            probe.sock.sendall(proof)
            return _take_over(probe.sock), agreement
        finally:
            probe.close()

    def _probe(self, call: Call, mtu: int) -> tcp_probe.Probe:
        way, introduction = self.steer(call.target.address), is_introduction(call.greeting)
        if INNER in self.advert.detail and way.exit is not None and not way.own and not introduction:
            raise OSError(f"{self.nic.name} leads only to this machine's containers")
        # If ARP sends the answers to the other NIC, only an unpinned socket gets them. So try both in turn.
        pin = way.needs_pin and not (call.failures % 2 and routing.arp_may_mislead(self.nic))
        return self._connect(call.target, call.greeting, pin, mtu)

    def _connect(self, target: Advert, greeting: Greeting, pin: bool, mtu: int) -> tcp_probe.Probe:
        with contextlib.ExitStack() as undo:
            sock = undo.enter_context(self._make_socket())
            if pin or not is_introduction(greeting):
                with contextlib.suppress(OSError):  # it only saves ports, and qemu-user lacks it
                    sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
                sock.bind((self.nic.address, 0))
            if pin:
                self.bind_to_nic(sock)
            undo.pop_all()
        return tcp_probe.Probe(sock, (target.address, target.port), Dialler(self.keyring, greeting), mtu)

    def _admit(
        self, sock: socket.socket, remote: str, agreement: Agreement, generation: int, mtu: int
    ) -> None:
        if is_introduction(agreement.ours):
            self.manager.admit(self, agreement, None, generation)
            return
        owned = _take_over(sock)
        link = TcpLink(owned, self.manager.pump, agreement.session)
        link.remote, link.mtu = remote, mtu
        link.pinned = _is_pinned(owned)
        if not self.manager.admit(self, agreement, link, generation):
            link.start()


def _take_over(sock: socket.socket) -> socket.socket:
    """Make it a link's socket. That takes a new object, because the handshake always closes `sock`."""
    owned = socket.socket(fileno=sock.detach())
    owned.setblocking(False)
    tcp_congestion.restore_on_a_long_path(owned)
    return owned


def _is_pinned(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))


def _arrival(sock: socket.socket) -> int:
    """The index of the interface by which an accepted connection came."""
    if sock.family == socket.AF_INET6:  # Linux keeps it in this option, which TCP does not otherwise use
        return sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF)
    sock.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
    message = sock.getsockopt(socket.IPPROTO_IP, IP_PKTOPTIONS, 64)
    return int(struct.unpack_from("=i", message, socket.CMSG_LEN(0))[0])


def _refuse(sock: socket.socket, refusal: Refused) -> None:
    with contextlib.suppress(OSError):
        sock.send(refusal.reply)
