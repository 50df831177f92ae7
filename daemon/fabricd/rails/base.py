"""What a kind of rail implements, and what the network offers it in return.

The network decides when to open a rail, whom to dial and when to try again. It also keeps the states and
writes the log. A rail only runs handshakes (`fabric_core.wire.handshake`) and turns them into links. It
greets with `call.greeting` when it dials and with `manager.greet` when it answers. Both ends pass the outcome
to `manager.admit`.

An introduction is a handshake that only tells the dialler which rails the listener has. A rail may treat it
like any other handshake, and `admit` then fails the link. Or it may check `is_introduction` and make no link.
"""

from __future__ import annotations

import errno
import importlib
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final, NamedTuple, Protocol

from fabric_core.config import VERBS_KINDS, Config, HostPort, RailConfig
from fabric_core.crypto.keyring import Keyring
from fabric_core.native.memory import Memory
from fabric_core.node.node import Node
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement, Greeting
from fabricd.notes import Notes
from fabricd.pump import Pump

KINDS: Final = {
    "tcp": "fabricd.rails.tcp:TcpRail",
    "udp": "fabricd.rails.udp:UdpRail",
    "ud": "fabricd.rails.verbs.ud:UdRail",
    "rc": "fabricd.rails.verbs.rc:RcRail",
}
FOUND_KINDS: Final = ("tcp", "ud", "rc")  # looked for when the config gives no rail
HANDSHAKE_TIMEOUT: Final = 5.0
INTRODUCTION: Final = 1 << 16  # a greeting with this index is an introduction
IDLE: Final = "idle"  # the reason to give `Link.fail` when a link closes because it is unused
NOT_LISTENING: Final = "connection refused. Is fabricd running there?"
UNROUTED: Final = {  # the words for a dial that finds no route
    errno.ENETUNREACH: "network is unreachable: there is no route to that address. Add one, or correct the "
    "address. Other nodes do not relay messages",
    errno.EHOSTUNREACH: "no route to host. See that it is up, and that routes and firewalls lead there",
}
INNER: Final = "inner"  # in an advert's detail: the rail leads only to its machine's containers or guests


class RailDown(Exception):
    """The rail cannot work now, for the reason given. It will be tried again."""


class PortTaken(RailDown):
    """Another program has the rail's port. At start, this ends the daemon."""


class Finding(NamedTuple):
    """Something for `status` to say about a link."""

    cause: str
    fix: str
    is_problem: bool  # False for a mere notice


class LinkPath(NamedTuple):
    """Where a live link's packets really go."""

    remote: str = ""  # the IP address at the other end, as this end sees it
    detour: Finding | None = None  # why they use a NIC other than the rail's
    mtu: int = 0  # the size to which the link keeps because the path loses larger packets, or 0


def where(advert: Advert) -> str:
    return str(HostPort(advert.address, advert.port)) if advert.port else advert.address


def is_introduction(greeting: Greeting) -> bool:
    return greeting.index == INTRODUCTION


@dataclass(frozen=True)
class Call:
    """One attempt at a handshake that we begin."""

    greeting: Greeting
    generation: int  # of the node, when the greeting was made
    target: Advert  # for an introduction, this has only an address and a port
    failures: int  # how many attempts in a row have failed before this one
    needed: Callable[[], bool]  # false once the link has come up another way: then send no proof


class Loans(Protocol):
    """Takes the connections that are direct links, as their greetings' `loan` shows."""

    def expected(self, rail: Rail, theirs: Greeting) -> object:
        """Raises `Refused` unless this node waits for that link. Changes nothing."""

    def accept(self, rail: Rail, sock: socket.socket, agreement: Agreement) -> None:
        """Take over a socket whose handshake is done."""


class ConnectionManager(Protocol):
    """The network, as its rails see it."""

    config: Config
    keys: list[bytes]
    node: Node
    pump: Pump
    notes: Notes
    loans: Loans

    def greet(self, rail: Rail, theirs: Greeting) -> Greeting:
        """Return our answer to a hello that is not proved yet. Changes nothing. Raises `Refused`.

        Except in an introduction, a greeting's `rails` holds only the advert of the rail that speaks.
        """

    def admit(self, rail: Rail, agreement: Agreement, link: Link | None, generation: int) -> str:
        """Give the link its `rail`, `index` and `priority`, and pass it to the node.

        Returns "" on success. Otherwise it fails the link and returns the reason.
        """

    def reject(self, rail: Rail, source: str, reason: str) -> None:
        """Count a stray or a refused caller, and log it at a bounded rate."""

    def review(self) -> None:
        """Check every rail soon, as after a port event, and tell the peers of any changed `advert`."""

    def calls(self, rail: Rail, peer: str) -> list[Call]:
        """For an `on_demand` rail: a new call to each of the peer's rails to which it has no link."""

    def call_failed(self, rail: Rail, call: Call, reason: str) -> None:
        """For an `on_demand` rail: show the link as down, or as idle again if the reason is `IDLE`."""


