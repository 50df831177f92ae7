"""The IP rails of a node whose config gives none."""

import ipaddress
import re
from collections import Counter
from collections.abc import Container

from fabric_core.config import DEFAULT_PORT, Config, RailConfig
from fabricd.rails.nics import Nic


def find_rails(config: Config, nics: list[Nic], known: Container[str]) -> list[RailConfig]:
    """One TCP rail for each network of each working NIC. A `known` rail is kept while its NIC is down."""
    distinct = list({(nic.name, nic.ip.network): nic for nic in reversed(nics)}.values())[::-1]
    inner = [nic for nic in distinct if nic.ip.ip.is_loopback]
    outer = [nic for nic in distinct if not nic.ip.ip.is_loopback] if config.key_file else []
    rails = [rail for nic, rail in _named(config, outer) if not nic.trouble or rail.name in known]
    versions = _loopback_versions(config) or (set() if rails else {nic.ip.version for nic in inner[:1]})
    taken = {rail.name for rail in rails}
    return rails + [rail for nic, rail in _named(config, inner, taken) if nic.ip.version in versions]


def _named(config: Config, nics: list[Nic], taken: Container[str] = ()) -> list[tuple[Nic, RailConfig]]:
    """eth0, eth0-v6, eth0-2: a name must not change when an address of the other family comes or goes."""
    counts: Counter[str] = Counter()
    named = []
    for nic in nics:
        stem = re.sub(r"[^A-Za-z0-9._-]", "_", nic.name) + ("-v6" if nic.ip.version == 6 else "")
        counts[stem] += 1 + (stem in taken and not counts[stem])
        name = stem if counts[stem] == 1 else f"{stem}-{counts[stem]}"
        named.append(
            (nic, RailConfig(name=name, address=nic.address, port=config.port or DEFAULT_PORT, found=True))
        )
    return named


def _loopback_versions(config: Config) -> set[int]:
    """The IP versions in which `[peers]` names daemons on this machine."""
    versions: set[int] = set()
    for places in config.peers.values():
        for place in places:
            try:
                address = ipaddress.ip_address("127.0.0.1" if place.host == "localhost" else place.host)
            except ValueError:
                continue
            if address.is_loopback:
                versions.add(address.version)
    return versions
