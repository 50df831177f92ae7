"""The UDP rail: one socket for all peers, with handshakes and reliability from the datagram layer."""

from typing import Any, Final

from fabric_core.config import RailConfig
from fabric_core.datagram.link import DatagramLink
from fabric_core.limits import KIB, MIB
from fabric_core.trunk.link import Link
from fabricd.rails import datagrams, routing, udp_socket
from fabricd.rails.base import Call, ConnectionManager, LinkPath
from fabricd.rails.ip import IpRail
from fabricd.rails.udp_wire import UdpWire

AMPLE_INTAKE: Final = 1 * MIB


class UdpRail(IpRail):
    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        super().__init__(config, manager)
        self._wires: dict[str, UdpWire] = {}  # by address: an answer must come from the address dialled

    def listen(self, address: str, port: int) -> int:
        sock = udp_socket.open_socket(address, port)
        host = datagrams.HubHost(self)
        self._wires[address] = UdpWire(sock, self.manager.pump, self.keyring, host, self.config.priority)
        return int(sock.getsockname()[1])

    def unlisten(self, address: str) -> None:
        self._wires.pop(address).close(f"rail {self.name} no longer has the address {address}")

    def pin(self, address: str) -> None:
        if self.nic.ip.version == 6:  # IPv6 obeys only a binding, and has no ARP that makes one harmful
            self.bind_to_nic(self._wires[address].socket)
        else:
            udp_socket.send_by(self._wires[address].socket, self.nic.number)

    def check(self) -> None:
        super().check()
        for wire in self._wires.values():
            wire.floor, wire.ceiling = udp_socket.sizes(self.nic)
            for link in wire.hub.table.links.values():
                link.path.ceiling = min(wire.ceiling, wire.pool.size)
        intake = self._wires[self.nic.address].intake
        if intake < AMPLE_INTAKE and not self.notice:
            self.notice = (
                f"UDP sockets may buffer only {intake // KIB} KiB, which slows a fast network. "
                f"Set net.core.rmem_max and net.core.wmem_max to {udp_socket.BUFFER}"
            )

    async def dial(self, call: Call) -> None:
        self.steer(call.target.address)
        wire = self._wires[self.nic.address]
        destination = wire.destination(udp_socket.pack_address(call.target.address, call.target.port))
        await datagrams.dial(wire.hub, destination, call)

    def path_of(self, link: Link) -> LinkPath:
        assert isinstance(link, DatagramLink)
        remote = link.destination.label.rpartition(":")[0].strip("[]")
        self.steer(remote)
        return LinkPath(remote, None if self.pinned else routing.detour(self.nic, remote))

    def report(self) -> dict[str, Any]:
        if self.failure:
            return {}
        hubs = [wire.hub for wire in self._wires.values()]
        paths = [
            {"address": link.destination.label, "datagram_size": link.path.mtu, "resent": link.resent}
            for hub in hubs
            for link in hub.table.links.values()
        ]
        return super().report() | {"stray_datagrams": sum(hub.strays for hub in hubs), "paths": paths}
