"""From a host's name to the addresses worth dialling."""

import asyncio
import contextlib
import ipaddress
import socket
from pathlib import Path
from typing import Final

from fabric_core.config import Config
from fabricd.network.dead_ends import ONLY_LOOPBACK

MAX_DOMAINS: Final = 4


async def look_up(host: str, *, loopback_only: bool) -> list[str]:
    """Resolve a host. Raises `OSError`. With `loopback_only`, read only /etc/hosts and send no query."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    if loopback_only:
        if addresses := _hosts_file(host):
            return addresses
        raise OSError(f"the name is not in /etc/hosts, and {ONLY_LOOPBACK}")
    try:
        answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"the name does not resolve ({error}). Give its address under [peers]") from None
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


async def look_up_node(host: str, config: Config, own: list[str]) -> list[str]:
    """Like `look_up`, but also try the name in likely domains, for a DNS that has only full names.

    `own` has this node's addresses, except loopback.
    """
    try:
        return await look_up(host, loopback_only=not own)
    except OSError:
        for domain in await _domains(config, own[0]) if own and "." not in host else ():
            with contextlib.suppress(OSError):
                return await look_up(f"{host}.{domain}", loopback_only=False)
        raise


async def _domains(config: Config, address: str) -> list[str]:
    """The domains of this host, and of the hosts under `[peers]`."""
    loop, names = asyncio.get_running_loop(), [socket.gethostname()]
    if "." not in names[0]:
        with contextlib.suppress(OSError, UnicodeError):
            names.append((await loop.getaddrinfo(names[0], None, flags=socket.AI_CANONNAME))[0][3])
        with contextlib.suppress(OSError):
            names.append((await loop.getnameinfo((address, 0), socket.NI_NAMEREQD))[0])
    names += [
        *config.peers,
        *(host_port.host for host_ports in config.peers.values() for host_port in host_ports),
    ]
    domains = (name.partition(".")[2] for name in names if ":" not in name and not name[-1:].isdigit())
    return list(dict.fromkeys(filter(None, domains)))[:MAX_DOMAINS]


def _hosts_file(host: str) -> list[str]:
    addresses = []
    for line in Path("/etc/hosts").read_text(errors="replace").lower().splitlines():
        words = line.partition("#")[0].split()
        if host.lower() in words[1:]:
            with contextlib.suppress(ValueError):
                addresses.append(str(ipaddress.ip_address(words[0])))
    return addresses
