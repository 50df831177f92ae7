"""Decides which links to one peer are dialled, and when."""

import asyncio
import logging
import time
from typing import Any, Final

from fabric_core.limits import MAX_LINKS
from fabric_core.reasons import condensed
from fabric_core.trunk.link import Link
from fabric_core.wire.handshake import Advert, Agreement
from fabricd.network.book import AddressBook, Locator, locators_of
from fabricd.network.dead_ends import DeadEnds
from fabricd.network.limited_log import LimitedLog
from fabricd.network.managed import ManagedLink
from fabricd.network.namesakes import Claims
from fabricd.network.pairing import Pair, ip_of, pair_rails
from fabricd.network.remote import RemoteNode
from fabricd.network.seed import Seeds
from fabricd.rails.base import IDLE, INNER, Finding, Rail, where
from fabricd.rails.routing import ARP_FIX

CROSSING_DELAY: Final = 0.25  # how long a peer that is dialling us gets to finish, before we dial too
CUT_OFF: Final = Finding(
    "no link is up, so messages have to wait",
    "See that fabricd runs there, and that routes and firewalls let every two nodes reach each other's rails",
    True,
)

log = logging.getLogger(__name__)


class Connector:
    """Keeps a link to one peer on each pair of rails that may have one."""

    def __init__(self, remote: RemoteNode, book: AddressBook, limited_log: LimitedLog) -> None:
        self.remote = remote
        self.name = remote.name
        self.release = ""
        self.links: dict[tuple[str, str, int], ManagedLink] = {}  # by our rail, its rail and the index
        self.claims = Claims(remote)
        self._local = remote.local
        warn = log.warning if remote.listed else limited_log.add  # rate-limited: a client can name any node
        self.seeds = Seeds(remote, book, warn, self._dial_failed)
        self._dead_ends = DeadEnds(remote.config.peer_timeout)
        self._try_every_pair = False
        self._try_routed_pairs = False
        self._outage: asyncio.TimerHandle | None = None
        self._up = False  # as last logged
        self._loss = ""
        self._settling = False

    def _dial_failed(self) -> None:
        if self.remote.linked:
            return
        self._explain()
        dialled = [managed for managed in self.links.values() if managed.needed()]
        if dialled and not self._try_every_pair and all(managed.retry.failures for managed in dialled):
            self._try_every_pair = not any(managed.expected for managed in dialled)
            if self._try_every_pair:
                self.plan(0)
        self._give_up_if_unrouted(dialled)

    def _give_up_if_unrouted(self, dialled: list[ManagedLink]) -> None:
        """End the look-ups at this peer if no route has led to it for long enough.

        That does not apply while a rail is down, which may be the one with the route, or to a joined peer,
        which has its own time-out.
        """
        remote = self.remote
        reasons = self.seeds.route_reasons + [managed.dial_failure for managed in dialled]
        if remote.joined or any(rail.failure for rail in self._local.rails.values()):
            reasons = []
        unrouted = self._dead_ends.persist(reasons, remote.longest_pause(), time.monotonic())
        if unrouted and self.name in remote.node.peers:
            remote.node.peers[self.name].directory.unrouted()

    # Events from the network.

    def introduced(self, agreement: Agreement) -> None:
        adverts, answering = agreement.theirs.rails, agreement.theirs.rail
        host_port = self.remote.asking.get(agreement.ours.nonce)
        if host_port is None:
            return
        if not self.remote.linked:  # a linked peer's notes are more recent
            self.remote.learn(adverts)
        for advert in adverts:
            elsewhere = advert.name == answering and (advert.address, advert.port) != host_port
            if elsewhere and not self._may_answer_directly(advert):
                self.remote.routes[answering] = host_port
        self.plan(0)

    def _may_answer_directly(self, theirs: Advert) -> bool:
        """Whether the advert is an IPv6 address in one of our networks that has not failed yet.

        If another address has answered in its place, that is more likely a deprecated address than a NAT's,
        and a link to it would be lost when it expires.
        """
        ip = ip_of(theirs)
        if ip is None or ip.version != 6:
            return False
        near = any(own and own != ip and own.network == ip.network for own in map(ip_of, self._local.adverts))
        return near and not any(f"({where(theirs)})" in each.dial_failure for each in self.links.values())

    def told(self, adverts: tuple[Advert, ...], drained: frozenset[str]) -> None:
        if drained != self.remote.drained:
            log.info("peer %s has drained: %s", self.name, ", ".join(sorted(drained)) or "no rail")
        self.remote.drained = drained
        self.remote.learn(adverts)
        self.plan(CROSSING_DELAY)

    def attach(self, rail: Rail, agreement: Agreement, link: Link) -> None:
        theirs = agreement.theirs
        self.release = ascii(theirs.release[:40])[1:-1]
        self.remote.version = agreement.version
        self.remote.keys = theirs.keys
        self.claims.granted(theirs)
        self._link(rail, self.remote.route(theirs.rails[0]), link.index).attach(link)
        self.seeds.reset()
        if self._outage is not None:
            self._outage.cancel()
            self._outage, self._try_routed_pairs = None, False
        if not self._up:
            self._up, self._loss = True, ""
            log.info("peer %s is up", self.name)

    def lost(self, reason: str) -> None:
        log.warning("peer %s is lost: %s", self.name, reason)
        self._up = self._try_every_pair = False
        self._loss = reason
        self.remote.drained = frozenset()
        self.settle_soon()

    def settle_soon(self) -> None:
        """Handle lost links after the node has finished its work, since one may be about to be replaced."""
        if not self._settling:
            self._settling = True
            asyncio.get_running_loop().call_soon(self._settle)

    def _settle(self) -> None:
        self._settling = False
        if not self._local.running:
            return
        lost = [managed for managed in self.links.values() if managed.note_failure()]
        if any(managed.reason != IDLE for managed in lost) or not self.remote.linked:
            for managed in self.links.values():
                # Both ends dial, since a firewall may stop one. The end whose link would win a crossing dials
                # first.
                pause = managed.retry.pause() * (1 if self.remote.we_are_lower else 3)
                managed.retry.start(min(pause, managed.longest_pause()))
            self.seeds.start(self.remote.longest_pause() / 2 if self.links else 0)
        if self.remote.at_stake and self._outage is None:
            # Try more pairs of rails only after a while, or each restart of the peer would bring up every
            # pair.
            self._outage = asyncio.get_running_loop().call_later(
                self.remote.config.peer_timeout / 3, self._widen
            )

    def _widen(self) -> None:
        """Dial every pair of rails that has a route.

        Each node may have lost a different NIC, and a router may still join the NICs that are left.
        """
        self._try_routed_pairs = True
        if self._local.running and self.remote.at_stake:
            self.plan(0)

    def _pairs(self) -> list[Pair]:
        local, remote = self._local, self.remote
        sides = local.adverts, [remote.route(advert) for advert in remote.adverts], remote.we_are_lower
        pairs = pair_rails(*sides, every=self._try_every_pair)
        for ours, theirs in (
            pair_rails(*sides, every=True) if self._try_routed_pairs and remote.at_stake else ()
        ):
            rail, outer = local.rails[ours.name], INNER not in ours.detail | theirs.detail
            if outer and not rail.failure and rail.leads_to(theirs.address):
                pairs.append((ours, theirs))
        return pairs

    def plan(self, delay: float) -> None:
        """Bring the links in line with both nodes' rails, and dial whatever is missing within `delay`."""
        local, remote = self._local, self.remote
        planned = {
            self._link(local.rails[ours.name], theirs, index)
            for ours, theirs in self._pairs()
            for index in range(min(max(ours.links, theirs.links), MAX_LINKS))
        }
        for key, managed in list(self.links.items()):
            if managed in planned:
                managed.retry.start(min(delay, managed.longest_pause()))
            elif not managed.live:
                managed.note_failure()
                self.links.pop(key).retry.stop()
            if managed.link is not None:
                managed.link.drained = managed.drained
        self.seeds.start(CROSSING_DELAY if self.links and not remote.joined else delay)
        self._explain()
        for rail in local.rails.values():
            if rail.on_demand and not rail.failure and remote.joined:
                rail.peer_ready(self.name)

    def _link(self, rail: Rail, theirs: Advert, index: int) -> ManagedLink:
        key = rail.name, theirs.name, index
        if key not in self.links:
            self.links[key] = ManagedLink(self.remote, rail, theirs, index, self._dial_failed)
        managed = self.links[key]
        managed.rail, managed.theirs = rail, theirs
        return managed

    def close_rail(self, rail: Rail) -> None:
        for managed in list(self.links.values()):
            if managed.rail is rail:
                managed.retry.stop()
                if managed.link is not None:
                    managed.link.fail(f"rail {rail.name} is down: {rail.failure}")
        self.seeds.stop()

    # Reports.

    def _explain(self) -> None:
        """Tell the node why the peer is out of reach, for the message of a `PeerLost`."""
        peer = self.remote.node.peers.get(self.name)
        if peer is not None and not self.remote.linked and (trouble := self._trouble()):
            peer.failure = trouble

    def _trouble(self) -> str:
        asked = self.seeds.reasons
        if self.remote.adverts and not self.links and not all(asked):
            ours, theirs = (
                ", ".join(f"{advert.name} ({advert.kind} {advert.address or 'down'})" for advert in adverts)
                for adverts in (self._local.adverts, self.remote.adverts)
            )
            return f'no rail joins this node, which has {ours}, to node "{self.name}", which has {theirs}'
        dialled = [managed.obstacle() or managed.dial_failure for managed in self.links.values()]
        reasons = asked if all(asked) and (self.remote.listed or not self.links) else dialled or asked
        return "; ".join(condensed(reasons)[:3])

    def sightings(self) -> tuple[Locator, ...]:
        """The addresses at which the peer was met but which it does not list, such as a forwarded port."""
        adverts, routes = self.remote.adverts, self.remote.routes
        locators = list(
            locators_of([self.remote.route(advert) for advert in adverts if advert.name in routes])
        )
        own = {advert.address for advert in adverts}
        for managed in self.links.values():
            if managed.live and managed.path.remote not in ("", *own):
                locators.append((managed.theirs.kind, managed.path.remote, managed.theirs.port))
        return tuple(dict.fromkeys(locators))

    def cut_pairs(self) -> tuple[tuple[Advert, str], ...]:
        """The pairs of rails whose links fail while others work, so that their path must be at fault.

        Each pair is our rail and the name of the peer's rail.
        """
        links = list(self.links.values()) if self.remote.linked else []
        whole = {(each.rail, each.theirs.name) for each in links if each.live or each.reason == IDLE}
        cut = {(each.rail, each.theirs.name) for each in links} - whole
        return tuple((rail.advert, name) for rail, name in cut)

    def findings(self) -> set[Finding]:
        """What `status` should say about this peer.

        A finding about a NIC's route counts only if that NIC has no good link to the peer.
        """
        links = list(self.links.values()) if self.remote.sought else []
        sound = {each.nic for each in links if each.live and not each.path.detour}
        found = {each.mtu_finding() for each in links}
        found |= {each.route_finding() for each in links if each.nic not in sound}
        found |= {_arp_finding(links), self.claims.finding(), CUT_OFF if self._is_missed() else None}
        return {finding for finding in found if finding}

    def _is_missed(self) -> bool:
        """Whether an unlisted node is needed and out of reach. A name with no address counts as a typo."""
        remote = self.remote
        if remote.listed or remote.linked or not remote.sought:
            return False
        return remote.joined or bool((remote.adverts or self.seeds.located) and self._trouble())

    @property
    def forgettable(self) -> bool:
        """Whether this peer is only a name that a client once asked for."""
        return not (self.remote.sought or self.remote.adverts or self.links)

    def report(self) -> dict[str, Any]:
        # The links of an unlisted peer that has left are not worth showing.
        planned = [self.links[key] for key in sorted(self.links)] if self.remote.sought else []
        links = [managed.report() for managed in planned if managed.expected or managed.reason == IDLE]
        degraded = any(link["state"] == "down" for link in links)
        peer = self.remote.node.peers.get(self.name)
        report = {
            "node": self.name,
            "state": "down" if not self.remote.linked else "degraded" if degraded else "up",
            "listed": self.remote.listed,
            "release": self.release,
            "keys": list(self.remote.keys),
            "links": links,
            "resent": peer.trunk.scheduler.resent if peer else 0,
            "repeats": peer.trunk.repeats if peer else 0,
            "strays": peer.strays if peer else 0,
            "unreachable": [each.dial_failure for each in planned if each.dial_failure and not each.expected],
        }
        if not self.remote.linked:
            trouble = self._trouble()  # newer than the cause that `_loss` has in brackets
            loss = self._loss.partition(" (")[0] if trouble else self._loss
            report["reason"] = "; ".join(filter(None, (loss, trouble))) or "dialling"
        return report


def _arp_finding(links: list[ManagedLink]) -> Finding | None:
    """A finding if one of the peer's NICs has answered ARP for another."""
    nics: dict[bytes, object] = {}
    for managed in links:
        answer = managed.live and managed.rail.arp_answer(managed.theirs.address)
        nic = managed.theirs.detail.get("nic")
        if answer and nics.setdefault(answer, nic) != nic:
            return Finding("ARP sends the links for two of its NICs to one", f"{ARP_FIX} on every node", True)
    return None
