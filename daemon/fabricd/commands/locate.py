"""`locate`: which node is the machine that a launcher knows by a host name or an IP address?"""

import asyncio
import contextlib
import ipaddress
import socket
from typing import Annotated, Final

import msgspec

from fabric_core.addresses import is_name
from fabric_core.config import Config
from fabric_core.control import Body
from fabricd.commands.rpc import Rpc
from fabricd.errors import Refusal
from fabricd.network.book import AddressBook
from fabricd.network.lookup import look_up
from fabricd.notes import Notes
from fabricd.rails.base import RailDown
from fabricd.rails.nics import list_nics

TIMEOUT: Final = 3.0


class _Machine(msgspec.Struct):
    host: Annotated[str, msgspec.Meta(pattern=r"\A[\w.:%\[\]-]{1,255}\Z")]
    addresses: list[str] = []


class Locator:
    def __init__(self, config: Config, notes: Notes, book: AddressBook) -> None:
        self._book = book
        self._config = config
        self._node = notes.node
        self._rpc = Rpc(notes, "locate", (_Machine, bool), lambda _, machine: _is_here(machine))
        self._searches: dict[str, asyncio.Task[str]] = {}

    async def locate(self, caller: object, request: Body) -> Body:
        host = msgspec.convert(request, _Machine).host.strip("[]")
        if host not in self._searches:  # share a search: all the ranks on this node ask at once
            self._searches[host] = asyncio.create_task(self._search(host))
            self._searches[host].add_done_callback(lambda _: self._searches.pop(host))
        return {"node": await asyncio.shield(self._searches[host])}

    async def _search(self, host: str) -> str:
        node, config = self._node, self._config
        joined = [name for name, peer in node.peers.items() if peer.joined and name != node.name]
        known = {name.lower(): name for name in (*self._book.entries, *config.peers, *joined, node.name)}
        if name := known.get(host.lower()) or known.get(_short(host).lower()):
            return name
        # Several nodes may share one machine. All of their addresses are then local, so go by the config.
        listed = [
            name for name, host_ports in config.peers.items() if any(p.host == host for p in host_ports)
        ]
        if len(listed) == 1 and _is_address(host) and all(rail.address != host for rail in config.rails):
            return listed[0]
        machine, confined = _Machine(host), config.key_file is None
        with contextlib.suppress(OSError):
            machine.addresses = await look_up(host, loopback_only=confined)
        if _is_here(machine):
            return node.name
        for name, host_ports in config.peers.items():
            if any(host_port.host.lower() in (host.lower(), *machine.addresses) for host_port in host_ports):
                return name
        if len(owners := self._book.owners(machine.addresses)) == 1:
            return owners[0]
        # It may be an address on a management network, which only its owner knows. Ask every peer.
        answers = await asyncio.gather(*(self._rpc.ask(name, machine, TIMEOUT) for name in joined))
        if answers.count(True) == 1:
            return joined[answers.index(True)]
        if _is_address(host) and not confined:
            with contextlib.suppress(OSError):
                host, _ = await asyncio.get_running_loop().getnameinfo((host, 0), socket.NI_NAMEREQD)
        if _is_address(host) or not is_name(_short(host)):
            raise Refusal(f"no node is known to be at {host}. Set FABRIC_ROOT to the node of rank 0")
        return _short(host)  # a node's default name, which is dialled through DNS


def _is_here(machine: _Machine) -> bool:
    try:
        own = {nic.address for nic in list_nics()}
    except RailDown:
        own = set()
    # Debian resolves a machine's own name to 127.0.1.1.
    if any(address in own or address.startswith("127.") for address in machine.addresses):
        return True
    asked, ours = machine.host.lower(), socket.gethostname().lower()
    # Two full names that differ only in their domains may be two machines.
    return asked == ours if "." in asked and "." in ours else _short(asked) == _short(ours)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _short(host: str) -> str:
    return host if _is_address(host) else host.partition(".")[0]
