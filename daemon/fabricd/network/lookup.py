"""From a host's name to the addresses worth dialling."""

import asyncio
import contextlib
import ipaddress
import socket
from pathlib import Path


async def look_up(host: str, *, loopback_only: bool) -> list[str]:
    """Raises `OSError`. A node that is confined to loopback sends no query out, and reads /etc/hosts."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    if loopback_only:
        if addresses := _hosts_file(host):
            return addresses
        raise OSError("the name is not in /etc/hosts, and this node has only loopback rails")
    try:
        answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"the name does not resolve ({error}). Give its address under [peers]") from None
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


def _hosts_file(host: str) -> list[str]:
    addresses = []
    for line in Path("/etc/hosts").read_text(errors="replace").lower().splitlines():
        words = line.partition("#")[0].split()
        if host.lower() in words[1:]:
            with contextlib.suppress(ValueError):
                addresses.append(str(ipaddress.ip_address(words[0])))
    return addresses
