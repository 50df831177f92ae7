"""Where the daemon, the rails and the neighbours meet."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Final

import msgspec

from fabric_core.addresses import is_name
from fabric_core.limits import MAX_LINKS, MAX_RAILS
from fabric_core.native.memory import Memory
from fabric_core.release import VERSION
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import NONCE_SIZE, Advert, Agreement, Greeting, Name, Refused
from fabricd.errors import Refusal
from fabricd.network.complaints import Complaints
from fabricd.network.local import LocalRails
from fabricd.network.neighbour import Neighbour
from fabricd.network.pairing import link_name, may_join
from fabricd.rails.base import IDLE, INTRODUCTION, Call, Rail, is_introduction, where

if TYPE_CHECKING:
    from fabricd.daemon import Daemon

TOPIC: Final = "rails"

log = logging.getLogger(__name__)


class _Rails(msgspec.Struct):
    """The note in which a node keeps its peers up to date."""

    adverts: Annotated[tuple[Advert, ...], msgspec.Meta(max_length=MAX_RAILS)]
    drained: frozenset[Name]


def _are_sound(adverts: tuple[Advert, ...]) -> bool:
    """Whether a peer's adverts are fit to be dialled and logged."""
    return len(adverts) <= MAX_RAILS and all(
        is_name(advert.name)
        and is_name(advert.kind)
        and advert.address.isprintable()
        and 0 <= advert.port < 65536
        for advert in adverts
    )


