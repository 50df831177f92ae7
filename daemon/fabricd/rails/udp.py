"""The UDP rail: one socket for all peers, with handshakes and reliability from the datagram layer."""

from typing import Any, Final

from fabric_core.limits import KIB, MIB
from fabricd.rails import datagrams, nics, udp_socket
from fabricd.rails.base import Call, Rail
from fabricd.rails.udp_wire import UdpWire

AMPLE_INTAKE: Final = 1 * MIB


class UdpRail(Rail):
    introduces = True
    _nic: nics.Nic  # these two while it is open
    _wire: UdpWire

    def open(self) -> None:
        nic = nics.locate(self.config)
        try:
            sock = udp_socket.open_socket(nic, self.config.port)
        except OSError as error:
            raise nics.bind_failure(error, self.config, nic) from None
        host = datagrams.HubHost(self)
        self._wire = UdpWire(sock, self.manager.pump, self.keyring, host, self.config.priority)
        self._follow(nic)
        self.advert = self.describe(nic.address, sock.getsockname()[1], nic.prefix, nic=nic.name)
        if self._wire.intake < AMPLE_INTAKE:
            self.notice = (
                f"UDP sockets may buffer only {self._wire.intake // KIB} KiB, which slows a fast network. "
                f"Set net.core.rmem_max and net.core.wmem_max to {udp_socket.BUFFER}"
            )

    def check(self) -> None:
        self._follow(nics.confirm(self.config, self._nic))

    def _follow(self, nic: nics.Nic) -> None:
        self._nic = nic
        wire = self._wire
        wire.floor, wire.ceiling = udp_socket.sizes(nic)
        for link in wire.hub.table.links.values():
            link.path.ceiling = min(wire.ceiling, wire.pool.size)

    def close(self) -> None:
        self._wire.close(f"rail {self.name} is down")

    async def dial(self, call: Call) -> None:
        route = self._wire.route(udp_socket.pack_address(call.target.address, call.target.port))
        await datagrams.dial(self._wire.hub, route, call)

    def report(self) -> dict[str, Any]:
        if self.failure:
            return {}
        hub = self._wire.hub
        paths = [
            {"address": link.route.label, "datagram_size": link.path.mtu, "resent": link.resent}
            for link in hub.table.links.values()
        ]
        return {
            "interface": self._nic.name,
            "mtu": self._nic.mtu,
            "stray_datagrams": hub.strays,
            "paths": paths,
        }
