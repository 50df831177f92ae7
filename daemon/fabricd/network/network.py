"""Joins this node's rails to those of its peers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Final

import msgspec

from fabric_core.addresses import is_name
from fabric_core.config import Config
from fabric_core.control import Body
from fabric_core.crypto.keyring import fingerprint
from fabric_core.limits import MAX_LINKS, MAX_RAILS
from fabric_core.native.memory import Memory
from fabric_core.node.node import Node
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement, Greeting, Name, Refused
from fabricd.errors import Refusal
from fabricd.network.book import AddressBook, locators_of
from fabricd.network.connector import Connector
from fabricd.network.gossip import Gossip
from fabricd.network.limited_log import LimitedLog
from fabricd.network.local import LocalRails
from fabricd.network.managed import ManagedLink
from fabricd.network.namesakes import OwnEntry
from fabricd.network.pairing import link_name, may_join
from fabricd.network.remote import RemoteNode
from fabricd.notes import Notes
from fabricd.pump import Pump
from fabricd.rails.base import IDLE, Call, Finding, Loans, Rail, is_introduction, where

TOPIC: Final = "rails"

log = logging.getLogger(__name__)


class _Rails(msgspec.Struct):
    """The note in which a node keeps its peers up to date."""

    adverts: tuple[Advert, ...]
    drained: frozenset[Name]


def _are_sound(adverts: tuple[Advert, ...]) -> bool:
    """Whether a peer's adverts are safe to dial and to log."""
    return len(adverts) <= MAX_RAILS and all(
        is_name(advert.name)
        and is_name(advert.kind)
        and advert.address.isprintable()
        and 0 <= advert.port < 65536
        for advert in adverts
    )