class Network:
    """Opens the rails, joins the peers, and reports on both. It is the rails' `Switchboard`."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.local = LocalRails(self, self._rail_closing, self._rails_changed)
        self.complaints = Complaints()
        self.drained: set[str] = set()
        self.running = False
        self._neighbours: dict[str, Neighbour] = {}
        self._strays: Counter[str] = Counter()
        self._sweep_at = 64

    # For the daemon.

    async def start(self) -> None:
        """Raises `StartupError`."""
        self.daemon.notes.on(TOPIC, self._hear)
        self.local.start()
        self.running = True
        node = self.daemon.node
        for name in {*self.daemon.config.peers, *node.peers} - {node.name}:
            self._neighbour(name).plan(0)

    async def stop(self) -> None:
        self.running = False
        self.local.stop()

    def wanted(self, name: str) -> None:
        if self.running:
            self._neighbour(name).plan(0)

    def link_lost(self, name: str) -> None:
        if name in self._neighbours:
            self._neighbours[name].settle_soon()

    def peer_lost(self, name: str, reason: str) -> None:
        if self.running:
            self._neighbour(name).lost(reason)
        for rail in self.local.rails.values():
            rail.peer_lost(name)

    def forget(self, memory: Memory) -> None:
        for rail in self.local.rails.values():
            rail.forget(memory)

    def drain(self, rail: str, on: bool) -> None:
        """Have both ends of a rail's links use them only when no other is left. Raises `Refusal`."""
        if rail not in self.local.rails:
            raise Refusal(f"no rail is named {rail!r}. This node has {', '.join(self.local.rails) or 'none'}")
        if on != (rail in self.drained):
            log.info("rail %s is %s", rail, "drained" if on else "resumed")
            self.drained ^= {rail}
            self._rails_changed()

    def report(self) -> dict[str, Any]:
        rails = self.local.rails.values()
        peers = [neighbour for _, neighbour in sorted(self._neighbours.items()) if not neighbour.forgettable]
        return {
            "rails": [self._report_rail(rail) for rail in rails],
            "peers": [neighbour.report() for neighbour in peers],
            "notices": list(
                dict.fromkeys(self.local.notices + [rail.notice for rail in rails if rail.notice])
            ),
        }

    def _report_rail(self, rail: Rail) -> dict[str, Any]:
        return {
            "name": rail.name,
            "kind": rail.config.kind,
            "state": "down" if rail.failure else "up",
            **({"reason": rail.failure} if rail.failure else {}),
            "address": where(rail.advert),
            "priority": rail.config.priority,
            "found": rail.config.found,
            "drained": rail.name in self.drained,
            "strays": self._strays[rail.name],
            **rail.report(),
        }

    def snapshot(self) -> dict[str, Any]:
        """What a restart should keep: an unlisted peer may have no other way to be found again."""
        adverts = {
            name: neighbour.adverts for name, neighbour in self._neighbours.items() if neighbour.joined
        }
        return {"drained": sorted(self.drained), "adverts": msgspec.to_builtins(adverts)}

    def restore(self, state: dict[str, Any]) -> None:
        """Call before `start`."""
        self.drained = set(state["drained"])
        for name, adverts in state["adverts"].items():
            self._neighbour(name).adverts = msgspec.convert(adverts, tuple[Advert, ...])

    # For the rails.

    def greet(self, rail: Rail, theirs: Greeting) -> Greeting:
        if not is_introduction(theirs):
            self._check_pair(rail, theirs)
        return self._greeting(rail, theirs.standing.node, theirs.index)

    def admit(self, rail: Rail, agreement: Agreement, link: Link | None, generation: int) -> str:
        ours, theirs = agreement.ours, agreement.theirs
        objection = self._objection(rail, agreement)
        if not objection and is_introduction(ours):
            objection = "it was only an introduction"
            if agreement.dialled:
                self._neighbour(ours.to).introduced(agreement)
        if link is None or objection:
            if link is not None:
                link.fail(objection)
            return objection
        neighbour = self._neighbour(theirs.standing.node)
        link.rail = link_name(rail.name, theirs.rail, neighbour.we_are_lower)
        link.index, link.priority = ours.index, rail.config.priority
        if objection := self.daemon.node.admit(agreement, link, generation):
            return objection
        neighbour.release = ascii(theirs.release[:40])[1:-1]
        neighbour.attach(rail, theirs.rails[0], link)
        if not rail.on_demand:
            self._tell(neighbour)
        return ""

    def complain(self, rail: Rail, source: str, reason: str) -> None:
        self._strays[rail.name] += 1
        self.complaints.add(f"rail {rail.name} turned away {source}: {reason}")

    def review(self) -> None:
        self.local.review_in(0.01)

    def calls(self, rail: Rail, peer: str) -> list[Call]:
        neighbour = self._neighbour(peer)
        vacant = [slot for slot in neighbour.slots.values() if slot.rail is rail and not slot.live]
        return [slot.call() for slot in vacant if not slot.obstacle() and not neighbour.is_drained(slot)]

    def call_failed(self, rail: Rail, call: Call, reason: str) -> None:
        key = rail.name, call.target.name, call.greeting.index
        slot = self._neighbour(call.greeting.to).slots.get(key)
        if slot is not None and not slot.live:
            slot.vacate()
            if reason == IDLE:
                slot.reason = IDLE
            else:
                slot.retry.failures += 1
                slot.failed(reason)

    # For the neighbours.

    def call(
        self, rail: Rail, peer: str, target: Advert, index: int, failures: int, needed: Callable[[], bool]
    ) -> Call:
        greeting = self._greeting(rail, peer, index)
        return Call(greeting, self.daemon.node.generation, target, failures, needed)

    def _greeting(self, rail: Rail, peer: str, index: int) -> Greeting:
        standing, nonce = self.daemon.node.standing(peer), os.urandom(NONCE_SIZE)
        adverts = self.local.adverts if index == INTRODUCTION else (rail.advert,)
        return Greeting(standing, peer, rail.name, index, nonce, adverts, VERSION)

    def _check_pair(self, rail: Rail, theirs: Greeting) -> None:
        if len(theirs.rails) != 1 or theirs.rails[0].name != theirs.rail or theirs.index >= MAX_LINKS:
            raise Refused("a malformed greeting")
        if not may_join(rail.advert, theirs.rails[0]):
            raise Refused(f"this address is rail {rail.name}, and only rails of the same name are joined")

    def _objection(self, rail: Rail, agreement: Agreement) -> str:
        if rail.failure or not self.running:
            return f"rail {rail.name} is closed"
        try:
            if not _are_sound(agreement.theirs.rails):
                raise Refused("a malformed greeting")
            if not is_introduction(agreement.ours):
                self._check_pair(rail, agreement.theirs)
        except Refused as refusal:
            self.complain(rail, f"node {agreement.theirs.standing.node}", str(refusal))
            return str(refusal)
        return ""

    def _neighbour(self, name: str) -> Neighbour:
        if name not in self._neighbours:
            if len(self._neighbours) >= self._sweep_at and self.running:
                self._sweep()
            self._neighbours[name] = Neighbour(self, name)
        return self._neighbours[name]

    def _sweep(self) -> None:
        """Any client can name any node, so the names that led nowhere must not pile up."""
        for neighbour in list(self._neighbours.values()):
            if neighbour.forgettable:
                # Else it would dial beside its successor, and never hear that a link is up.
                self._neighbours.pop(neighbour.name).stop_asking()
        self._sweep_at = 2 * len(self._neighbours) + 64

    def _tell(self, neighbour: Neighbour) -> None:
        note = {"adverts": msgspec.to_builtins(self.local.adverts), "drained": sorted(self.drained)}
        self.daemon.notes.send(neighbour.name, TOPIC, note)

    def _hear(self, peer: str, body: Any) -> None:
        try:
            note = msgspec.convert(body, _Rails)
        except msgspec.ValidationError:
            note = None
        if note is None or not _are_sound(note.adverts):
            self.complaints.add(f"peer {peer} sent a malformed list of its rails")
        elif self.running:
            self._neighbour(peer).told(note.adverts, note.drained)

    def _rail_closing(self, rail: Rail) -> None:
        for neighbour in list(self._neighbours.values()):
            neighbour.close_rail(rail)

    def _rails_changed(self) -> None:
        if not self.running:
            return
        for neighbour in list(self._neighbours.values()):
            if neighbour.joined:
                self._tell(neighbour)
            neighbour.plan(0)
