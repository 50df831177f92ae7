"""What a kind of rail implements, and what the network offers it in return.

The network decides when to open, whom to dial and when to try again; it keeps the states and writes
the log. A rail only carries the three messages of a handshake, and makes a link of the result:

    dialler                                        listener
    send(call.hello)                         ->    answer = switchboard.answer(rail, hello)
    meeting, proof = call.finish(welcome)    <-    send(answer.welcome)
    send(proof)                              ->    meeting = answer.finish(proof)

Then both ends do the same, with no `await` after `finish`:

    if meeting.wants_link:
        link = SomeLink(meeting.rail, kind, meeting.index, rail.config.priority)
        if switchboard.admit(meeting, link): ...start reading...

A meeting that wants no link is an introduction: it only tells each side the other's rails.
Each step may raise `Refused`; send its `reply`, unless that is empty.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Final, Protocol

from fabric_core.config import RailConfig
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement

if TYPE_CHECKING:
    from fabricd.daemon import Daemon

KINDS: Final = {
    "tcp": "fabricd.rails.tcp:TcpRail",
}
FOUND_KINDS: Final = ("tcp",)  # looked for when the config gives no rail
IDLE: Final = "idle"  # the reason to give `Link.fail` when a link closes for want of use


class RailDown(Exception):
    """The rail cannot work now, for the reason given. It will be tried again."""


class PortTaken(RailDown):
    """Another program has the rail's port. At start, this ends the daemon."""


@dataclass(frozen=True)
class Meeting:
    """A finished handshake."""

    agreement: Agreement
    generation: int  # of the node, when the handshake began
    peer: str
    rail: str  # for `Link.rail`: the same at both ends
    index: int
    wants_link: bool


@dataclass(frozen=True)
class Call:
    """One attempt at a handshake that we begin."""

    peer: str
    target: Advert  # for an introduction, only its address and port are known
    introduction: bool  # may leave from any local address, since the target may be on any network
    failures: int  # of the attempts just before this one
    hello: bytes
    finish: Callable[[bytes], tuple[Meeting, bytes]]  # welcome -> meeting, proof. Call it once


@dataclass(frozen=True)
class Answer:
    """A handshake that another node began. Making one changes nothing, so it may just be dropped."""

    caller: Advert  # the rail that the hello claims to come from; not proved yet
    welcome: bytes
    finish: Callable[[bytes], Meeting]  # proof -> meeting. Call it once


class Switchboard(Protocol):
    """The network, as its rails see it."""

    daemon: Daemon  # for its pump, config, node and notes

    def answer(self, rail: Rail, hello: bytes) -> Answer:
        """Raises `Refused`."""

    def admit(self, meeting: Meeting, link: Link) -> bool:
        """Give the link to the node. False means that it was not wanted, and has been failed."""

    def complain(self, rail: Rail, source: str, reason: str) -> None:
        """Count a stray or a refused caller, and log it at a bounded rate."""

    def review(self) -> None:
        """Check every rail soon, as after a port event, and tell the peers of any changed `advert`."""

    def call(self, rail: Rail, peer: str) -> Call | None:
        """For a rail that is `on_demand`: begin a handshake. None if the peer has no rail to match."""

    def call_failed(self, rail: Rail, peer: str, reason: str) -> None:
        """For a rail that is `on_demand`: show its link as down. With the reason `IDLE`, as idle again."""


class Rail(ABC):
    """One local way out. Making one must not fail, even where it can never open."""

    introduces: ClassVar[bool] = False  # can dial a bare IP address and port
    on_demand: ClassVar[bool] = False  # opens its own links, which are idle until then; never asked to `dial`

    def __init__(self, config: RailConfig, switchboard: Switchboard) -> None:
        self.config = config
        self.switchboard = switchboard
        self.name = config.name
        self.failure = "not yet opened"  # kept by the network; empty while the rail is up
        self.advert = self.describe()  # with no address, it tells peers not to dial

    def describe(self, address: str = "", port: int = 0, prefix: int = 0, **detail: int | str) -> Advert:
        """An advert for this rail.

        Found rails are paired by `address` and `prefix` where the address is an IP address, and otherwise
        (a GID or a LID, with no prefix) by name and then by trial. Two NICs, as told by the detail `nic`,
        are joined once for each kind.
        """
        config = self.config
        return Advert(config.name, config.kind, address, port, config.links, config.found, prefix, detail)

    @classmethod
    def find(cls, switchboard: Switchboard) -> list[RailConfig]:
        """The rails of this kind that the machine has now, marked `found`. Asked again every few seconds.

        `RailDown` says why there can be none, and becomes a notice in `status`.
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
        """Carry out a call, up to `admit`. Raises `OSError` or `Refused`.

        The network cancels it after a time-out. Several calls to the same target may overlap.
        """
        raise NotImplementedError

    def peer_lost(self, peer: str) -> None:  # noqa: B027
        """Forget what was kept for a peer."""

    def report(self) -> dict[str, Any]:
        """What `status` shows of this rail besides its name, kind, state and address."""
        return {}


def rail_class(kind: str) -> type[Rail]:
    """Imported on first use, so that a daemon pays only for the kinds that it has."""
    module, _, name = KINDS[kind].partition(":")
    found: type[Rail] = getattr(importlib.import_module(module), name)
    return found
