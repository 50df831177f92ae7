"""The IP rails of a node whose config gives none."""

import contextlib
import ipaddress
import re
from collections.abc import Container, Mapping
from itertools import count

from fabric_core.config import DEFAULT_PORT, Config, RailConfig
from fabric_core.limits import MAX_INNER_RAILS
from fabricd.rails.nics import NIC_NAMES, Nic

Listed = set[ipaddress.IPv4Address | ipaddress.IPv6Address]


def find_rails(config: Config, nics: tuple[Nic, ...], known: Mapping[str, RailConfig]) -> list[RailConfig]:
    """One TCP rail for each network of each working NIC, the likeliest to lead to peers first.

    A `known` rail keeps its name and its address for as long as the address exists. It stays even while its
    NIC is down, unless that NIC led only to containers.
    """
    names = {rail.address: name for name, rail in known.items() if rail.kind == "tcp"}
    networks: dict[object, Nic] = {}
    for nic in sorted(nics, key=lambda nic: nic.address not in names):
        if not nic.passing and (not nic.trouble or (nic.address in names and not nic.inner)):
            networks.setdefault((nic.name, nic.ip.network), nic)
    listed = _listed_addresses(config)
    loopback = [nic for nic in nics if nic.ip.is_loopback and nic in networks.values()]
    ranked = _ranked([nic for nic in networks.values() if config.key_file and nic not in loopback], listed)
    unlikely = [nic for nic in ranked if nic.inner or nic.kind == "dummy"]
    chosen = [nic for nic in ranked if nic not in unlikely] + unlikely[:MAX_INNER_RAILS]
    versions = {address.version for address in listed if address.is_loopback}
    if not versions and not chosen:
        versions = {nic.ip.version for nic in loopback[:1]}
    chosen += [nic for nic in loopback if nic.ip.version in versions]
    taken = {names[nic.address] for nic in chosen if nic.address in names}
    rails: dict[str, RailConfig] = {}
    for nic in chosen:
        if nic.address not in rails:  # several interfaces may have one address
            taken.add(name := names.get(nic.address) or _free_name(nic, taken))
            port = config.port or DEFAULT_PORT
            rails[nic.address] = RailConfig(name=name, address=nic.address, port=port, found=True)
    return list(rails.values())


def _ranked(nics: list[Nic], listed: Listed) -> list[Nic]:
    """Sort the NICs, in case there are too many. Every NIC's first network precedes any NIC's second."""
    first = {(nic.name, nic.ip.version): nic for nic in reversed(nics)}

    def rank(nic: Nic) -> tuple[bool, bool, bool, int]:
        near = any(address in nic.ip.network for address in listed)
        second = first[nic.name, nic.ip.version] is not nic
        virtual = bool(nic.kind) and not nic.name.startswith(NIC_NAMES)
        return second and not near, virtual and not near and not nic.has_default_route, second, nic.ip.version

    return sorted(nics, key=rank)


def _free_name(nic: Nic, taken: Container[str]) -> str:
    """An unused name for a rail, such as eth0, eth0-v6 or eth0-2."""
    stem = re.sub(r"[^A-Za-z0-9._-]", "_", nic.name) + ("-v6" if nic.ip.version == 6 else "")
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}-{n}") not in taken)


def _listed_addresses(config: Config) -> Listed:
    addresses: Listed = set()
    for host_ports in config.peers.values():
        for host_port in host_ports:
            with contextlib.suppress(ValueError):
                addresses.add(
                    ipaddress.ip_address("127.0.0.1" if host_port.host == "localhost" else host_port.host)
                )
    return addresses