class Rail(ABC):
    """One NIC, used with one kind of transport. The constructor must not fail, even if `open` would."""

    introduces: ClassVar[bool] = False  # can dial a bare IP address and port
    on_demand: ClassVar[bool] = False  # opens its own links, which are idle until then
    lends: ClassVar[bool] = False  # clients can be lent direct links on it

    def __init__(self, config: RailConfig, manager: ConnectionManager) -> None:
        self.config = config
        self.manager = manager
        self.name = config.name
        self.keyring = Keyring(manager.keys, os.urandom)
        self.failure = "not yet opened"  # kept by the network; empty while the rail is up
        self.notice = ""  # one line for `status`, on why a working rail is slower than it could be
        self.aliases: set[str] = set()  # where it answers besides the address in its advert
        self.advert = self.describe()  # with no address, it tells peers not to dial

    def describe(self, address: str = "", port: int = 0, prefix: int = 0, **detail: int | str) -> Advert:
        """Make an advert for this rail.

        Found rails with IP addresses are paired by `address` and `prefix`. Those with a GID or a LID have no
        prefix, and are paired by name and then by trial. Two NICs, which the detail `nic` identifies, are
        joined once for each kind.
        """
        rail, policy = self.config, self.manager.config.policy(self.config, address)
        return Advert(rail.name, rail.kind, address, port, rail.links, rail.found, prefix, detail, policy)

    @classmethod
    def find(cls, config: Config, known: Mapping[str, RailConfig]) -> list[RailConfig]:
        """The rails of this kind that the machine has now, marked `found`. Called every few seconds.

        `known` has the present rails. Raise `RailDown` to have `status` say why there can be none.
        """
        return []

    @abstractmethod
    def open(self) -> None:
        """Start to accept handshakes, and set `advert`. Raises `RailDown`, and then holds nothing."""

    @abstractmethod
    def check(self) -> None:
        """Raise `RailDown` if the open rail has stopped working. It is then closed, and opened anew."""

    @abstractmethod
    def close(self) -> None:
        """Undo `open`. The network has already failed the rail's links and cancelled its dials."""

    async def dial(self, call: Call) -> None:
        """Carry out a call, up to `admit`. Raises `OSError` or `Refused`, with the cause.

        The network cancels it after a time-out. Several calls to the same target may overlap.
        """
        raise NotImplementedError

    def leads_to(self, address: str) -> bool:
        """Whether the rail's own NIC has a route to the address."""
        return False

    def path_of(self, link: Link) -> LinkPath:
        """Where a link's packets go. Called when the link comes up, and again every few seconds."""
        return LinkPath()

    def diagnose(self, address: str) -> Finding | None:
        """What on this machine may explain why a call to the address has failed."""
        return None

    def arp_answer(self, address: str) -> bytes:
        """The hardware address that ARP gave for a neighbour, or b"" unless ARP may mix up NICs here."""
        return b""

    def peer_ready(self, peer: str) -> None:  # noqa: B027
        """For a rail that is `on_demand`: the peer has joined, or its rails or ours have changed."""

    def peer_lost(self, peer: str) -> None:  # noqa: B027
        """Forget what was kept for a peer."""

    def forget(self, memory: Memory) -> None:  # noqa: B027
        """Drop any registration of this memory, which is about to be unmapped."""

    def report(self) -> dict[str, Any]:
        """What `status` shows of this rail besides its name, kind, state and address."""
        return {}


def sought_kinds(config: Config) -> tuple[str, ...]:
    """The kinds of rail to discover.

    Verbs addresses are exchanged over an IP link, so a config with only verbs rails gets TCP rails too.
    """
    verbs_only = all(rail.kind in VERBS_KINDS for rail in config.rails)
    return FOUND_KINDS if not config.rails else ("tcp",) if verbs_only else ()


def rail_class(kind: str) -> type[Rail]:
    """Import a kind of rail on first use, so that a daemon loads only the kinds that it has."""
    module, _, name = KINDS[kind].partition(":")
    found: type[Rail] = getattr(importlib.import_module(module), name)
    return found
