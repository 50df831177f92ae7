"""The machine's IP addresses, and which of them a rail's config means."""

import errno
import functools
import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Final, NamedTuple

from fabric_core.config import HostPort, RailConfig
from fabric_core.limits import MAX_ALIASES
from fabricd.rails import netlink
from fabricd.rails.base import PortTaken, RailDown

# Documentation addresses, which only a default route leads to. They are looked up, and never dialled.
ANYWHERE: Final = {4: "203.0.113.1", 6: "2001:db8::1"}
NIC_NAMES: Final = ("en", "eth", "em", "ib", "bond")  # as the kernel, udev and container runtimes give them
MANY_VETHS: Final = 8  # a container has a few veths that are not named like NICs, and its host has many
CONTAINER_NAMES: Final = re.compile(
    r"docker|cali|cilium|cni|flannel|kube-|lxc|nodelocaldns|tunl0|vboxnet|vmnet|vxlan\.calico|weave"
)


class Nic(NamedTuple):
    """One address of one interface."""

    name: str
    ip: netlink.Ip
    mtu: int
    trouble: str  # why it carries nothing now, or ""
    number: int = 0  # the kernel's index
    kind: str = ""  # of a virtual interface
    inner: bool = False  # it leads to this machine's containers or guests, and no further
    passing: bool = False  # the address is temporary or deprecated, and the interface has a better one

    @property
    def address(self) -> str:
        return str(self.ip.ip)

    @property
    def prefix(self) -> int:
        return self.ip.network.prefixlen

    @property
    def family(self) -> socket.AddressFamily:
        return family_of(self.address)

    @property
    def has_default_route(self) -> bool:
        return netlink.route(ANYWHERE[self.ip.version], interface=self.number) is not None


LOOPBACK_ALONE: Final = (Nic("lo", ipaddress.IPv4Interface("127.0.0.1/8"), 65536, "", 1, "loopback"),)
NO_NETLINK: Final = "netlink sockets are refused here, so only loopback can be used. Allow AF_NETLINK"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@functools.cache
def list_nics() -> tuple[Nic, ...]:
    """Every address that could carry a rail, IPv4 first. Cached until `routing.forget`. Raises `RailDown`."""
    try:
        addresses, interfaces = netlink.addresses(), netlink.interfaces()
    except OSError as error:
        if error.errno in netlink.REFUSED:
            return LOOPBACK_ALONE
        raise RailDown(f"cannot list the network interfaces: {error.strerror}") from error
    inward = _inward(interfaces, {address.interface for address in addresses})
    settled = {(index, ip.version) for index, ip, passing in addresses if not passing}
    nics = []
    for index, ip, passing in addresses:
        if (interface := interfaces.get(index)) is None:
            continue
        name, kind = interface.name, interface.kind
        state = "has no carrier" if interface.up else "is down"
        trouble = "" if interface.running else f"interface {name} {state}"
        nic = Nic(name, ip, interface.mtu, trouble, index, kind)
        inner = index in inward and not nic.has_default_route
        nics.append(nic._replace(inner=inner, passing=passing and (index, ip.version) in settled))
    return tuple(sorted(nics, key=lambda nic: (nic.ip.version, nic.passing)))


def _inward(interfaces: dict[int, netlink.Interface], addressed: set[int]) -> set[int]:
    """The indexes of the interfaces that seem to lead only to containers or guests."""
    uplinked = {port.master for port in interfaces.values() if port.kind not in ("veth", "tun")}
    candidates = {index: interfaces[index] for index in addressed & interfaces.keys()}
    veths = {
        i for i, each in candidates.items() if each.kind == "veth" and not each.name.startswith(NIC_NAMES)
    }
    return {
        index
        for index, each in candidates.items()
        if CONTAINER_NAMES.match(each.name)
        or (each.kind == "bridge" and index not in uplinked)
        or (each.kind == "veth" and not each.crosses)
        or (index in veths and len(veths) > MANY_VETHS)
    }


def _fitting(config: RailConfig) -> list[Nic]:
    """The addresses that a rail's `address`, `interface` or `subnet` names. Raises `RailDown` for none."""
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
        raise RailDown(NO_NETLINK if nics is LOOPBACK_ALONE else missing)
    return fitting


def locate(config: RailConfig, held: Nic | None = None) -> Nic:
    """Choose a working address for a rail, and keep `held` if no other is better. Raises `RailDown`."""

    def rank(nic: Nic) -> tuple[bool, int, bool, bool]:
        other = held is None or (nic.name, nic.ip) != (held.name, held.ip)
        return bool(nic.trouble), nic.ip.version, nic.passing, other

    nic = min(_fitting(config), key=rank)
    if nic.trouble:
        raise RailDown(nic.trouble)
    return nic


def confirm(config: RailConfig, nic: Nic) -> Nic:
    """`nic` as it is now, for `Rail.check`. Raises `RailDown` if the rail must be opened anew."""
    now = locate(config, nic)
    if (now.name, now.ip) != (nic.name, nic.ip):
        raise RailDown(f"its address changed from {nic.ip} on {nic.name} to {now.ip} on {now.name}")
    return now


def aliases(config: RailConfig, nic: Nic, rails: Iterable[RailConfig]) -> list[str]:
    """The other addresses of `nic` at which a rail listens, except those that another of `rails` has."""
    if config.found:  # the NIC's other networks have rails of their own
        fitting = [each for each in list_nics() if each.passing or each.ip.network == nic.ip.network]
    else:
        fitting = _fitting(config)
    kin = nic.name, nic.ip.version, nic.ip.is_loopback
    others = [each for each in fitting if (each.name, each.ip.version, each.ip.is_loopback) == kin]
    for rail in rails:
        if rail is not config and (rail.kind, rail.port) == (config.kind, config.port):
            if network := rail.address or rail.subnet:
                others = [each for each in others if each.ip.ip not in ipaddress.ip_network(network)]
            elif rail.interface == nic.name:
                return []
    return [each.address for each in others if each.ip.ip != nic.ip.ip][:MAX_ALIASES]


def shares_subnet(nic: Nic) -> bool:
    """Whether another interface is in the same subnet, so that routing alone would use just one of them."""
    return any(other.name != nic.name and other.ip.network == nic.ip.network for other in list_nics())


def bind_failure(error: OSError, config: RailConfig, nic: Nic) -> RailDown:
    """What to raise when a rail cannot bind its address."""
    binding = f"{config.kind} {HostPort(nic.address, config.port)}"
    if error.errno == errno.EADDRINUSE:
        return PortTaken(f'{binding} is already in use. Stop what listens there, or set another "port"')
    if error.errno == errno.EACCES:
        return PortTaken(f'{binding} needs privileges. Set a "port" above 1023')
    return RailDown(f"cannot bind {binding}: {error.strerror}")
