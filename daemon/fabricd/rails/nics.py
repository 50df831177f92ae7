"""The machine's IP addresses, and which of them a rail means."""

import errno
import ipaddress
import socket
from typing import NamedTuple

import psutil

from fabric_core.config import HostPort, RailConfig
from fabricd.rails.base import PortTaken, RailDown


class Nic(NamedTuple):
    """One address of one interface."""

    name: str
    ip: ipaddress.IPv4Interface | ipaddress.IPv6Interface
    mtu: int
    trouble: str  # why it carries nothing now

    @property
    def address(self) -> str:
        return str(self.ip.ip)

    @property
    def prefix(self) -> int:
        return self.ip.network.prefixlen

    @property
    def family(self) -> socket.AddressFamily:
        return family_of(self.address)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def list_nics() -> list[Nic]:
    """Every address that could carry a rail, IPv4 first. Raises `RailDown`."""
    try:
        addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    except OSError as error:
        raise RailDown(f"cannot list the network interfaces: {error.strerror}") from error
    nics = []
    for label, entries in addresses.items():
        name = label.partition(":")[0]  # eth0:1 is a second address of eth0
        if (state := states.get(name)) is None:
            continue
        trouble = "" if state.isup else "has no carrier" if "up" in state.flags.split(",") else "is down"
        for entry in entries:
            if (
                entry.family in (socket.AF_INET, socket.AF_INET6)
                and entry.netmask
                and "%" not in entry.address
            ):
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                ip = ipaddress.ip_interface(f"{entry.address}/{prefix}")
                nics.append(Nic(name, ip, state.mtu, trouble and f"interface {name} {trouble}"))
    return sorted(nics, key=lambda nic: nic.ip.version)


def locate(config: RailConfig) -> Nic:
    """The working address that a rail's `address`, `interface` or `subnet` names. Raises `RailDown`."""
    nics = list_nics()
    if config.address:
        address = ipaddress.ip_address(config.address)
        missing = f"no interface has the address {address}"
        fitting = [nic for nic in nics if nic.ip.ip == address] or [
            # The loopback interface answers for its whole network.
            nic._replace(ip=ipaddress.ip_interface(f"{address}/{nic.prefix}"))
            for nic in nics
            if nic.ip.is_loopback and address in nic.ip.network
        ]
    elif config.subnet:
        missing = f"no interface has an address in {config.subnet}"
        fitting = [nic for nic in nics if nic.ip.ip in ipaddress.ip_network(config.subnet)]
    else:
        missing = f"interface {config.interface} is missing or has no address"
        fitting = [nic for nic in nics if nic.name == config.interface]
    if not fitting:
        raise RailDown(missing)
    nic = min(fitting, key=lambda nic: bool(nic.trouble))
    if nic.trouble:
        raise RailDown(nic.trouble)
    return nic


def confirm(config: RailConfig, nic: Nic) -> Nic:
    """`nic` as it is now, for `Rail.check`. Raises `RailDown` if the rail must be opened anew."""
    now = locate(config)
    if (now.name, now.ip) != (nic.name, nic.ip):
        raise RailDown(f"its address changed from {nic.ip} on {nic.name} to {now.ip} on {now.name}")
    return now


def shares_subnet(nic: Nic) -> bool:
    """Whether another interface is in the same subnet, so that routing alone would use just one of them."""
    return any(other.name != nic.name and other.ip.network == nic.ip.network for other in list_nics())


def bind_failure(error: OSError, config: RailConfig, nic: Nic) -> RailDown:
    """What to raise when a rail cannot bind its address."""
    place = f"{config.kind} {HostPort(nic.address, config.port)}"
    if error.errno == errno.EADDRINUSE:
        return PortTaken(f'{place} is already in use. Stop what listens there, or set another "port"')
    if error.errno == errno.EACCES:
        return PortTaken(f'{place} needs privileges. Set a "port" above 1023')
    return RailDown(f"cannot bind {place}: {error.strerror}")
