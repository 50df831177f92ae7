"""What TCP and UDP rails share: a NIC, its addresses, and keeping their packets on it."""

import contextlib
import os
import socket
from abc import abstractmethod
from typing import Any

from fabricd.rails import netlink, nics, routing
from fabricd.rails.base import INNER, Finding, Rail


class IpRail(Rail):
    """Listens at each address of its NIC, and pins its sockets to the NIC if routing would pick another."""

    introduces = True
    nic: nics.Nic  # `nic` and `pinned` are set while the rail is open
    pinned: bool

    @abstractmethod
    def listen(self, address: str, port: int) -> int:
        """Listen at one more address, and return the port. Raises `OSError`, and then leaves nothing open."""

    @abstractmethod
    def unlisten(self, address: str) -> None: ...

    @abstractmethod
    def pin(self, address: str) -> None:
        """Make packets from this address leave by the rail's NIC. Raises `OSError`."""

    def may_take_any_port(self) -> bool:
        return False

    def open(self) -> None:
        nic = self.nic = nics.locate(self.config)
        self.pinned = False
        try:
            try:
                port = self.listen(nic.address, self.config.port)
            except OSError:
                if not self.may_take_any_port():
                    raise
                port = self.listen(nic.address, 0)
        except OSError as error:
            raise nics.bind_failure(error, self.config, nic) from None
        marks = {INNER: 1} if nic.inner and self.config.found else {}
        self.advert = self.describe(nic.address, port, nic.prefix, nic=nic.name, **marks)
        self.check()

    def check(self) -> None:
        nic = self.nic = nics.confirm(self.config, self.nic)
        wanted = nics.aliases(self.config, nic, self.manager.config.rails)
        for address in self.aliases.difference(wanted):
            self.aliases.remove(address)
            self.unlisten(address)
        for address in set(wanted) - self.aliases:
            with contextlib.suppress(OSError):  # another program has the port there, so do without
                self.listen(address, self.advert.port)
                self.aliases.add(address)
                if self.pinned:
                    self.pin(address)
        if nics.shares_subnet(nic):
            self._pin_all()
        self.steer(nics.ANYWHERE[nic.ip.version])
        self.notice = ""
        if routing.arp_may_mislead(nic) and not nic.inner:
            cause = f"several NICs share {nic.ip.network}, and ARP may send all their traffic to one"
            self.notice = f"{cause}. {routing.ARP_FIX}"

    def close(self) -> None:
        for address in (self.nic.address, *self.aliases):
            self.unlisten(address)
        self.aliases.clear()

    def steer(self, target: str) -> routing.Way:
        """Look up the route to `target`, and pin the rail's sockets to its NIC if that is needed."""
        way = routing.way_of(self.nic, target)
        if way.needs_pin:
            self._pin_all()
        return way

    def _pin_all(self) -> None:
        if not self.pinned:
            with contextlib.suppress(OSError):  # out of descriptors, or the NIC has just gone
                for address in (self.nic.address, *self.aliases):
                    self.pin(address)
                self.pinned = True

    def bind_to_nic(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(self.nic.name))

    def leads_to(self, address: str) -> bool:
        return routing.way_of(self.nic, address).own

    def diagnose(self, address: str) -> Finding | None:
        return routing.diagnose(self.nic, address)

    def arp_answer(self, address: str) -> bytes:
        return netlink.neighbour(address, self.nic.number) if routing.arp_may_mislead(self.nic) else b""

    def report(self) -> dict[str, Any]:
        if self.failure:
            return {}
        return {"interface": self.nic.name, "mtu": self.nic.mtu, "aliases": sorted(self.aliases)}
