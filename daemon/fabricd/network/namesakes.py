"""Finds two machines with the same name, which would otherwise look like one restarting daemon."""

import contextlib
import ipaddress
import time
from typing import Final

from fabric_core.config import HostPort
from fabric_core.errors import ProtocolError
from fabric_core.wire.handshake import MISDIALLED, NAMESAKES, RENAME, Advert, Greeting
from fabricd.network.remote import RemoteNode
from fabricd.network.retry import Retry
from fabricd.rails.base import INNER, INTRODUCTION, Finding, RailDown, where
from fabricd.rails.nics import list_nics

MEMORY: Final = 10.0  # seconds for which a clash is reported after the second machine last called
PAUSE: Final = 30.0  # the most seconds between calls to this node's own entry under [peers]


def _addresses(adverts: tuple[Advert, ...]) -> set[str]:
    return {where(advert) for advert in adverts if advert.address and INNER not in advert.detail}


class Claims:
    """Reserves a peer's name for the daemon that is linked under it, for as long as a link is up."""

    def __init__(self, remote: RemoteNode) -> None:
        self._remote = remote
        self._holder = 0  # these three are incarnations
        self._displaced = 0
        self._rival = 0
        self._rival_since = 0  # on the node's clock
        self._clash = ""
        self._clashed_at = 0.0

    def granted(self, theirs: Greeting) -> None:
        if theirs.standing.incarnation != self._holder:
            self._displaced, self._holder = self._holder, theirs.standing.incarnation

    def is_rival(self, theirs: Greeting) -> bool:
        """Whether the caller seems to be a second daemon with the linked peer's name.

        A new incarnation at the same address is taken for a restart. If the one that it displaced calls
        again, there are two daemons.
        """
        remote, incarnation = self._remote, theirs.standing.incarnation
        if not remote.linked or incarnation == remote.node.peers[remote.name].incarnation:
            return False
        known, claimed = _addresses(remote.adverts), _addresses(theirs.rails)
        return incarnation == self._displaced or bool(known and claimed and known.isdisjoint(claimed))

    def refusal(self) -> str:
        holder = min(_addresses(self._remote.adverts), default="another address")
        return f'the node at {holder} is also named "{self._remote.name}". {RENAME}'

    def judge(self, theirs: Greeting) -> str:
        """Why an authenticated daemon may not have the name, or "" if it may."""
        if not self.is_rival(theirs):
            return ""
        remote = self._remote
        links = remote.node.peers[remote.name].trunk.links
        if theirs.standing.incarnation != self._rival:
            self._rival, self._rival_since = theirs.standing.incarnation, remote.node.progress.now()
        # The holder has answered since the rival first called, so the node has not just moved.
        elif any(link.answered_at > self._rival_since for link in links):
            first, second = (min(_addresses(rails), default="?") for rails in (remote.adverts, theirs.rails))
            self._clash = f"the nodes at {first} and {second} have the same name, and the second is refused"
            self._clashed_at = time.monotonic()
        return self.refusal()

    def finding(self) -> Finding | None:
        recent = self._clash and time.monotonic() - self._clashed_at < MEMORY
        return Finding(self._clash, RENAME, True) if recent else None


class OwnEntry:
    """Dials the addresses that `[peers]` gives for this node's own name, if this machine lacks them.

    Behind NAT they lead back here or nowhere. If another node with our name answers, this node has mistaken
    its seed for itself.
    """

    def __init__(self, remote: RemoteNode) -> None:
        self.problem = ""
        self.retry = Retry(self, self._call_all)
        self._remote = remote
        self._host_ports: list[HostPort] = []

    def start(self) -> None:
        self._host_ports = []
        for host_port in self._remote.config.peers.get(self._remote.name, ()):
            with contextlib.suppress(ValueError, RailDown):
                address = ipaddress.ip_address(host_port.host)
                if not address.is_loopback and all(nic.ip.ip != address for nic in list_nics()):
                    self._host_ports.append(host_port)
        self.retry.start(0)

    async def _call_all(self) -> None:
        problem = ""
        try:
            for host_port in self._host_ports[:]:
                problem = problem or await self._call(host_port)
        finally:
            self.problem = problem

    async def _call(self, host_port: HostPort) -> str:
        rails = [rail for rail in self._remote.local.rails.values() if rail.introduces and not rail.failure]
        for rail in [rail for rail in rails if rail.leads_to(host_port.host)][:1]:
            target = Advert("", rail.config.kind, *host_port)
            try:
                await rail.dial(self._remote.call(rail, target, INTRODUCTION, 0, lambda: True))
            except (OSError, ProtocolError) as error:
                if NAMESAKES in str(error):
                    return f'the node at {host_port} is also named "{self._remote.name}". {RENAME}'
                if MISDIALLED in str(error):
                    self._host_ports.remove(host_port)
        return ""

    # The `Goal` of `retry`.

    def needed(self) -> bool:
        return bool(self._host_ports) and self._remote.local.running

    def urgent(self) -> bool:
        return False

    def longest_pause(self) -> float:
        return PAUSE

    def failed(self, reason: str) -> None:
        """Ignore it: getting no answer is normal."""
