"""One other node: what we know of its rails, and the links that we keep to it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import msgspec

from fabric_core.config import DEFAULT_PORT, HostPort
from fabric_core.limits import MAX_LINKS
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement
from fabricd.network.pairing import pair_rails
from fabricd.network.seed import Seed
from fabricd.network.slot import Slot
from fabricd.rails.base import IDLE, Call, Rail

if TYPE_CHECKING:
    from fabricd.network.network import Network

COURTESY: Final = 0.25  # how long a peer that is dialling us gets to finish, before we dial too
PEERS_PER_SECOND: Final = 100  # how many absent peers are tried, on a large cluster

log = logging.getLogger(__name__)


class Neighbour:
    """Dials a peer while it is listed, joined or wanted by a client."""

    def __init__(self, network: Network, name: str) -> None:
        self.name = name
        self.config = network.daemon.config
        self.rails = network.local.rails
        self.listed = name in self.config.peers
        self.adverts: tuple[Advert, ...] = ()
        self.drained: frozenset[str] = frozenset()  # its rails that its administrator has drained
        self.release = ""
        self.slots: dict[tuple[str, str, int], Slot] = {}  # by our rail, its rail and the index
        self.asking: dict[bytes, HostPort] = {}  # by nonce, where introductions are under way
        self.we_are_lower = network.daemon.node.name < name
        self._network = network
        self._node = network.daemon.node
        self._seeds: dict[tuple[HostPort, str], Seed] = {}
        self._routes: dict[str, HostPort] = {}  # where a rail answered, which NAT can make differ
        self._try_every_pair = False
        self._up = False  # as last logged
        self._loss = ""
        self._settling = False

    # What its slots and seeds ask.

    @property
    def joined(self) -> bool:
        peer = self._node.peers.get(self.name)
        return peer is not None and bool(peer.joined)

    @property
    def sought(self) -> bool:
        peer = self._node.peers.get(self.name)
        wanted = self.listed or (peer is not None and bool(peer.joined or peer.wanted))
        return wanted and self._network.running

    @property
    def linked(self) -> bool:
        return any(slot.live for slot in self.slots.values())

    @property
    def at_stake(self) -> bool:
        """Whether `peer_timeout` is running."""
        return self.joined and not self.linked

    def longest_pause(self) -> float:
        if self.at_stake:
            return min(0.25, self.config.peer_timeout / 16)
        return 1.0 if self.joined else max(1.0, len(self.config.peers) / PEERS_PER_SECOND)

    def route(self, theirs: Advert) -> Advert:
        place = self._routes.get(theirs.name)
        return msgspec.structs.replace(theirs, address=place.host, port=place.port) if place else theirs

    def call(self, rail: Rail, target: Advert, index: int, failures: int, needed: Callable[[], bool]) -> Call:
        return self._network.call(rail, self.name, target, index, failures, needed)

    def is_drained(self, slot: Slot) -> bool:
        return slot.rail.name in self._network.drained or slot.theirs.name in self.drained

    def warn(self, line: str) -> None:
        if self.listed:
            log.warning("%s", line)
        else:  # any client can name any node
            self._network.complaints.add(line)

    def dial_failed(self) -> None:
        if self.linked:
            return
        self._explain()
        dialled = [slot for slot in self.slots.values() if slot.needed()]
        if dialled and not self._try_every_pair and all(slot.retry.failures for slot in dialled):
            self._try_every_pair = not any(slot.expected for slot in dialled)
            if self._try_every_pair:
                self.plan(0)

    # What the network tells it.

    def introduced(self, agreement: Agreement) -> None:
        adverts, answering = agreement.theirs.rails, agreement.theirs.rail
        place = self.asking.get(agreement.ours.nonce)
        if place is None:
            return
        if not self.linked:  # else its notes are the fresher word
            self._learn(adverts)
        if any(advert.name == answering and (advert.address, advert.port) != place for advert in adverts):
            self._routes[answering] = place
        self.plan(0)

    def told(self, adverts: tuple[Advert, ...], drained: frozenset[str]) -> None:
        if drained != self.drained:
            log.info("peer %s has drained: %s", self.name, ", ".join(sorted(drained)) or "no rail")
        self.drained = drained
        self._learn(adverts)
        self.plan(COURTESY)

    def _learn(self, adverts: tuple[Advert, ...]) -> None:
        for advert in self.adverts:
            if advert not in adverts:
                self._routes.pop(advert.name, None)
        self.adverts = adverts

    def attach(self, rail: Rail, theirs: Advert, link: Link) -> None:
        slot = self._slot(rail, theirs, link.index)
        slot.fill(link)
        link.drained = self.is_drained(slot)
        for seed in self._seeds.values():
            seed.reset()
        if not self._up:
            self._up, self._loss = True, ""
            log.info("peer %s is up", self.name)

    def lost(self, reason: str) -> None:
        log.warning("peer %s is lost: %s", self.name, reason)
        self._up = self._try_every_pair = False
        self._loss = reason
        self.drained = frozenset()
        self.settle_soon()

    def settle_soon(self) -> None:
        """Act on lost links once the node has finished: one may be about to be replaced."""
        if not self._settling:
            self._settling = True
            asyncio.get_running_loop().call_soon(self._settle)

    def _settle(self) -> None:
        self._settling = False
        if not self._network.running:
            return
        vacated = [slot for slot in self.slots.values() if slot.vacate()]
        if any(slot.reason != IDLE for slot in vacated) or not self.linked:
            for slot in self.slots.values():
                # Both ends dial, since a firewall may stop one. The one that would win a crossing leads.
                slot.retry.start(
                    min(slot.retry.pause() * (1 if self.we_are_lower else 3), slot.longest_pause())
                )
            self._sow(self.longest_pause() / 2 if self.slots else 0)

    def plan(self, delay: float) -> None:
        """Bring the slots in line with both nodes' rails, and dial whatever is missing within `delay`."""
        planned = set()
        local = self._network.local
        for ours, theirs in pair_rails(local.adverts, self.adverts, self.we_are_lower, self._try_every_pair):
            for index in range(min(max(ours.links, theirs.links), MAX_LINKS)):
                planned.add(self._slot(self.rails[ours.name], theirs, index))
        for key, slot in list(self.slots.items()):
            if slot in planned:
                slot.retry.start(min(delay, slot.longest_pause()))
            elif not slot.live:
                slot.vacate()
                self.slots.pop(key).retry.stop()
            if slot.link is not None:
                slot.link.drained = self.is_drained(slot)
        self._sow(COURTESY if self.slots and not self.joined else delay)
        self._explain()
        for rail in self.rails.values():
            if rail.on_demand and not rail.failure and self.joined:
                rail.peer_ready(self.name)

    def _slot(self, rail: Rail, theirs: Advert, index: int) -> Slot:
        key = rail.name, theirs.name, index
        slot = self.slots.get(key) or self.slots.setdefault(key, Slot(self, rail, theirs, index))
        slot.rail, slot.theirs = rail, theirs
        return slot

    def _sow(self, delay: float) -> None:
        places = self.config.peers.get(self.name) or (HostPort(self.name, self.config.port or DEFAULT_PORT),)
        for kind in sorted({rail.config.kind for rail in self.rails.values() if rail.introduces}):
            for place in places:
                if (place, kind) not in self._seeds:
                    self._seeds[place, kind] = Seed(self, place, kind)
                self._seeds[place, kind].retry.start(delay)

    def close_rail(self, rail: Rail) -> None:
        for slot in list(self.slots.values()):
            if slot.rail is rail:
                slot.retry.stop()
                if slot.link is not None:
                    slot.link.fail(f"rail {rail.name} is down: {rail.failure}")
        self.stop_asking()

    def stop_asking(self) -> None:
        for seed in self._seeds.values():
            seed.retry.stop()

    # What it tells others.

    def _explain(self) -> None:
        """Give the node the words for a `PeerLost`."""
        peer = self._node.peers.get(self.name)
        if peer is not None and not self.linked and (trouble := self._trouble()):
            peer.failure = trouble

    def _trouble(self) -> str:
        asked = [seed.reason for seed in self._seeds.values()]
        if self.adverts and not self.slots and not all(asked):
            ours, theirs = (
                ", ".join(f"{advert.name} ({advert.kind} {advert.address or 'down'})" for advert in adverts)
                for adverts in (self._network.local.adverts, self.adverts)
            )
            return f'no rail joins this node, which has {ours}, to node "{self.name}", which has {theirs}'
        slots = self.slots.values()
        dialled = [slot.obstacle() or (slot.reason if slot.retry.failures else "") for slot in slots]
        reasons = asked if all(asked) and (self.listed or not self.slots) else dialled or asked
        return "; ".join([reason for reason in dict.fromkeys(reasons) if reason][:3])

    @property
    def forgettable(self) -> bool:
        """Whether it is only a name that a client once asked for."""
        return not (self.sought or self.adverts or self.slots)

    def report(self) -> dict[str, Any]:
        # Nobody misses the links of an unlisted peer that has left.
        slots = [self.slots[key] for key in sorted(self.slots)] if self.sought else []
        links = [slot.report() for slot in slots if slot.expected or slot.reason == IDLE]
        degraded = any(link["state"] == "down" for link in links)
        peer = self._node.peers.get(self.name)
        report = {
            "node": self.name,
            "state": "down" if not self.linked else "degraded" if degraded else "up",
            "listed": self.listed,
            "release": self.release,
            "links": links,
            "resent": peer.trunk.scheduler.resent if peer else 0,
            "repeats": peer.trunk.repeats if peer else 0,
            "strays": peer.strays if peer else 0,
            "unreachable": [slot.reason for slot in slots if not slot.expected and slot.retry.failures],
        }
        if not self.linked:
            report["reason"] = "; ".join(filter(None, (self._loss, self._trouble()))) or "dialling"
        return report