class Network:
    """Opens the rails, joins the peers, and reports on both. It is the rails' `ConnectionManager`."""

    loans: Loans  # set before `start`

    def __init__(self, config: Config, keys: list[bytes], node: Node, pump: Pump, notes: Notes) -> None:
        self.config = config
        self.keys = keys
        self.node = node
        self.pump = pump
        self.notes = notes
        # Called when a link fails while its peer is still joined.
        self.on_link_failure: Callable[[str], None] = lambda peer: None
        self.local = LocalRails(self, self._rail_closing, self._rails_reviewed)
        self.book = AddressBook(node.name)
        self._gossip = Gossip(config, node, notes, self.book, self._heard_of)
        self._own_entry = OwnEntry(RemoteNode(node.name, config, node, self.local, self.on_link_failure))
        self._limited_log = LimitedLog()
        self._connectors: dict[str, Connector] = {}
        self._strays: Counter[str] = Counter()
        self._sweep_at = 64

    # For the daemon.

    def start(self, cold: bool) -> None:
        """See `LocalRails.start`."""
        self.notes.on(TOPIC, self._hear)
        self._gossip.start()
        self.local.start(cold)
        self._own_entry.start()
        for name in {*self.config.peers, *self.node.peers} - {self.node.name}:
            self._connector(name).plan(0)

    def stop(self) -> None:
        self.pump.flush()
        self._own_entry.retry.stop()
        self.local.stop()

    def wanted(self, name: str) -> None:
        if self.local.running:
            self._connector(name).plan(0)

    def link_lost(self, name: str) -> None:
        if name in self._connectors:
            self._connectors[name].settle_soon()

    def peer_lost(self, name: str, reason: str) -> None:
        if self.local.running:
            self._connector(name).lost(reason)
            self._gossip.lost(name)
        for rail in self.local.rails.values():
            rail.peer_lost(name)

    def forget(self, memory: Memory) -> None:
        for rail in self.local.rails.values():
            rail.forget(memory)

    def drain(self, rail: str, on: bool) -> None:
        """Have both ends of a rail's links use them only when no other is left. Raises `Refusal`."""
        if rail not in self.local.rails:
            raise Refusal(f"no rail is named {rail!r}. This node has {', '.join(self.local.rails) or 'none'}")
        if on != (rail in self.local.drained):
            log.info("rail %s is %s", rail, "drained" if on else "resumed")
            self.local.drained ^= {rail}
            self._rails_changed()

    def joined(self) -> list[RemoteNode]:
        return [connector.remote for connector in self._connectors.values() if connector.remote.joined]

    def cut_pairs(self, peer: str) -> tuple[tuple[Advert, str], ...]:
        return self._connectors[peer].cut_pairs()

    def has_idle_link(self, name: str, priority: int) -> bool:
        """Whether a link of at least this priority would be opened on demand."""
        idle = (
            each for each in self._connector(name).links.values() if each.reason == IDLE and not each.live
        )
        return any(each.rail.config.priority <= priority and not each.drained for each in idle)

    def managing(self, name: str, link: Link) -> ManagedLink:
        """Return the `ManagedLink` of a live link. Raises `ConnectionError` if the link is down."""
        for managed in self._connector(name).links.values():
            if managed.link is link and managed.live:
                return managed
        raise ConnectionError(f"the link on rail {link.rail} is down")

    def report(self) -> Body:
        rails = self.local.rails.values()
        peers = [connector for _, connector in sorted(self._connectors.items()) if not connector.forgettable]
        notices = self.local.notices + [rail.notice for rail in rails if rail.notice]
        problems = [self._own_entry.problem] if self._own_entry.problem else []
        concerned: dict[Finding, list[str]] = defaultdict(list)
        for connector in peers:
            for finding in sorted(connector.findings()):
                concerned[finding].append(connector.name)
        for finding, names in concerned.items():
            some = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
            (problems if finding.is_problem else notices).append(f"to {some}: {finding.cause}. {finding.fix}")
        return {
            "keys": [fingerprint(key) for key in self.keys],
            "rails": [self._report_rail(rail) for rail in rails],
            "peers": [connector.report() for connector in peers],
            "known_nodes": len(self.book.entries),
            "problems": problems,
            "notices": list(dict.fromkeys(notices)),
        }

    def _report_rail(self, rail: Rail) -> Body:
        return {
            "name": rail.name,
            "kind": rail.config.kind,
            "state": "down" if rail.failure else "up",
            **({"reason": rail.failure} if rail.failure else {}),
            "address": where(rail.advert),
            "priority": rail.config.priority,
            "found": rail.config.found,
            "drained": rail.name in self.local.drained,
            "strays": self._strays[rail.name],
            "encryption": rail.advert.encryption,
            "auth_failures": rail.keyring.failures,
            **rail.report(),
        }

    def snapshot(self) -> Body:
        """The state to keep across a restart. An unlisted peer may be impossible to find without it."""
        adverts = {remote.name: remote.adverts for remote in self.joined()}
        return {
            "drained": sorted(self.local.drained),
            "adverts": msgspec.to_builtins(adverts),
            "book": msgspec.to_builtins(list(self.book.entries.values())),
            # Kept so that a second restart can be checked against a peer that has not linked again yet.
            "met": {remote.name: [remote.version, list(remote.keys)] for remote in self.joined()},
        }

    def restore(self, state: Body) -> None:
        """Call before `start`."""
        self.local.drained = set(state["drained"])
        self.book.restore(state["book"])
        for name, adverts in state["adverts"].items():
            self._connector(name).remote.adverts = msgspec.convert(adverts, tuple[Advert, ...])
        for name, (version, fingerprints) in state["met"].items():
            remote = self._connector(name).remote
            remote.version, remote.keys = version, tuple(fingerprints)

    # For the rails.

    def greet(self, rail: Rail, theirs: Greeting) -> Greeting:
        if theirs.loan is not None:
            self.loans.expected(rail, theirs)
        elif not is_introduction(theirs):
            self._check_pair(rail, theirs)
            connector = self._connectors.get(theirs.standing.node)
            if connector and connector.claims.is_rival(theirs):
                raise Refused(connector.claims.refusal())
        return self.local.greeting(rail, theirs.standing.node, theirs.index)

    def admit(self, rail: Rail, agreement: Agreement, link: Link | None, generation: int) -> str:
        ours, theirs = agreement.ours, agreement.theirs
        objection = self._objection(rail, agreement)
        if not objection and (connector := self._connectors.get(theirs.standing.node)):
            objection = connector.claims.judge(theirs)
        if not objection and is_introduction(ours):
            objection = "it was only an introduction"
            if agreement.dialled:
                self._connector(ours.to).introduced(agreement)
        if link is None or objection:
            if link is not None:
                link.fail(objection)
            return objection
        connector = self._connector(theirs.standing.node)
        link.rail = link_name(rail.name, theirs.rail, connector.remote.we_are_lower)
        link.index, link.priority = ours.index, rail.config.priority
        link.lends = ours.lends and theirs.lends
        if objection := self.node.admit(agreement, link, generation):
            return objection
        connector.attach(rail, agreement, link)
        if not rail.on_demand:
            self._tell(connector)
            self._gossip.linked(connector.name)
        return ""

    def reject(self, rail: Rail, source: str, reason: str) -> None:
        self._strays[rail.name] += 1
        self._limited_log.add(f"rail {rail.name} turned away {source}: {reason}")

    def review(self) -> None:
        self.local.review_in(0.01)

    def calls(self, rail: Rail, peer: str) -> list[Call]:
        links = self._connector(peer).links.values()
        down = [managed for managed in links if managed.rail is rail and not managed.live]
        return [managed.call() for managed in down if not managed.obstacle() and not managed.drained]

    def call_failed(self, rail: Rail, call: Call, reason: str) -> None:
        key = rail.name, call.target.name, call.greeting.index
        managed = self._connector(call.greeting.to).links.get(key)
        if managed is not None and not managed.live:
            managed.note_failure()
            if reason == IDLE:
                managed.reason = IDLE
            else:
                managed.retry.failures += 1
                managed.failed(reason)

    def _check_pair(self, rail: Rail, theirs: Greeting) -> None:
        if len(theirs.rails) != 1 or theirs.rails[0].name != theirs.rail or theirs.index >= MAX_LINKS:
            raise Refused("a malformed greeting")
        if not may_join(rail.advert, theirs.rails[0]):
            raise Refused(f"this address is rail {rail.name}, and only rails of the same name are joined")

    def _objection(self, rail: Rail, agreement: Agreement) -> str:
        if rail.failure or not self.local.running:
            return f"rail {rail.name} is closed"
        try:
            if not _are_sound(agreement.theirs.rails):
                raise Refused("a malformed greeting")
            if not is_introduction(agreement.ours):
                self._check_pair(rail, agreement.theirs)
        except Refused as refusal:
            self.reject(rail, f"node {agreement.theirs.standing.node}", str(refusal))
            return str(refusal)
        return ""

    def _connector(self, name: str) -> Connector:
        if name not in self._connectors:
            if len(self._connectors) >= self._sweep_at and self.local.running:
                self._sweep()
            remote = RemoteNode(name, self.config, self.node, self.local, self.on_link_failure)
            self._connectors[name] = Connector(remote, self.book, self._limited_log)
        return self._connectors[name]

    def _sweep(self) -> None:
        """Drop the connectors of names that led nowhere. Clients can name any number of nodes."""
        for connector in list(self._connectors.values()):
            if connector.forgettable:
                # Otherwise its seeds would go on dialling, and never learn that a new connector has a link.
                self._connectors.pop(connector.name).seeds.stop()
        self._sweep_at = 2 * len(self._connectors) + 64

    def _tell(self, connector: Connector) -> None:
        note = {"adverts": msgspec.to_builtins(self.local.adverts), "drained": sorted(self.local.drained)}
        self.notes.send(connector.name, TOPIC, note)

    def _hear(self, peer: str, body: Any) -> None:
        try:
            note = msgspec.convert(body, _Rails)
        except msgspec.ValidationError:
            note = None
        if note is None or not _are_sound(note.adverts):
            self._limited_log.add(f"peer {peer} sent a malformed list of its rails")
        elif self.local.running:
            connector = self._connector(peer)
            connector.told(note.adverts, note.drained)
            if connector.remote.joined:
                self._gossip.met(peer, locators_of(note.adverts), connector.sightings())

    def _heard_of(self, name: str) -> None:
        if name in self._connectors:
            self._connectors[name].seeds.start(0, only_new=True)

    def _rail_closing(self, rail: Rail) -> None:
        for connector in list(self._connectors.values()):
            connector.close_rail(rail)

    def _rails_reviewed(self, changed: bool) -> None:
        if changed:
            self._rails_changed()
        for connector in list(self._connectors.values()):
            for managed in list(connector.links.values()):
                managed.review()

    def _rails_changed(self) -> None:
        if not self.local.running:
            return
        for connector in list(self._connectors.values()):
            if connector.remote.joined:
                self._tell(connector)
            connector.plan(0)
